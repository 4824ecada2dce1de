"""`od.blend` for Keras models."""

import collections
from collections.abc import Callable, Iterator

import jax
import keras

from optax_discriminative import _blend
from optax_discriminative._tree.selectors import Labels
from optax_discriminative._utils import paths
from optax_discriminative._utils.validation import Scalar
from optax_discriminative.keras import _config, _private_api, _weights


def _get_stable_name(layer: keras.Layer) -> str:
    """Returns the layer's name, or its class name if Keras numbered it automatically."""
    return type(layer).__name__ if _private_api.has_automatic_name(layer) else layer.name


def _iter_named_variables(
    layer: keras.Layer, get_name: Callable[[keras.Layer], str], root: tuple[str, ...] = ()
) -> Iterator[tuple[str, keras.Variable]]:
    variables, sublayers = (
        _private_api.list_direct_variables(layer),
        _private_api.list_sublayers(layer),
    )
    names = _weights.deduplicate_names([*(x.name for x in variables), *map(get_name, sublayers)])
    for name, child in zip(names, [*variables, *sublayers], strict=True):
        if isinstance(child, keras.Variable):
            yield paths.join_path((*root, name)), child
        else:
            yield from _iter_named_variables(child, get_name, (*root, name))


def _may_match(initial: keras.Variable, variable: keras.Variable) -> bool:
    """Returns whether two variables have one shape, except for the rows of a token table."""
    first_axis = 1 if variable.name == "embeddings" else 0
    return bool(initial.shape[first_axis:] == variable.shape[first_axis:])


def _match_variables(initial: keras.Model, model: keras.Model) -> dict[int, keras.Variable]:
    """Returns the pretrained variable for each of `model`. `initial` may be nested in it."""
    attempts = []
    for get_name in (lambda layer: layer.name, _get_stable_name):
        pretrained = dict(_iter_named_variables(initial, get_name))
        for child in [x for x in _private_api.list_all_layers(model) if isinstance(x, keras.Model)]:
            pairs = (
                (x, pretrained.get(path)) for path, x in _iter_named_variables(child, get_name)
            )
            attempts.append({id(x): x0 for x, x0 in pairs if x0 is not None and _may_match(x0, x)})
    return max(attempts, key=len)


def _get_variable_depths(model: keras.Model, depth: Labels | None) -> dict[int, object]:
    """Returns each variable's depth. Statistics take that of their layer's weights, or the top."""
    weights = _weights.ModelWeights.from_model(model)
    depths = _config.resolve_arguments(weights, {"depth": depth, "layer_decay": 1.0})[
        "depth"
    ].values
    depths_by_id: dict[int, object] = collections.defaultdict(lambda: max(depths))
    for layer in _private_api.list_all_layers(model):
        if indices := weights.get_indices(_private_api.list_direct_weights(layer)):
            depths_by_id.update(
                dict.fromkeys(
                    map(id, _private_api.list_direct_variables(layer)), depths[indices[0]]
                )
            )
            depths_by_id.update({id(weights.variables[i]): depths[i] for i in indices})
    return depths_by_id


def blend_models(
    initial: keras.Model,
    model: keras.Model,
    top: Scalar,
    bottom: Scalar | None,
    depth: Labels | None,
) -> keras.Model:
    if not isinstance(initial, keras.Model):
        raise TypeError(f"`initial` must be a Keras model too, but is a {type(initial).__name__}.")
    if set(map(id, initial.weights)) & set(map(id, model.weights)):
        raise ValueError(
            "`initial` shares its layers with the model, so training has changed it. Load the "
            "pretrained model again, or take a copy before training: copy.deepcopy(model)."
        )
    copy = keras.models.clone_model(model)
    variables, pretrained = (
        dict(_iter_named_variables(model, _get_stable_name)),
        _match_variables(initial, model),
    )
    start = {path: pretrained[id(x)].value for path, x in variables.items() if id(x) in pretrained}
    if bottom is not None:
        depths = _get_variable_depths(model, depth)
        depth = {path: depths[id(x)] for path, x in variables.items()}
    end = {path: x.value for path, x in variables.items()}
    blended = _blend.blend(start, end, top, bottom=bottom, depth=depth, stacked={})
    for (_, variable), path in zip(
        _iter_named_variables(copy, _get_stable_name), variables, strict=True
    ):
        variable.assign(jax.numpy.copy(blended[path]))  # Keras donates a model's arrays.
    return copy
