"""Classifies each parameter from the shapes of its layer, with names to break ties.

Stack detection, the weight decay mask, the head, Muon, `blend` and the depth rules all read this
classification. A layer is the set of arrays that one module stores directly.
"""

import collections
import dataclasses
import enum
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from optax_discriminative._tree import naming
from optax_discriminative._utils.paths import Path, Shape, TreeSpec

# The shape of each array of a layer, by its name. It is None where a wrapper masks the array.
Layer = Mapping[str, Shape | None]
# Two groups of axes. Any other axis indexes separate matrices.
Matrix = tuple[tuple[int, ...], tuple[int, ...]]


class Role(enum.Enum):
    """The function of a parameter. A norm's bias and a layer scale are `NORM`."""

    KERNEL = enum.auto()
    BIAS = enum.auto()
    NORM = enum.auto()
    EMBEDDING = enum.auto()
    ADAPTER = enum.auto()
    STATISTIC = enum.auto()
    OTHER = enum.auto()


class Kernel(NamedTuple):
    """The sizes of a kernel whose orientation is known."""

    fan_in: int
    fan_out: int
    spatial_axes: int
    has_bias: bool


class AmbiguousAxesError(Exception):
    """Names and shapes do not show which axes of a weight form a matrix."""


@functools.lru_cache(maxsize=4096)
def _is_bias_name(name: str) -> bool:
    words = naming.split_words(name)
    if name == "B":  # A lone B is a matrix, as in LoRA.
        return False
    if naming.has_word(name, naming.WEIGHT):  # 'bias_weight' is a weight, and 'weight_bias' a bias.
        return words[-1] in ("bias", "biases")
    is_offset = words[-1:] == ("beta",) and not naming.has_word(name, naming.PLAIN)
    return (
        is_offset or naming.has_only_words(name, naming.BIAS) or bool({"bias", "biases"} & {*words})
    )


@functools.lru_cache(maxsize=4096)
def _is_gain_name(module: str, name: str) -> bool:
    """Returns whether an array is named as the gain of a norm, or as a layer scale."""
    if naming.has_only_words(name, naming.GAIN | {"layer"}):
        return True
    if naming.is_norm(name) and not naming.has_word(name, naming.WEIGHT - {"weight"}):
        return True
    words = naming.split_words(name)
    if words not in (("weight",), ("w",)):
        return any(word in naming.GAIN and len(word) > 1 for word in words[-1:])
    # 'norm_proj' and 'ada_ln_modulation' may contain matrices.
    module_words = [w for w in naming.split_words(module) if w not in naming.BEFORE | naming.AFTER]
    return any(map(naming.is_norm_word, module_words[-1:]))


def _is_vector_shape(shape: Shape) -> bool:
    """Returns whether `shape` is that of a vector, which may be padded with unit axes."""
    if len(shape) == 2:
        return shape[0] == 1  # A column is a kernel with one output.
    return sum(size > 1 for size in shape) < 2


