import functools
import random
import string

import keras
import pytest
from keras import layers

import optax_discriminative as od
from benchmarks import keras_survey
from optax_discriminative import keras as odk
from optax_discriminative.keras._depth import infer_graph_depths
from optax_discriminative.keras._weights import ModelWeights

WIDTH = 4


def get_layer_depths(model):
    """The depth of each of the model's layers, or of each part of it."""
    weights = ModelWeights.from_model(model)
    result = dict(
        zip(
            map(id, weights.variables.values()),
            infer_graph_depths(weights).weight_depths,
            strict=True,
        )
    )
    layer_depths = [
        sorted({result[id(x)] for x in layer.trainable_weights}) for layer in model.layers
    ]
    return [each[0] if len(each) == 1 else each for each in layer_depths if each]


def make_functional(function, shape=(3, WIDTH)):
    inputs = keras.Input(shape)
    return keras.Model(inputs, function(inputs))


def add_residual(x, *names):
    y = x
    for name in names or (None, None):
        y = layers.Dense(WIDTH, name=name)(y)
    return x + y


@pytest.mark.parametrize("name", ["EfficientNetB0", "MobileNet", "NASNetMobile", "ResNet50V2"])
def test_graph_depths_of_application_match_block_count(name):
    count, out_of_order = keras_survey.surveyed(functools.partial(keras_survey.application, name))
    assert out_of_order == 0
    assert count - keras_survey.BLOCKS[name] in (1, 2)


def test_graph_depths_of_sequential_group_layers_with_norms():
    body = [layers.Dense(4), layers.BatchNormalization(), layers.ReLU(), layers.Dense(4)]
    model = keras.Sequential([keras.Input((3,)), layers.Embedding(5, 4), *body, layers.Dense(2)])
    assert get_layer_depths(model) == [0, 1, 1, 2, 3]


def test_graph_depths_ignore_creation_order_of_head():
    head = layers.Dense(2)
    assert get_layer_depths(
        make_functional(lambda x: head(layers.Dense(4)(layers.Dense(4)(x))))
    ) == [1, 2, 3]


def test_graph_depths_of_residual_blocks_with_stem_and_head():
    def network(x):
        x = add_residual(layers.Dense(WIDTH)(x), "stage1_res1_a", "stage1_res1_b")
        x = add_residual(x, "stage1_res2_a", "stage1_res2_b")
        x = add_residual(layers.Dense(WIDTH)(x))
        return layers.Dense(2)(layers.LayerNormalization()(x))

    assert get_layer_depths(make_functional(network)) == [0, 1, 1, 2, 2, 3, 3, 3, 4, 4]


def test_graph_depths_merge_attention_and_mlp():
    def network(x):
        x = layers.Dense(WIDTH)(x)
        for _ in range(2):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(1, 2)(x, x))
            x = add_residual(x)
        return layers.Dense(2)(x)

    assert get_layer_depths(make_functional(network)) == [0, 1, 1, 1, 1, 2, 2, 2, 2, 3]


def test_graph_depths_do_not_merge_blocks_under_long_skip():
    def network(x):
        x = early = layers.Dense(WIDTH)(x)
        for _ in range(6):
            x = add_residual(x)
        return layers.Dense(2)(x + early)

    assert get_layer_depths(make_functional(network)) == [0, *sorted([*range(1, 7)] * 2), 7]


def test_graph_depths_align_towers_at_output():
    def tower(x, count, name):
        return keras.Sequential(
            [keras.Input((3, WIDTH)), *map(layers.Dense, [4] * count)], name=name
        )(x)

    model = make_functional(lambda x: layers.Dense(2)(tower(x, 11, "a") + tower(x, 10, "b")))
    assert get_layer_depths(model) == [[*range(1, 12)], [*range(2, 12)], 12]


def test_graph_depths_use_first_use_of_shared_layer():
    shared = layers.Dense(WIDTH)
    assert get_layer_depths(make_functional(lambda x: shared(layers.Dense(WIDTH)(shared(x))))) == [
        1,
        2,
    ]


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down = layers.Dense(8), layers.Dense(WIDTH)

    def call(self, x):
        return x + self.down(self.up(x))


