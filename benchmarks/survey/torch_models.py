"""Builds timm's and transformers' models without weights, and records how they use them."""

import contextlib
import inspect
import pathlib
import pickle
import re
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import timm
import torch
import torch.fx.experimental._config
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from benchmarks.survey.judge import Recorded, judge

SECONDS_FOR_EACH_RUN = 20
# Without values, a model can neither check its inputs nor choose among experts.
torch._check_with = torch._check_tensor_all_with = lambda *_: None
torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True
Inputs = Mapping[str, torch.Tensor]


class Flow(NamedTuple):
    """The parameters, as bits, that went into a tensor, and whether the input did."""

    parameters: int = 0
    has_input: bool = False


class Recorder(TorchDispatchMode):
    """Notes what lies upstream of each parameter where it first meets the input."""

    def __init__(self, parameters: Sequence[torch.Tensor], inputs: Inputs) -> None:
        super().__init__()
        self.flows, self.used = WeakTensorKeyDictionary(), 0
        self.uses: list[tuple[int, int]] = []
        for i, parameter in enumerate(parameters):
            self.flows[parameter] = Flow(1 << i)
        for tensor in inputs.values():
            self.flows[tensor] = Flow(has_input=True)

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta for x in tensors):
            if func is torch.ops.aten._local_scalar_dense.default:
                return False if tensors[0].dtype == torch.bool else 1
            kwargs = (kwargs or {}) | ({"device": "meta"} if "device" in (kwargs or {}) else {})
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        result = func(*args, **(kwargs or {}))
        flows = [self.flows.get(x, Flow()) for x in tensors]
        if re.search(r"_like|new_", str(func)):  # These read only a shape.
            flows = []
        fresh = upstream = 0
        for flow in flows:
            upstream |= flow.parameters if flow.has_input else 0
            fresh |= 0 if flow.has_input else flow.parameters
        merged = Flow(fresh | upstream, any(flow.has_input for flow in flows))
        if merged.has_input and fresh & ~self.used:
            self.uses.append((fresh & ~self.used, upstream))
            self.used |= fresh
        written = [x._base for x in tensors[:1] if "_." in str(func) and x._base is not None]
        for x in [*tree_leaves(result), *written]:
            if isinstance(x, torch.Tensor) and not isinstance(x, torch.nn.Parameter):
                self.flows[x] = merged
        return result


@contextlib.contextmanager
def until_it_fails() -> Iterator[None]:
    """Many models cannot be built from their defaults, or need real values to run."""
    signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
    signal.alarm(SECONDS_FOR_EACH_RUN)
    with contextlib.suppress(Exception), torch.no_grad():
        yield
    signal.alarm(0)


def candidate_inputs(model: torch.nn.Module) -> list[Inputs]:
    """Guesses at the model's arguments, fullest first."""
    if hasattr(model, "pretrained_cfg"):
        name = next(iter(inspect.signature(model.forward).parameters))
        return [{name: torch.zeros(2, *model.pretrained_cfg["input_size"], device="meta")}]
    configs = [
        getattr(model.config, f"{part}_config", None) for part in ("vision", "audio", "encoder")
    ] + [model.config]

    def setting(default: int, *names: str) -> int:
        found = (getattr(config, name, None) for config in configs for name in names)
        value = next(filter(None, found), default)
        return value if isinstance(value, int) else default

    size, channels = setting(224, "image_size"), setting(3, "num_channels")
    mels, frames = setting(80, "num_mel_bins"), setting(16, "num_frames")
    ids = torch.ones(1, 16, dtype=torch.long)
    accepted = inspect.signature(model.forward).parameters
    text = {k: ids.clone() for k in ("input_ids", "decoder_input_ids") if k in accepted}
    patch = channels * setting(1, "temporal_patch_size") * setting(16, "patch_size") ** 2
    image, video = (1, channels, size, size), (1, frames, channels, size, size)
    found = []
    for pixels, features, sound in [
        (image, (1, mels, 3000), (1, 16000)),
        (video, (1, 3000, mels), (1, 1, 16000)),
        ((16, patch), (1, 300, 2 * mels), (1, 1024, mels)),
    ]:
        shapes = {"pixel_values": pixels, "input_features": features, "input_values": sound}
        shapes |= {"hidden_states": pixels} if "grid_thw" in accepted else {}
        shapes |= {} if "pixel_values" in accepted else {"pixel_values_videos": video}
        media = {k: torch.zeros(s, device="meta") for k, s in shapes.items() if k in accepted}
        grids = [k for k in ("grid_thw", "image_grid_thw") if k in accepted]
        found += [media | text | {k: torch.tensor([[1, 4, 4]]) for k in grids}] if media else []
    return [*found, text, {k: x.to("meta") for k, x in text.items()}]


def record(name: str, build: Callable[[], torch.nn.Module]) -> Recorded | None:
    model = None
    with until_it_fails(), torch.device("meta"):
        model = build().eval()
    if model is None or not (named := dict(model.named_parameters())):
        return None
    runs = []
    for inputs in candidate_inputs(model):
        recorder, finished = Recorder(list(named.values()), inputs), False
        with until_it_fails(), recorder:
            model(**inputs)
            finished = True
        runs.append(recorder.uses)
        if finished:
            break
    return Recorded(name, {key: tuple(x.shape) for key, x in named.items()}, runs)


def names() -> list[str]:
    """A model of each timm family, and each transformers model type."""
    families = {}
    for module in timm.list_modules():
        for name in timm.list_models(module=module, pretrained=True):
            families.setdefault(module, name.partition(".")[0])
    return [f"timm/{n}" for n in families.values()] + [f"hf/{n}" for n in MODEL_MAPPING_NAMES]


def record_by_name(name: str) -> Recorded | None:
    library, _, model = name.partition("/")
    if library == "timm":
        return record(name, lambda: timm.create_model(model))
    transformers.logging.set_verbosity_error()

    def build() -> torch.nn.Module:
        built = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model))
        with contextlib.suppress(ValueError):  # The default needs 16-bit weights.
            built.set_experts_implementation("batched_mm")
        return built

    return record(name, build)


def survey(name: str, records: pathlib.Path) -> tuple[str, str]:
    """The result on a model, which is built only if `records` does not have it."""
    file = records / name.replace("/", "@")
    if not file.exists():
        file.write_bytes(pickle.dumps(record_by_name(name)))
    model = pickle.loads(file.read_bytes())
    return judge(model) if model else ("not built", "")