@dataclasses.dataclass(frozen=True, eq=False)
class Parameter:
    """One array, classified together with the other arrays of its layer.

    Attributes:
        path: Its path, without the key of any box around it.
        shape: Its shape, or None if a wrapper masks it.
        layer: The arrays of its module.
        paired_factor: For a low-rank factor, the path of the other one.
        is_next_to_factors: Whether its module also stores a low-rank factor.
    """

    path: Path
    shape: Shape | None
    layer: Layer
    paired_factor: Path | None
    is_next_to_factors: bool

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else ""

    @property
    def module_name(self) -> str:
        return self.path[-2] if len(self.path) > 1 else ""

    @property
    def rank(self) -> int:
        return len(self.shape or ())

    @functools.cached_property
    def bias_shape(self) -> Shape | None:
        """The shape of the layer's bias, if this is the layer's generically named weight."""
        if self.name not in ("kernel", "weight", "w"):
            return None
        return self.layer.get("bias", self.layer.get("b"))

    @functools.cached_property
    def _is_statistic(self) -> bool:
        if "batch_stats" in self.path or self.name == "num_batches_tracked":
            return True
        words = set(naming.split_words(self.name))
        if not words & naming.MOMENT:
            return False
        # Without a prefix, 'mean' and 'var' may be the parameters of a distribution.
        has_gain = "scale" in self.layer or "gamma" in self.layer
        is_in_norm = naming.is_norm(self.module_name) or (has_gain and len(self.layer) > 2)
        return bool(words & naming.RUNNING) or (is_in_norm and words <= naming.MOMENT)

    @functools.cached_property
    def is_bias(self) -> bool:
        """Whether it is the bias of a kernel or of a norm."""
        is_second_matrix = self.name == "b" and "a" in self.layer and self.rank > 1
        return _is_bias_name(self.name) and not (self.paired_factor or is_second_matrix)

    @functools.cached_property
    def is_gain(self) -> bool:
        """Whether it is the gain of a norm, or a layer scale."""
        if self.is_bias or self.paired_factor or self._is_statistic or self._is_magnitude:
            return False
        if self.bias_shape is not None and self.name != "kernel":
            if self.bias_shape == self.shape:
                return True
            if len(self.bias_shape) < self.rank:
                return False
        is_vector_weight = self.name == "weight" and self.rank == 1
        return is_vector_weight or _is_gain_name(self.module_name, self.name)

    @functools.cached_property
    def _is_magnitude(self) -> bool:
        """Whether it is DoRA's magnitude, or another vector or scalar of a low-rank adapter."""
        names = self.path[-3:]
        if any(naming.has_word(name, naming.MAGNITUDE) for name in names):
            return self.is_next_to_factors or any(map(naming.is_lora, self.path))
        is_vector = self.shape is not None and _is_vector_shape(self.shape)
        if not is_vector or self.paired_factor or self.is_bias or naming.is_norm(self.name):
            return False
        is_base_weight = naming.has_only_words(self.name, naming.WEIGHT)
        return naming.is_lora(self.name) or (self.is_next_to_factors and not is_base_weight)

    @functools.cached_property
    def is_in_adapter(self) -> bool:
        """Whether it belongs to an adapter, and not to the layer that is adapted."""
        if self.paired_factor or self._is_magnitude or naming.is_lora(self.name):
            return True
        if any(naming.has_word(name, naming.ADAPTER) for name in self.path):
            return True
        # 'LoRADense' and 'lora_model' contain the adapted weights too.
        is_in_lora = any(
            naming.is_lora(name) and not naming.has_word(name, naming.ADAPTED) for name in self.path
        )
        return is_in_lora and not self.is_next_to_factors

    @functools.cached_property
    def _is_position_or_token(self) -> bool:
        """Whether it is a position table, a fixed sinusoidal table, or a learned token."""
        name, is_in_position_table = self.name, naming.is_position_table(self.module_name)
        if naming.is_token(name) or naming.is_position_table(name):
            return True
        if naming.has_only_words(name, naming.GENERIC_TABLE):
            return is_in_position_table and self.bias_shape is None
        if naming.has_word(name, naming.WEIGHT | naming.PLAIN) or naming.is_lora(name):
            return False
        is_cached = is_in_position_table and naming.has_word(name, naming.CACHE)
        return is_cached or name == "pe" or naming.has_word(name, naming.WAVES)

    @functools.cached_property
    def _is_in_table_module(self) -> bool:
        """Whether it is the array of a module that is named as a lookup table."""
        module = self.module_name
        is_named_as_table = naming.has_word(module, naming.LOOKUP | naming.POSITION)
        is_projection = naming.has_word(module, naming.PLAIN) or self.name == "kernel"
        return is_named_as_table and not is_projection and self.rank == 2

    @functools.cached_property
    def _is_named_as_matrix(self) -> bool:
        is_named_so = naming.has_word(self.name, naming.WEIGHT | naming.TABLE)
        return is_named_so or naming.is_lora(self.name) or self.paired_factor is not None

    @functools.cached_property
    def is_matrix(self) -> bool:
        """Whether it is a kernel, a low-rank factor or a token table: what gets weight decay."""
        if self.shape is None or self.rank < 2:
            return False
        if self.paired_factor or not self.path:
            return True
        if self._is_vector or self._is_magnitude or self._is_position_or_token:
            return False
        if self._is_named_as_matrix:
            return True
        return not (_is_vector_shape(self.shape) or naming.has_word(self.name, naming.RATE))

    @property
    def _is_vector(self) -> bool:
        return self.is_bias or self.is_gain or self._is_statistic

    @functools.cached_property
    def role(self) -> Role:
        if self._is_statistic:
            return Role.STATISTIC
        if self.is_bias:
            return Role.NORM if self._is_bias_of_norm else Role.BIAS
        is_in_norm = naming.is_norm(self.module_name) or naming.is_norm(self.name)
        is_weight_length = self.path[-2:] == ("weight", "original0")  # PyTorch's weight norm.
        if self.is_gain or is_weight_length or (is_in_norm and not self.is_matrix):
            return Role.NORM
        if self.is_in_adapter:
            return Role.ADAPTER
        is_table = self._is_in_table_module and self.bias_shape is None
        if is_table or self._is_position_or_token or naming.has_word(self.name, naming.TABLE):
            return Role.EMBEDDING
        return Role.KERNEL if self.is_matrix or self._is_named_as_matrix else Role.OTHER

    @property
    def is_weight(self) -> bool:
        """Whether it is neither a bias, nor part of a norm."""
        return self.role not in (Role.BIAS, Role.NORM, Role.STATISTIC)

    @property
    def is_variance(self) -> bool:
        return self.role is Role.STATISTIC and naming.has_word(self.name, naming.VARIANCE)

    def _iter_siblings(self) -> Iterator["Parameter"]:
        for name, shape in self.layer.items():
            if name != self.name:
                yield dataclasses.replace(self, path=(*self.path[:-1], name), shape=shape)

    @property
    def _is_bias_of_norm(self) -> bool:
        if naming.is_norm(self.name):
            return True
        siblings = list(self._iter_siblings())
        if any(sibling.is_matrix or sibling.name == "kernel" for sibling in siblings):
            return False
        has_gain = len(self.path) > 1 and any(sibling.is_gain for sibling in siblings)
        return has_gain or naming.is_norm(self.module_name)

    @functools.cached_property
    def kernel(self) -> Kernel | None:
        """Its sizes, if it is a kernel whose orientation is known."""
        shape = self.shape or ()
        if self.rank < 2 or self.name not in ("kernel", "weight", "w") or self._is_in_table_module:
            return None
        fan_in, fan_out = shape[1::-1] if self.name == "weight" else shape[-2:]
        biases = [size for name, size in self.layer.items() if _is_bias_name(name)]
        is_transposed = fan_in != fan_out and (fan_in,) in biases
        return None if is_transposed else Kernel(fan_in, fan_out, self.rank - 2, bool(biases))

    @property
    def has_cubic_window(self) -> bool:
        """Whether, as a convolution, it would have two or three equally long spatial axes."""
        shape = self.shape or ()
        window = shape[2:] if self.name == "weight" else shape[:-2]
        return len(window) in (2, 3) and len(set(window)) == 1

    @property
    def is_usual_convolution(self) -> bool:
        """Whether it has a cubic window, or one spatial axis in a module that is named so."""
        is_named_so = naming.has_word(self.module_name, naming.CONV | naming.DEPTHWISE)
        return self.has_cubic_window or (is_named_so and self.rank == 3)

    # The remaining properties compare the array's rank with what one layer needs.

    @functools.cached_property
    def spare_axis_count(self) -> int:
        """The number of axes that a vector has beyond those of any layout of one layer."""
        shape = self.shape or ()
        if not self._is_vector or self.rank < 2:
            return 0
        count = 1 if self.rank == 2 else max(sum(size > 1 for size in shape) - 1, 0)
        if not self.is_bias:
            return count
        kernels = [
            sibling.shape or ()
            for sibling in self._iter_siblings()
            if sibling.rank > self.rank and not sibling._is_vector
        ]
        is_padded = shape[0] > 1 and set(shape[1:]) == {1}
        # The bias of a multi-head projection has the shape of its kernel's last axes.
        is_of_heads = any(k[-self.rank :] == shape and k[0] != shape[0] for k in kernels)
        return min(count, 1) if kernels and not (is_padded or is_of_heads) else 0

    @property
    def has_lowest_rank(self) -> bool:
        """Whether it has the rank of a plain vector or matrix, as few stacked arrays do."""
        if self._is_vector:
            return self.rank < 2
        return self._is_named_as_matrix and self.is_weight and self.rank < 3

    @property
    def excludes_stack(self) -> bool:
        """Whether its layer would match no layout with one axis removed."""
        shape, bias_shape = self.shape or (), self.bias_shape or ()
        if self.is_bias:
            return self.rank == 1
        if self.name == "kernel" and self.rank == 2:
            return True
        # Equinox pads the bias of a convolution: (out, 1) for the weight (out, in, window).
        if self.name != "weight" or self.rank < 3:
            return False
        return bias_shape == (shape[0], *[1] * (self.rank - 2)) and shape[1] > 1


