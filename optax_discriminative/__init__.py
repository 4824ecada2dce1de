"""Per-layer learning rates, freezing and trust ratios for Optax."""

from optax_discriminative._blend import blend
from optax_discriminative._depth.from_names import explain_depth, label_by_depth
from optax_discriminative._depth.from_trace import trace_depth
from optax_discriminative._depth.selectors import below_depth
from optax_discriminative._lr_search.find_rates import Rates, find_rates
from optax_discriminative._migration.migrate import migrate_state
from optax_discriminative._migration.rescale import rescale
from optax_discriminative._migration.upgrade import upgrade_state
from optax_discriminative._optimizers.finetune import finetune
from optax_discriminative._optimizers.lamb import lamb
from optax_discriminative._optimizers.lars import lars
from optax_discriminative._optimizers.muon import muon
from optax_discriminative._reporting.describe import describe
from optax_discriminative._reporting.metrics import layer_rates, layer_stats
from optax_discriminative._reporting.report import Finding, Report, Row
from optax_discriminative._skip_frozen import skip_frozen
from optax_discriminative._transforms.accumulation import accumulate
from optax_discriminative._transforms.ema import averaged
from optax_discriminative._transforms.freezing import with_frozen
from optax_discriminative._transforms.multipliers import (
    layerwise_decay,
    rescalable,
    scale_by_layer_mult,
)
from optax_discriminative._transforms.per_layer import per_layer
from optax_discriminative._transforms.rounding import round_updates
from optax_discriminative._transforms.trust_ratio import scale_by_trust_ratio
from optax_discriminative._transforms.windows import gradual_unfreeze, train_between
from optax_discriminative._tree.labels import label_by_path, select, weight_decay_mask
from optax_discriminative._tree.selectors import Labels, Rules, Selector
from optax_discriminative._tree.stacks import Stacked
from optax_discriminative._utils.validation import Scalar, ScalarOrSchedule

__all__ = [
    "Finding",
    "Labels",
    "Rates",
    "Report",
    "Row",
    "Rules",
    "Scalar",
    "ScalarOrSchedule",
    "Selector",
    "Stacked",
    "accumulate",
    "averaged",
    "below_depth",
    "blend",
    "describe",
    "explain_depth",
    "find_rates",
    "finetune",
    "gradual_unfreeze",
    "label_by_depth",
    "label_by_path",
    "lamb",
    "lars",
    "layer_rates",
    "layer_stats",
    "layerwise_decay",
    "migrate_state",
    "muon",
    "per_layer",
    "rescalable",
    "rescale",
    "round_updates",
    "scale_by_layer_mult",
    "scale_by_trust_ratio",
    "select",
    "skip_frozen",
    "trace_depth",
    "train_between",
    "upgrade_state",
    "weight_decay_mask",
    "with_frozen",
]
