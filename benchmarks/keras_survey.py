"""Checks the depths of one model of each family in `keras.applications`, under a new head.

Each also gets two equal heads, and a feature pyramid, which must leave its blocks as they are.
The models have no pretrained weights. If `keras_hub` is installed, some of its backbones follow.
"""

import functools
import importlib.util
import math
import os
from collections.abc import Callable, Iterator

os.environ["KERAS_BACKEND"] = "jax"

import keras

from benchmarks.common import print_table
from optax_discriminative.keras._depth import infer_graph_depths
from optax_discriminative.keras._weights import ModelWeights

# The number of blocks in each, by its paper or its source.
BLOCKS = {
    "ConvNeXtTiny": 18,
    "DenseNet121": 58,
    "EfficientNetB0": 16,
    "EfficientNetV2B0": 21,
    "InceptionResNetV2": 43,
    "InceptionV3": 11,
    "MobileNet": 13,
    "MobileNetV2": 17,
    "MobileNetV3Small": 11,
    "NASNetMobile": 16,
    "ResNet50": 16,
    "ResNet50V2": 16,
    "VGG16": 5,
    "Xception": 14,
}
_TEXT = {"vocabulary_size": 20, "num_layers": 4, "hidden_dim": 8, "intermediate_dim": 16}
_GROUPED = {"num_query_heads": 2, "num_key_value_heads": 1}
HUB = {
    "BertBackbone": (4, _TEXT | {"num_heads": 2}),
    "GPT2Backbone": (4, _TEXT | {"num_heads": 2}),
    "GemmaBackbone": (4, _TEXT | _GROUPED | {"head_dim": 4}),
    "Llama3Backbone": (4, _TEXT | _GROUPED),
    "BartBackbone": (8, _TEXT | {"num_heads": 2}),
    "T5Backbone": (8, _TEXT | {"num_heads": 2}),
    "ViTBackbone": (
        4,
        {"image_shape": (8, 8, 3), "patch_size": 4, "num_layers": 4, "num_heads": 2}
        | {"hidden_dim": 8, "mlp_dim": 16},
    ),
}


def without_values(build: Callable[[], keras.Model]) -> keras.Model:
    """Drawing the weights would take most of the time."""
    with keras.StatelessScope(initialize_variables=False):
        return build()


def application(name: str) -> keras.Model:
    options = {"weights": None, "include_top": False, "pooling": "avg"}
    backbone = getattr(keras.applications, name)(input_shape=(224, 224, 3), **options)
    return keras.Sequential([keras.Input((224, 224, 3)), backbone, keras.layers.Dense(2)])


def _backbone(name: str) -> keras.Model:
    if name in HUB:
        return getattr(importlib.import_module("keras_hub").models, name)(**HUB[name][1])
    return getattr(keras.applications, name)(
        input_shape=(224, 224, 3), weights=None, include_top=False
    )


def _levels(backbone: keras.Model) -> list[keras.KerasTensor]:
    """The last feature map of each of three sizes, or a transformer's last hidden states."""
    outputs = [x for _, _, outputs in _calls(backbone) for x in outputs]
    maps = {x.shape[1]: x for x in outputs if len(x.shape) == 4 and x.shape[1] > 1}
    if len(maps) >= 3 and len(backbone.outputs[0].shape) == 4:
        sizes = {round(math.log2(224 / size)): x for size, x in maps.items()}
        return [sizes[stride] for stride in sorted(sizes)[-3:]]
    width = backbone.outputs[0].shape[-1]
    states = [x for x in outputs if len(x.shape) == 3 and x.shape[-1] == width]
    return states[-3:]


def _two_heads(backbone: keras.Model) -> list[keras.KerasTensor]:
    x = _levels(backbone)[-1]
    return [
        keras.layers.Dense(2, name=f"{name}_out")(keras.layers.Dense(3, name=f"{name}_fc")(x))
        for name in ("box", "label")
    ]


def _pyramid(backbone: keras.Model) -> list[keras.KerasTensor]:
    outputs, above = [], None
    for level, name in zip(_levels(backbone)[::-1], ("box", "label", "fine"), strict=False):
        x = keras.layers.Dense(3)(level)
        if above is not None:
            is_a_map = len(x.shape) == 4
            x += keras.layers.Resizing(*x.shape[1:3])(above) if is_a_map else above
        above = x
        outputs.append(keras.layers.Dense(2, name=f"{name}_out")(x))
    return outputs