# Maps the word for the factor that reads the input to that for the one that writes the output.
_SECOND_FACTOR_WORDS = {"a": "b", "down": "up", "in": "out", "left": "right", "u": "v"}
_FACTOR_WORDS = {*_SECOND_FACTOR_WORDS, *_SECOND_FACTOR_WORDS.values()}


def _match_case(word: str, example: str) -> str:
    """Returns the lowercase `word` in the letter case of `example`."""
    if example.istitle():
        return word.title()
    return word.upper() if example.isupper() else word


def _name_second_factor(path: Path) -> Path | None:
    """Returns the path of the second factor, if `path` is named as the first factor of a LoRA."""
    for i in reversed(range(max(len(path) - 3, 0), len(path))):
        name = path[i]
        words = [m for m in naming.WORD.finditer(name) if m[0].lower() in _FACTOR_WORDS]
        if not words:
            continue
        word = words[-1]
        second_word = _SECOND_FACTOR_WORDS.get(word[0].lower())
        if second_word is None:  # It is named as a second factor itself.
            return None
        # Other layers are called 'down' and 'in' too, so those need a LoRA's name nearby.
        is_layer_word = second_word != "b"
        scope = path[max(i - 1, 0) : i + 1] if is_layer_word else path[: i + 1]
        if not any(map(naming.is_lora, scope)):
            return None
        second = _match_case(second_word, word[0])
        return (*path[:i], name[: word.start()] + second + name[word.end() :], *path[i + 1 :])
    return None