class Subclassed(keras.Model):
    """Its parts are made in the reverse of their running order."""

    def __init__(self):
        super().__init__()
        self.head = layers.Dense(WIDTH)
        self.blocks = [Block() for _ in range(3)][::-1]
        self.embed = layers.Dense(WIDTH)

    def call(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    def compute_output_shape(self, shape):
        return shape


def test_graph_depths_of_subclassed_model_use_attribute_names():
    model = Subclassed()
    model(keras.ops.ones((1, WIDTH)))
    assert get_layer_depths(model) == [4, 1, 2, 3, 0]
    outer = make_functional(lambda x: layers.Dense(2)(layers.TimeDistributed(model)(x)))
    assert get_layer_depths(outer) == [[0, 1, 2, 3, 4], 4]


class Unclear(keras.Model):
    def __init__(self):
        super().__init__()
        self.foo, self.bar = layers.Dense(2), layers.Dense(2)

    def call(self, x):
        return self.foo(self.bar(x))


def test_graph_depths_raise_for_uninformative_names_only_if_needed():
    model = Unclear()
    model(keras.ops.ones((1, 2)))
    for needs_depths in ({"layer_decay": 0.5}, {"frozen": od.below_depth(1)}):
        with pytest.raises(ValueError, match=r"(?s)has no graph.*label_by_path"):
            odk.Finetune(model, 0.1, **needs_depths)
    model.bar.lr_mult = 0.5
    assert list(odk.Finetune(model, 1.0).layer_rates().values()) == pytest.approx([1, 0.5], 1e-4)
    depth = od.label_by_path({model.bar.name: 0, model.foo.name: 1})
    rates = odk.Finetune(model, 1.0, layer_decay=0.5, depth=depth).layer_rates()
    assert list(rates.values()) == pytest.approx([1, 0.25], 1e-4)


def get_named_depths(model):
    weights = ModelWeights.from_model(model)
    pairs = zip(weights.specs, infer_graph_depths(weights).weight_depths, strict=True)
    return {spec.path[-2]: depth for spec, depth in pairs}


def add_block(x, name):
    return add_residual(x, f"{name}_a", f"{name}_b")


def make_trunk(count):
    """The input, and each block's output."""
    inputs = keras.Input((WIDTH,))
    features = [layers.Dense(WIDTH, name="stem")(inputs)]
    for i in range(count):
        features.append(add_block(features[-1], f"res{i}"))
    return inputs, features[1:]


def add_head(x, name):
    return layers.Dense(1, name=f"{name}_out")(layers.Dense(WIDTH, name=f"{name}_fc")(x))


HEADS = {
    "two": lambda f: [add_head(f[-1], "box"), add_head(f[-1], "label")],
    "auxiliary": lambda f: [add_head(f[-1], "box"), add_head(f[1], "label")],
    "pooled": lambda f: [
        add_head(layers.Concatenate()(f[-n:]), x) for n, x in [(4, "box"), (2, "label")]
    ],
    "pyramid": lambda f: [
        add_head(top := layers.Dense(WIDTH)(f[-1]), "box"),
        add_head(top + layers.Dense(WIDTH)(f[-2]), "label"),
    ],
}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("heads", HEADS)
def test_graph_depths_assign_all_heads_to_top(heads, is_nested):
    inputs, features = make_trunk(6)
    if is_nested:
        features = keras.Model(inputs, features)(inputs := keras.Input((WIDTH,)))
    result = get_named_depths(keras.Model(inputs, HEADS[heads](features)))
    assert [result[f"res{i}_{suffix}"] for i in range(6) for suffix in "ab"] == sorted(
        [*range(1, 7)] * 2
    )
    assert [result[x] for x in ("stem", "box_fc", "box_out", "label_fc", "label_out")] == [
        0,
        *[7] * 4,
    ]


def test_graph_depths_are_equal_for_equal_towers():
    def tower():
        ids = keras.Input((), dtype="int32")
        return ids, layers.Dense(4)(layers.Dense(4)(layers.Embedding(5, 4)(ids)))

    (users, u), (items, v) = tower(), tower()
    assert get_layer_depths(keras.Model([users, items], layers.Dot(1)([u, v]))) == [
        0,
        0,
        1,
        1,
        2,
        2,
    ]


@pytest.mark.parametrize("join", [layers.Concatenate, layers.Add])
@pytest.mark.parametrize("level", [add_residual, lambda x: layers.Conv1D(WIDTH, 1)(x)])
def test_graph_depths_differ_for_each_u_net_level(level, join):
    def network(x):
        x, skips = layers.Dense(WIDTH)(x), []
        for _ in range(2):
            skips.append(level(x))
            x = layers.MaxPool1D()(skips[-1])
        x = level(x)
        for skip in reversed(skips):
            x = level(layers.Dense(WIDTH)(join()([layers.UpSampling1D()(x), skip])))
        return layers.Dense(1)(x)

    result = get_layer_depths(make_functional(network, (None, WIDTH)))
    assert result == sorted(result) and len(set(result)) == (7 if level is add_residual else 9)


def add_random_branch(x, seed, name, shuffle):
    """The same graph for the same seed. `shuffle` changes the order of each join's inputs."""
    rng, tensors = random.Random(seed), [x]
    for i in range(rng.randint(1, 9)):
        dense = functools.partial(layers.Dense, WIDTH)
        x, case = rng.choice(tensors[-2:]), rng.choice(["layer", "block", "sum", "stack", "gate"])
        letter = string.ascii_lowercase[i]
        if case == "layer":
            x = dense(name=f"{name}_{letter}")(x)
        elif case == "block":
            x = layers.Add()(
                shuffle([x, dense(name=f"{name}_{letter}_b")(dense(name=f"{name}_{letter}_a")(x))])
            )
        else:
            inputs = shuffle([x, *rng.sample(tensors, min(len(tensors), rng.randint(1, 2)))])
            join = {"sum": layers.Add, "stack": layers.Concatenate, "gate": layers.Multiply}[case]
            x = dense(name=f"{name}_{letter}")(join()(inputs))
        tensors.append(x)
    return x


@pytest.mark.parametrize("seed", range(40))
def test_graph_depths_are_symmetric_and_order_independent_on_random_graphs(seed):
    def model(order_seed):
        rng = random.Random(order_seed)

        def shuffle(items):
            return rng.sample(items, len(items))

        inputs = keras.Input((WIDTH,))
        x = add_random_branch(layers.Dense(WIDTH, name="stem")(inputs), seed, "trunk", shuffle)
        sides = [
            add_random_branch(x, -1 - seed, side, shuffle) for side in shuffle(["left", "right"])
        ]
        outputs = layers.Dense(1, name="out")(layers.Add()(sides)) if seed % 2 else sides
        return keras.Model(inputs, outputs)

    first, result = model(0), get_named_depths(model(0))
    assert result == get_named_depths(model(1)) == get_named_depths(model(2))
    left = {name: depth for name, depth in result.items() if name.startswith("left")}
    assert left == {name: result[name.replace("left", "right")] for name in left}
    depth_of = {id(x): result[layer.name] for layer in first.layers for x in layer.weights}
    assert keras_survey.count_out_of_order(first, depth_of) == 0


def test_graph_depths_keep_blocks_under_two_heads_and_pyramid():
    assert keras_survey.faults_with_branches("MobileNetV2") == (0, 0)


def test_graph_depths_are_unchanged_by_quantization():
    model = make_functional(
        lambda x: layers.Dense(2)(add_residual(add_residual(layers.Dense(WIDTH)(x))))
    )
    before = get_named_depths(model)
    model.quantize("int8")
    model.layers[2].enable_lora(2)
    assert get_named_depths(model) == before


def test_graph_depths_assign_untied_output_projection_to_head():
    table, ids = (
        layers.ReversibleEmbedding(9, WIDTH, tie_weights=False),
        keras.Input((3,), dtype="int32"),
    )
    model = keras.Model(ids, table(add_residual(add_residual(table(ids))), reverse=True))
    rows = odk.Finetune(model, 1.0, layer_decay=0.5, head_mult=4).describe().rows
    assert [(row.label, row.lr) for row in rows[:2]] == [(0, 0.125), (3, 4)]
