"""The code of docs/trainers.md in MaxText's own training loop, on two CPU devices."""

import itertools
import os
import pathlib
import re

os.environ.update(DECOUPLE_GCLOUD="TRUE", JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax

jax.config.update("jax_num_cpu_devices", 2)

import maxtext
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core.spmd import logical_axis_rules
from maxtext.common import common_types
from maxtext.configs import pyconfig
from maxtext.optimizers import optimizers
from maxtext.trainers.pre_train import train
from maxtext.utils import maxtext_utils, model_creation_utils, train_utils

import optax_discriminative as od
from benchmarks.flops import matmul_flops
from tests.manual import run_page_unchecked

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "trainers.md"
BASE = pathlib.Path(maxtext.__file__).parent / "configs" / "base.yml"
CLOUD_SERVICES = """
    enable_checkpoint_cloud_logger enable_gcp_goodput_metrics enable_gcp_step_deviation_metrics
    enable_goodput_recording enable_pathways_goodput enable_rolling_window_goodput gcs_metrics
    managed_mldiagnostics monitor_goodput monitor_step_time_deviation use_vertex_tensorboard
    report_heartbeat_metric_for_gcp_monitoring report_performance_metric_for_gcp_monitoring
"""
LOCAL = dict.fromkeys(CLOUD_SERVICES.split(), False) | {
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "attention": "dot_product",
    "dataset_type": "synthetic",
    "enable_checkpointing": False,
    "enable_tensorboard": False,
    "jax_cache_dir": "",
    "log_config": False,
    "run_name": "test",
    "max_target_length": 16,
    "per_device_batch_size": 2,
}
TINY = {
    "base_emb_dim": 32,
    "base_mlp_dim": 128,
    "base_num_decoder_layers": 4,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 16,
    "vocab_size": 32,
    "dtype": "float32",
    "enable_dropout": False,
    "sharding_tolerance": 1.0,
    "learning_rate": 1e-2,
    "learning_rate_schedule_steps": 8,
    "warmup_steps_fraction": 0.0,
    "adam_eps": 1e-4,  # The usual one would magnify the rounding errors of the smallest gradients.
    "gradient_clipping_threshold": 0.0,
    "steps": 4,
}


@pytest.fixture
def configure(tmp_path):
    def configure(**options):
        options = LOCAL | {"base_output_directory": str(tmp_path)} | options
        return pyconfig.initialize(["", str(BASE)], **options)

    return configure


@pytest.fixture
def use_optimizer(monkeypatch):
    """Gives MaxText the page's optimizer, or another function's. All is undone afterwards."""
    loss_fn, get_optimizer = train.loss_fn, optimizers.get_optimizer

    def use(make=None):
        monkeypatch.setattr(train, "loss_fn", loss_fn)
        monkeypatch.setattr(optimizers, "get_optimizer", make or get_optimizer)
        if make is None:
            run_page_unchecked(PAGE, "MaxText", __name__="finetune")

    return use


def get_weights(model):
    leaves_by_path = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {"/".join(path): np.array(x[...], np.float32) for path, x in leaves_by_path}


def train_maxtext(config):
    return get_weights(train.train_loop(config, None).model)


def make_reference_optimizer(config, schedule, model=None, mesh=None):
    """The page's optimizer from Optax's transformations, for four layers on axis 1."""

    def scaled(keys, update):
        path = jax.tree_util.keystr(keys)
        if "'layers'" in path:
            return update * np.reshape([0, 0, 0, 0.9], (1, 4, *[1] * (update.ndim - 2)))
        return update * ("token_embedder" not in path)

    def matrices(params):
        return jax.tree.map_with_path(lambda keys, _: "scale" not in str(keys), params)

    adam = config.adam_b1, config.adam_b2, config.adam_eps
    adamw = optax.adamw(schedule, *adam, weight_decay=config.adam_weight_decay, mask=matrices)
    return optax.chain(adamw, optax.stateless(lambda u, _: jax.tree.map_with_path(scaled, u)))


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2}, {"shard_mode": "explicit"}, {"num_vocab_tiling": 2}],
    ids=["plain", "accumulation", "explicit sharding", "vocabulary tiling"],
)
def test_maxtext_equals_reference_adamw_with_factors(configure, use_optimizer, options):
    use_optimizer()
    state = train.train_loop(configure(**TINY, **options), None)
    use_optimizer(make_reference_optimizer)
    expected = train_maxtext(configure(**TINY, **options))
    for path, weights in get_weights(state.model).items():
        np.testing.assert_allclose(weights, expected[path], 1e-4, 2e-5, err_msg=path)
    moments = optax.tree.get(state.optimizer.opt_state, "mu")
    moment = moments["decoder"]["layers"]["mlp"]["wo"]["kernel"][...]
    assert moment.shape == (128, 1, 32) and np.any(moment)
    assert moment.addressable_data(0).size == moment.size // 2


