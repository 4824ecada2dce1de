"""A rate for each layer in Keras's plain `compile` and `fit`. It needs Keras 3 on JAX.

Importing this module also gives every layer an `lr_mult`, and lets `keras.saving.load_model` load
that and these optimizers.
"""

from optax_discriminative.keras import _backend as _backend  # It must come first.
from optax_discriminative.keras import _base, _lr_mult, _private_api
from optax_discriminative.keras._base import RateLogger, Unsaved
from optax_discriminative.keras._find_rates import find_rates
from optax_discriminative.keras._finetune import Finetune
from optax_discriminative.keras._layerwise import Layerwise

__all__ = ["Finetune", "Layerwise", "RateLogger", "find_rates"]

# A saved model names each class's module, which must stay importable when files are moved.
Finetune.__module__ = Layerwise.__module__ = Unsaved.__module__ = __name__

_lr_mult.add_to_keras(listener=_base.handle_lr_mult_change)
_private_api.wrap_loading(_base.activate_loaded_model)