def _multiply_shapes(a: Shape | None, b: Shape | None) -> Shape | None:
    """Returns the shape of `a @ b`, if they are low-rank factors with equal leading axes."""
    if a is None or b is None or min(len(a), len(b)) < 2 or (*a[:-2], a[-1]) != b[:-1]:
        return None
    return (*a[:-1], b[-1]) if a[-1] < min(a[-2], b[-1]) else None


def _iter_factor_pairs(shapes: Mapping[Path, Shape | None]) -> Iterator[tuple[Path, Path]]:
    """Yields candidate pairs of low-rank factors, the most reliable first."""
    matrices = [
        path for path, shape in shapes.items() if path and (shape is None or len(shape) > 1)
    ]
    by_module, by_adapter = collections.defaultdict(list), collections.defaultdict(list)
    for path in matrices:
        by_module[path[:-1]].append(path)
        for i in reversed(range(len(path))):
            if naming.is_lora(path[i]) and not naming.has_word(path[i], naming.ADAPTED):
                by_adapter[path[: min(i + 1, len(path) - 1)]].append(path)
                break

    named = ((path, _name_second_factor(path)) for path in matrices)
    for first, second in named:
        # In a module that is named 'down', a kernel with siblings is a layer, and not a factor.
        is_layer = second and first[:-1] != second[:-1] and len(by_module[first[:-1]]) > 1
        if second is not None and second in by_module.get(second[:-1], ()) and not is_layer:
            yield first, second

    for members in by_module.values():
        kernels = {shapes[path] for path in members if path[-1] in ("kernel", "weight", "w")}
        others = [path for path in members if path[-1] not in ("kernel", "weight", "w")]
        for a, b in itertools.permutations(others if kernels else (), 2):
            if (product := _multiply_shapes(shapes[a], shapes[b])) and product in kernels:
                yield a, b

    for members in by_adapter.values():
        for a, b in itertools.permutations(members if len(members) == 2 else (), 2):
            if _multiply_shapes(shapes[a], shapes[b]):
                yield a, b


def _split_off_axis(axis: int, rank: int, apart: tuple[int, ...] = ()) -> Matrix:
    return (axis % rank,), tuple(i for i in range(rank) if i != axis % rank and i not in apart)


def _split_last_two_axes(rank: int) -> Matrix:
    return (rank - 2,), (rank - 1,)


def _has_word(parameter: Parameter, name_count: int, words: naming.Words) -> bool:
    """Returns whether one of the last `name_count` names in a parameter's path has a word."""
    return any(naming.has_word(name, words) for name in parameter.path[-name_count:])


def _is_channels_first(parameter: Parameter) -> bool:
    """Returns whether a convolution is `(out, in, *window)`, and not `(*window, in, out)`."""
    shape, bias_shape = parameter.shape or (), parameter.bias_shape
    if bias_shape and (max(bias_shape) == shape[0]) != (max(bias_shape) == shape[-1]):
        return max(bias_shape) == shape[0]
    if parameter.name not in ("kernel", "weight"):  # Haiku and `lax.conv` differ.
        return max(shape[2:]) < max(shape[:-2])
    is_named_so = parameter.name == "weight"
    channels, window = (shape[:2], shape[2:]) if is_named_so else (shape[-2:], shape[:-2])
    has_square_window = not is_named_so and len(set(window)) == 1
    if len(shape) == 4 and channels[0] == channels[1] < min(window) and not has_square_window:
        raise AmbiguousAxesError  # The name is of one layout, and the shape of the other.
    return is_named_so