@pytest.mark.parametrize("weight_dtype", ["float32", "bfloat16"])
def test_maxtext_with_state_sharded_over_data_axis(configure, use_optimizer, weight_dtype):
    options = TINY | {"shard_mode": "explicit", "weight_dtype": weight_dtype}
    options |= {"ici_data_parallelism": 2, "ici_fsdp_parallelism": 1}
    use_optimizer()
    state = train.train_loop(configure(**options, shard_optimizer_over_data=True), None)
    expected, tolerance = (
        train_maxtext(configure(**options)),
        1e-4 if weight_dtype == "float32" else 2e-2,
    )
    for path, weights in get_weights(state.model).items():
        np.testing.assert_allclose(weights, expected[path], tolerance, tolerance / 5, err_msg=path)
    held = [x for x in jax.tree.leaves(state.optimizer.opt_state) if x.size >= 32]
    assert any(x.dtype == np.int16 for x in held) == (weight_dtype == "bfloat16")
    assert all(np.any(x) and x.addressable_data(0).size == x.size // 2 for x in held)


def test_maxtext_bfloat16_resume_equals_uninterrupted_run(configure, use_optimizer):
    options = TINY | {"weight_dtype": "bfloat16"}
    saving = options | {"enable_checkpointing": True, "async_checkpointing": False}
    use_optimizer()
    halfway = train_maxtext(configure(**saving | {"steps": 2}))
    resumed, uninterrupted = train_maxtext(configure(**saving)), train_maxtext(configure(**options))
    np.testing.assert_equal(resumed, uninterrupted)
    assert any(not np.array_equal(halfway[path], resumed[path]) for path in resumed)


@pytest.mark.filterwarnings("error:skip_frozen")
@pytest.mark.parametrize("tiles", [1, 2])
def test_maxtext_skip_frozen_halves_flops(configure, use_optimizer, tiles):
    def flops():
        config = configure(**TINY, num_vocab_tiling=tiles)
        _, _, shardings, _, mesh, *_, state = train_utils.setup_train_loop(config, None)
        graph, arrays = nnx.split(state)
        batch = maxtext_utils.get_shaped_batch(config)
        of_params = nnx.filter_state(shardings.model, nnx.Param)
        with jax.set_mesh(mesh), logical_axis_rules(config.logical_axis_rules):
            step = lambda *args: train.train_step(graph, config, shardings, of_params, *args)  # noqa: E731
            return matmul_flops(step, arrays, batch)

    use_optimizer(optimizers.get_optimizer)
    full = flops()
    use_optimizer()
    skipped = flops() / full
    print(f"FLOPs over the unfrozen step's: {skipped:.3f}")
    assert skipped <= 0.5


def get_layer_indices(path, leaves, n):
    """The number of each layer in a leaf, from MaxText's loops over its stacks."""
    shape, (_, container, position, *_) = leaves[path].shape, (*path, "")
    cycle_layers = {p[2] for p in leaves if p[1] == container and re.fullmatch(r"layers_\d+", p[2])}
    unrolled = [parse_number(p[1]) for p in leaves if re.fullmatch(r"layers_\d+", p[1])]
    prefix = next(i for i in itertools.count() if i not in unrolled)
    if re.fullmatch(r"layers_\d+", container):
        return [parse_number(container)]
    if container.startswith("segments_"):
        norms = [p for p in leaves if "segments" in p[1] and p[-1] == "scale"]
        sizes = {p[1:3]: leaves[p].shape[1] for p in norms}
        prefix = sum(
            size
            for (name, _), size in sizes.items()
            if parse_number(name) < parse_number(container)
        )
    if container == "layers_remainder":
        if position == "local_layers":
            return list(range(n - shape[1], n))
        return [n - len(cycle_layers) + parse_number(position)]
    if position == "local_layers":
        return [
            iteration * (shape[2] + 1) + i for iteration in range(shape[1]) for i in range(shape[2])
        ]
    if position == "global_layer":
        return [(iteration + 1) * (n // shape[1]) - 1 for iteration in range(shape[1])]
    if cycle_layers:
        return [
            prefix + iteration * len(cycle_layers) + parse_number(position)
            for iteration in range(shape[1])
        ]
    return list(range(n - shape[1], n) if container == "moe_layers" else range(shape[1]))


def parse_number(name):
    return int(name.rpartition("_")[2])


# A model of each of MaxText's kinds of decoder. 13 layers leave one over after 3 or 2 rounds.
DECODER_TYPES = {
    "default": [("default", {"decoder_block": "default"})],
    "llama2": [("llama3.1-8b", {})],
    "mistral": [("mistral-7b", {})],
    "mixtral": [("mixtral-8x7b", {})],
    "deepseek": [("deepseek3-tiny", {})],
    "gemma": [("gemma-2b", {})],
    "gemma2": [("gemma2-2b", {})],
    "gemma3": [("gemma3-4b", {})],
    "gemma4": [("gemma4-26b", {}), ("gemma4-31b", {"base_num_decoder_layers": 13})],
    "gemma4_small": [("gemma4-e2b", {"scan_layers": False})],
    "qwen2": [("qwen2.5-7b", {})],
    "qwen3": [("qwen3-0.6b", {})],
    "qwen3_moe": [("qwen3-30b-a3b", {})],
    "qwen3_custom_moe": [("qwen3-custom-30b-a3b", {})],
    "qwen3_next": [("qwen3-next-80b-a3b", {"base_num_decoder_layers": n}) for n in (4, 12, 13)],
    "qwen3_5": [("qwen3.5-9b", {}), ("qwen3.5-35b-a3b", {"base_num_decoder_layers": 19})],
    "gpt3": [("gpt3-52k", {"base_num_decoder_layers": 5})],
    "gpt_oss": [("gpt-oss-20b", {})],
    "simple": [("default", {"decoder_block": "simple"})],
    "simple_mlp": [("default", {"decoder_block": "simple_mlp"})],
    "llama4": [("llama4-17b-16e", {}), ("llama4-17b-128e", {})],
    "olmo3": [("olmo3-7b", {})],
    "deepseek4": [("deepseek4-tiny", {})],
    # Its n-gram tables would download a tokenizer.
    "deepseek41": [("deepseek4.1-flash", {"ds41_engram_layers": []})],
    "envy": [("envy-test", {})],
    "weaver": [],  # It is a diffusion model, which MaxText's function does not build.
    "ming": [("ming-3.0-audio-tiny", {"use_audio": False, "use_multimodal": False})],
    "hy4": [("hy4-preview", {})],
    "kimi_linear": [("kimi-k3", {})],
    "glm5": [("glm5.1-744b", {})],
    "muir": [("muir-1.3b", {})],
    "muse_spark": [("muse-spark-816b-a42b", {})],
}


def test_maxtext_decoder_list_is_complete():
    assert set(DECODER_TYPES) == {case.value for case in common_types.DecoderBlockType}


@pytest.mark.parametrize(
    ("decoder_type", "name", "options"),
    [(case, *x) for case, configs in DECODER_TYPES.items() for x in configs],
)
def test_maxtext_depths_are_inferred_from_names(configure, decoder_type, name, options):
    config = configure(model_name=name, override_model_config=True, sparse_matmul=False, **options)
    assert config.decoder_block.value == decoder_type
    _, model = model_creation_utils.create_nnx_abstract_model(config)
    params, n = nnx.state(model, nnx.Param), config.num_decoder_layers
    depths = dict(nnx.to_flat_state(od.label_by_depth()(params)))
    leaves = dict(nnx.to_flat_state(params))
    for path in leaves:
        result = np.ravel(depths[path].get_value()).tolist()
        if re.search("layers|blocks|segments", path[1]):
            assert result == [i + 1 for i in get_layer_indices(path, leaves, n)], path
        else:
            is_stem = re.search("embed|per_layer", "/".join(path[:2]))
            assert result == [0 if is_stem else n + 1], path
    report = od.describe(od.finetune(1e-3, frozen=od.below_depth(-3)), model)
    assert {row.label for row in report.rows if not row.frozen} == {n - 1, n, n + 1}