def _order_of_blocks(model: keras.Model, backbone: keras.Model) -> list[int]:
    """The rank of the depth of each of the backbone's weights."""
    depth_of = _depths(model)
    depths = [depth_of[id(x)] for x in backbone.trainable_weights if id(x) in depth_of]
    return [sorted(set(depths)).index(depth) for depth in depths]


def faults_with_branches(name: str) -> tuple[int, int]:
    """Under two heads and under a pyramid: layers out of order, heads off the top, lost depths."""
    backbone = without_values(functools.partial(_backbone, name))

    def built(heads: Callable[[keras.Model], list[keras.KerasTensor]]) -> keras.Model:
        return without_values(lambda: keras.Model(backbone.input, heads(backbone)))

    plain = _order_of_blocks(built(lambda x: _two_heads(x)[:1]), backbone)

    def faults(model: keras.Model) -> int:
        depth_of = _depths(model)
        ends = [x.kernel for x in model.layers if x.name.endswith("_out") and x.weights]
        off_the_top = sum(depth_of[id(x)] < max(depth_of.values()) for x in ends)
        lost = max(0, max(plain) - max(_order_of_blocks(model, backbone)))
        return count_out_of_order(model, depth_of) + off_the_top + lost

    return faults(built(_two_heads)), faults(built(_pyramid))


def _depths(model: keras.Model) -> dict[int, int]:
    weights = ModelWeights.from_model(model)
    depths = infer_graph_depths(weights).weight_depths
    return dict(zip(map(id, weights.variables.values()), depths, strict=True))


def _calls(model: keras.Model) -> Iterator[tuple[list[object], keras.Operation, list[object]]]:
    """Reads the graph from Keras's own table of nodes, which the library does not use."""
    for _, nodes in sorted(model._nodes_by_depth.items(), reverse=True):
        for node in nodes:
            yield node.input_tensors, node.operation, node.outputs


def count_out_of_order(model: keras.Model, depth_of: dict[int, int]) -> int:
    """How many layers of a functional model are fed by a deeper one.

    A tied layer counts once, and without the projection that it keeps for the output.
    """
    deepest: dict[int, int] = {}
    seen, count = set(), 0
    for inputs, operation, outputs in _calls(model):
        before = max((deepest.get(id(x), 0) for x in inputs), default=0)
        weights = [] if operation in seen else getattr(operation, "weights", [])
        own = [depth_of[id(x)] for x in weights if id(x) in depth_of and "reverse" not in x.name]
        seen.add(operation)
        count += bool(own) and min(own) < before
        deepest |= dict.fromkeys(map(id, outputs), max([before, *own]))
    return count


def surveyed(build: Callable[[], keras.Model]) -> tuple[int, int]:
    """The number of depths, and of layers that are out of order."""
    model = without_values(build)
    depth_of = _depths(model)
    depths = depth_of.values()
    if not isinstance(model, keras.Sequential):
        return len(set(depths)), count_out_of_order(model, depth_of)
    backbone, head = model.layers
    head_is_below = depth_of[id(head.kernel)] < max(depths)
    return len(set(depths)), count_out_of_order(backbone, depth_of) + head_is_below


def main() -> None:
    models = {name: (count, functools.partial(application, name)) for name, count in BLOCKS.items()}
    if importlib.util.find_spec("keras_hub"):
        import keras_hub

        for name, (count, options) in HUB.items():
            models[name] = count, functools.partial(getattr(keras_hub.models, name), **options)
    rows = []
    for name, (count, build) in models.items():
        depths, wrong = surveyed(build)
        row = {"Model": name, "Blocks": count, "Depths": depths, "Layers out of order": wrong}
        row |= zip(
            ("Faults with two heads", "With a pyramid"), faults_with_branches(name), strict=True
        )
        rows.append({column: str(value) for column, value in row.items()})
    print_table(f"Depths of Keras {keras.__version__}'s models", rows)


if __name__ == "__main__":
    main()