def _find_convolution_axes(parameter: Parameter) -> Matrix | None:
    shape = parameter.shape or ()
    if len(shape) == 2:  # A window for each channel, or else a dense layer that is named so.
        return None if _DEPTHWISE_RATIO * min(shape) <= max(shape) else _split_last_two_axes(2)
    is_channels_first = _is_channels_first(parameter)
    if 1 in (shape[:2] if is_channels_first else shape[-2:]):
        return None
    return _split_off_axis(0 if is_channels_first else -1, len(shape))


_DEPTHWISE_RATIO = 8  # A depthwise kernel has at least this many times more channels than taps.


class Classification:
    """The `Parameter` of each path of a tree."""

    def __init__(self, tree_spec: TreeSpec) -> None:
        shapes = dict(zip(tree_spec.paths, tree_spec.shapes, strict=True))
        unboxed = {path: naming.strip_box_key(path) for path in shapes}
        layers: dict[Path, dict[str, Shape | None]] = collections.defaultdict(dict)
        for path, bare in unboxed.items():
            layers[bare[:-1]]["".join(bare[-1:])] = shapes[path]

        # Maps the first factor of each low-rank adapter to its second.
        self.factor_pairs: dict[Path, Path] = {}
        paired: dict[Path, Path] = {}
        for a, b in _iter_factor_pairs(shapes):
            if a not in paired and b not in paired:
                self.factor_pairs[a] = b
                paired |= {a: b, b: a}
        with_factors = {path[:-1] for path in paired}

        self._parameters = {
            path: Parameter(
                bare, shapes[path], layers[bare[:-1]], paired.get(path), bare[:-1] in with_factors
            )
            for path, bare in unboxed.items()
        }

    def __getitem__(self, path: Path) -> Parameter:
        return self._parameters[path]

    @functools.cached_property
    def _stream_widths(self) -> set[int]:
        """The sizes of the norms outside attention, which are those of the residual stream."""
        return {
            parameter.shape[-1]
            for parameter in self._parameters.values()
            if parameter.is_gain and parameter.shape
            if not _has_word(parameter, 2, naming.QUERY_KEY_VALUE)
        }

    @functools.cached_property
    def _parameters_by_module(self) -> Mapping[Path, list[Parameter]]:
        by_module = collections.defaultdict(list)
        for parameter in self._parameters.values():
            for length in range(len(parameter.path)):
                by_module[parameter.path[:length]].append(parameter)
        return by_module

    @staticmethod
    def _get_layer_path(parameter: Parameter) -> Path:
        """Returns the module whose weight a parameter is. One with a specific name is that."""
        is_generic = naming.has_only_words(parameter.name, naming.WEIGHT) or parameter.paired_factor
        return parameter.path[:-1] if is_generic else parameter.path

    def _is_router(self, parameter: Parameter) -> bool:
        if _has_word(parameter, 3, naming.ROUTER):
            return True
        layer = self._get_layer_path(parameter)
        is_gate = naming.has_only_words("".join(layer[-1:]), naming.GATE)
        if not is_gate or naming.has_word("_".join(layer[-2:]), naming.ATTENTION):
            return False
        # The gate of a plain MLP is a matrix. A router has experts as siblings.
        return parameter.rank == 2 and any(
            other.rank > 2 or naming.has_word(other.path[len(layer) - 1], naming.EXPERTS)
            for other in self._parameters_by_module[layer[:-1]]
            if not other.paired_factor
        )

    def _is_expert(self, parameter: Parameter) -> bool:
        siblings = self._parameters_by_module[self._get_layer_path(parameter)[:-1]]
        is_named_so = _has_word(parameter, 3, naming.EXPERTS | naming.MIXTURE)
        return is_named_so or any(map(self._is_router, siblings))

    def _find_factor_axes(self, path: Path, other: Path) -> Matrix:
        """Returns a factor's axes. The rank is the last axis of `A`, and the first of `B`."""
        a, b = (path, other) if path in self.factor_pairs else (other, path)
        a_shape, b_shape, rank = self[a].shape or (), self[b].shape or (), self[path].rank
        if a_shape[:-2] == b_shape[:-2] and a_shape[-1:] == b_shape[-2:-1]:
            return _split_last_two_axes(rank)  # Each head or expert has a separate adapter.
        if a_shape[-1:] != b_shape[:1]:
            raise AmbiguousAxesError
        return _split_off_axis(-1 if path == a else 0, rank)

    def _find_attention_axes(self, parameter: Parameter) -> Matrix:
        """Returns the axes of an attention projection: the model's width, and all heads."""
        shape, fused = parameter.shape or (), []
        if len(shape) == 4 and _has_word(parameter, 2, naming.FUSED):
            count = 3 if _has_word(parameter, 2, frozenset({"qkv"})) else 2
            fused = [axis for axis in (0, 1) if shape[axis] == count][:1]
        axes = [axis for axis in range(len(shape)) if axis not in fused]
        if len(axes) != 3:
            raise AmbiguousAxesError
        by_size = [axis for axis in axes if shape[axis] in self._stream_widths]
        by_name = []
        if _has_word(parameter, 2, naming.ATTENTION_OUTPUT):
            # The first of two output projections, 'o_a_proj', has a matrix for each group of heads.
            if _has_word(parameter, 2, frozenset({"a"})):
                return _split_last_two_axes(len(shape))
            by_name = axes[-1:]
        elif _has_word(parameter, 2, naming.QUERY_KEY_VALUE):
            largest = max(shape[axis] for axis in axes[:2])  # No model has more heads than width.
            by_name = [axis for axis in axes[:2] if shape[axis] == largest]
        matching = set(by_name or by_size) & set(by_size or by_name)
        if len(matching) != 1:
            raise AmbiguousAxesError
        return _split_off_axis(matching.pop(), len(shape), tuple(fused))

    def find_matrix_axes(self, path: Path) -> Matrix | None:
        """Returns the two groups of axes of a matrix in a block.

        Returns None for a table, a router or a depthwise kernel.

        Raises:
            AmbiguousAxesError: If the tree does not show the axes.
        """
        parameter = self[path]
        shape, rank = parameter.shape or (), parameter.rank
        is_table = _has_word(parameter, 3, naming.EMBEDDING | naming.TABLE | naming.STEM)
        if is_table or _has_word(parameter, 2, naming.DEPTHWISE) or self._is_router(parameter):
            return None
        if parameter.paired_factor and rank > 2:
            return self._find_factor_axes(path, parameter.paired_factor)
        is_unfused = parameter.name in ("kernel", "weight") and not _has_word(
            parameter, 2, naming.FUSED
        )
        has_window = is_unfused and parameter.has_cubic_window
        if not parameter.paired_factor and (has_window or _has_word(parameter, 2, naming.CONV)):
            return _find_convolution_axes(parameter)
        if rank == 2:
            return _split_last_two_axes(2)
        is_in_mixture = _has_word(parameter, 3, naming.EXPERTS | naming.MIXTURE)
        if _has_word(parameter, 3, naming.ATTENTION) or (
            _has_word(parameter, 2, naming.QUERY_KEY_VALUE) and not is_in_mixture
        ):
            return self._find_attention_axes(parameter)
        if rank == 3 and self._is_expert(parameter):
            return _split_last_two_axes(3)
        # A gated MLP may store its two input matrices in one array, also for each expert.
        is_named_pair = shape[-3] == 2 and _has_word(parameter, 2, naming.GATE)
        if is_named_pair and (rank == 3 or self._is_expert(parameter)):
            return _split_last_two_axes(rank)
        if rank == 3 and shape.count(2) == 1 and _has_word(parameter, 3, naming.SUBLAYER):
            first, second = (axis for axis, size in enumerate(shape) if size != 2)
            return (first,), (second,)
        if rank == 3 and _has_word(parameter, 2, naming.ATTENTION_OUTPUT):
            return self._find_attention_axes(parameter)
        if parameter.bias_shape == (shape[0], shape[-1]) and rank == 3:
            return _split_last_two_axes(3)  # Each group has its own matrix and bias.
        if rank == 3 and shape[1] == 1:
            return None  # A depthwise convolution, in either layout.
        raise AmbiguousAxesError


@functools.lru_cache(maxsize=64)
def classify(tree_spec: TreeSpec) -> Classification:
    """Classifies the parameters of `tree_spec`, from whose shapes any layer axes are removed."""
    return Classification(tree_spec)
