"""All that the library assumes about what parameter names mean.

The words are general ones from the field, not the names of particular models. Each also matches its
plural.
"""

import functools
import re

from optax_discriminative._utils.paths import Path

Words = frozenset[str]


def _make_word_set(text: str) -> Words:
    return frozenset(word + ending for word in text.split() for ending in ("", "s"))


# Leaves.
BIAS = _make_word_set("bias biase b offset beta")
GAIN = _make_word_set("scale gain gamma lambda g")
WEIGHT = _make_word_set("kernel weight w")
STOCK = WEIGHT | BIAS | GAIN
TABLE = _make_word_set("embedding table")
RATE = _make_word_set("log decay lambda")  # Of a state-space model or a linear recurrence.
ADAPTER = _make_word_set("adapter")
MAGNITUDE = _make_word_set("magnitude")
BOX = _make_word_set("array value raw")
TOKEN = _make_word_set("token register")
CLASS = _make_word_set("cls class")
_SPECIAL = CLASS | _make_word_set("mask reg register dist")
VARIANCE = _make_word_set("var variance")
MOMENT = VARIANCE | _make_word_set("mean std")
RUNNING = _make_word_set("running moving")
LOSS_SCALAR = _make_word_set("t b temp temperature")

# Module types.
NORM = _make_word_set("ln bn gn rms")
BATCH = _make_word_set("bn gn batch batchnorm group groupnorm")
CONV = _make_word_set("conv convolution")
DECONV = _make_word_set("deconv deconvolution upconv")
EMBEDDING = _make_word_set("embed embedding embedder emb wte patchify")
POSITION = _make_word_set("pos position positional wpe posembed posemb relpos rope rotary")
GENERIC_TABLE = EMBEDDING | _make_word_set("weight table var")
CACHE = _make_word_set("cache cached buffer")
WAVES = _make_word_set("cos sin sincos cossin freq frequencie sinusoid sinusoidal")
RELATIVE = _make_word_set("rel relative")
_ENCODING = EMBEDDING | _make_word_set("encoding encoder encode enc table bias posembed posemb")
PROJECTION = _make_word_set("proj projection project projector")
PLAIN = PROJECTION | CONV | _make_word_set("dense linear fc general d")
DOWNSAMPLER = _make_word_set(
    "downsample downsampler downsampling down transition merge merging upsample"
)
DOWNSAMPLER |= _make_word_set("upsampler convtr")
LAYER = PLAIN | DOWNSAMPLER
POOL = _make_word_set("pool")
ATTENTION = _make_word_set("attention attn")
FUSED = _make_word_set("qkv kv")
QUERY_KEY_VALUE = FUSED | _make_word_set("query key value q k v wq wk wv wkv")
ATTENTION_OUTPUT = _make_word_set("out output o vec wo")
DEPTHWISE = _make_word_set("depthwise dw dwconv")
GATE = _make_word_set("gate gating wg")
ROUTER = _make_word_set("router routing")
FEED_FORWARD = _make_word_set("mlp ffn ff feed feedforward expert moe")
SUBLAYER = ATTENTION | FEED_FORWARD
QUERY = _make_word_set("query querie latent mask")  # Learned inputs of a decoder.
# Detectors call their output layers such embeddings.
DETECTED = _make_word_set("class bbox box mask")

# Containers.
BLOCK_ENDINGS = ("block", "blocks", "layer", "layers", "unit", "units", "segment", "segments")
SCAN = _make_word_set("scan scanned stack")
_SHORT_FOR_BLOCK = _make_word_set("h blk lyr")
BLOCK = SCAN | _SHORT_FOR_BLOCK | _make_word_set("resnet")
STAGE = _make_word_set("stage level group feature network body res")
BLOCK_WORDS = _make_word_set("block")
TOWER = _make_word_set("tower")
EXPERTS = _make_word_set("expert")
ENSEMBLE = _make_word_set("ensemble member vmap")
SIDE_BY_SIDE = EXPERTS | {"moe", "heads"}  # These stack their weights, but are no layers.
PARALLEL = TOWER | EXPERTS | _make_word_set("branch branche path member ensemble") | {"heads"}
PART = PARALLEL | SUBLAYER | DOWNSAMPLER  # What is numbered in these is no stage's blocks.
BODY = _make_word_set(
    "backbone encoder body trunk torso base feature extractor transformer pretrained"
)
WRAPPER = _make_word_set("param model module")
NETWORK = BODY | WRAPPER | _make_word_set("net network mlp decoder")
# With one of these, a module that is named for LoRA also contains the adapted weights.
ADAPTED = PLAIN | NETWORK | SUBLAYER | EMBEDDING | {"block", "layer", "einsum"}
# These specify only a module's layer type.
FILLER = PLAIN | NETWORK | BATCH | {"layer", "layers", "encoderdecoder", "sequence"}

# Where a module runs.
STEM = _make_word_set("stem patch patchify tokenizer subsample subsampler subsampling")
SHARED = _make_word_set("shared table")
LOOKUP = EMBEDDING | SHARED | TOKEN
HEAD = _make_word_set(
    "head classifier classification classif logit logitdense pooler pool pooled pooling "
    "predict prediction predictor score unembed unembedding readout regressor mtp"
) | {"outputs"}
POOLER = _make_word_set("pooler")
HEAD_NAMES = ("fc", "fc_norm", "cls", "decoder")
INPUT = _make_word_set("in input")
# What a policy receives in addition to its images.
OBSERVED = _make_word_set("state proprio obs observation")
TIME = _make_word_set("time timestep")
BEFORE = INPUT | _make_word_set("pre init initial root first before")
OUTPUT = _make_word_set("out output reverse")
LAST = _make_word_set("final upscale")
AFTER = OUTPUT | LAST | _make_word_set("post last after f top")
NECK = _make_word_set("neck merger fpn simfp pyramid")
SUBJECTS = _make_word_set("ff hidden state")  # As in 'input_ff_layer'.

# What a network does in a model of several.
TEXT = _make_word_set("text txt")
MODALITIES = (
    _make_word_set("vision visual image img video"),
    TEXT,
    _make_word_set("audio speech"),
    _make_word_set("query question user"),
    _make_word_set("doc document passage context ctx item candidate"),
)
LANGUAGE = _make_word_set("lm llm language")
MULTIMODAL = _make_word_set("mm modal multimodal")
BACKBONE = _make_word_set("backbone")
ENCODER = _make_word_set("encoder enc encoderblock src source down")
CONNECTOR = NECK | MULTIMODAL | _make_word_set("projector connector aligner resampler qformer")
CONNECTOR |= _make_word_set("mid middle bottleneck")
DECODER = LANGUAGE | _make_word_set("decoder dec encoderdecoder encoderdecoderblock tgt target up")
FUSION = LANGUAGE | _make_word_set("cross crossattention xattn decoder connector")
# Two block sequences of one network, of which the second follows the first. None matches any name.
LATER = _make_word_set("remainder post cls token")
MIXTURE = _make_word_set("moe")
PREFIX = _make_word_set("prefix")
SUFFIX = _make_word_set("suffix")
# Where local and global attention layers alternate, the global one ends each cycle.
_CYCLE_ORDER = (_make_word_set("local sliding"), _make_word_set("global full"))
SEQUELS = (
    (None, LATER),
    (_make_word_set("dense"), MIXTURE),
    (_make_word_set("double"), _make_word_set("single")),
    (_make_word_set("spatial"), _make_word_set("temporal")),
    (CONV, _make_word_set("dense linear fc")),
)


WORD = re.compile(r"MoE|[LD]oR[Aa]|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[^\W\d_]+")


@functools.lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Splits at underscores, digits and capitals: 'MAPHead_0' gives ('map', 'head')."""
    return tuple(word.lower() for word in WORD.findall(name))


def has_word(name: str, vocabulary: Words) -> bool:
    return not vocabulary.isdisjoint(split_words(name))


def has_only_words(name: str, vocabulary: Words) -> bool:
    return bool(split_words(name)) and vocabulary.issuperset(split_words(name))


def is_norm_word(word: str) -> bool:
    return word in NORM or word.endswith(("norm", "norms", "normalization"))


@functools.lru_cache(maxsize=4096)
def is_norm(name: str) -> bool:
    return any(map(is_norm_word, split_words(name)))


@functools.lru_cache(maxsize=4096)
def is_lora(name: str) -> bool:
    """Returns whether a name contains LoRA or DoRA, like 'LoRADense', 'loraA' or 'qlora'."""
    return any(re.fullmatch(r"q?[ld]ora.*|.*lora", word) for word in split_words(name))


def strip_box_key(path: Path) -> Path:
    """Returns `path` without the key under which a wrapper, such as Haliax's, stores the array."""
    if len(path) < 2 or not (path[-1].isdigit() or has_only_words(path[-1], BOX)):
        return path
    name = path[-2]
    is_array = has_word(name, WEIGHT | TABLE | RATE | {"bias"}) or has_only_words(name, STOCK)
    return path[:-1] if is_array or has_word(name, GAIN - {"g"}) or is_norm(name) else path


def is_token(name: str) -> bool:
    """Returns whether a leaf is a class, register or mask token."""
    if name in ("cls", "probe"):
        return True
    ends_in_token = not TOKEN.isdisjoint(split_words(name)[-1:])
    if ends_in_token and not has_word(name, EMBEDDING):
        return True
    return has_word(name, _SPECIAL) and has_only_words(name, _SPECIAL | EMBEDDING)


def is_position_table(name: str) -> bool:
    is_a_layer = has_word(name, PLAIN | (SUBLAYER - ATTENTION))
    is_relative = has_word(name, RELATIVE) and has_word(name, _ENCODING | POSITION)
    is_absolute = has_word(name, POSITION) and (
        has_word(name, _ENCODING) or has_only_words(name, POSITION)
    )
    return not is_a_layer and (is_relative or is_absolute)


def is_cycle_member(parent: str, name: str) -> bool:
    """Returns whether a module is named like `layers/layers_0`."""
    return any(map(str.isdigit, name)) and split_words(name) == split_words(parent) != ()


def get_cycle_position(name: str) -> int | None:
    """Returns 0 for a name like 'local_layers', 1 for one like 'global_layer', and otherwise
    None.
    """
    positions = [
        position for position, name_words in enumerate(_CYCLE_ORDER) if has_word(name, name_words)
    ]
    return positions[0] if len(positions) == 1 and is_layers(name) else None


@functools.lru_cache(maxsize=4096)
def is_many_layers(name: str) -> bool:
    """Returns whether a name indicates several layers, like 'layers', 'h' or 'ScanBlock_0'."""
    is_plural = "".join(split_words(name)).endswith(("layers", "blocks")) or name == "h"
    return has_word(name, SCAN | {"stacked"}) or (is_plural and not any(map(str.isdigit, name)))


@functools.lru_cache(maxsize=4096)
def is_layers(name: str) -> bool:
    """Returns whether a name could be a stack's. A scan often keeps the name of its one block."""
    is_block = "".join(split_words(name)).endswith(BLOCK_ENDINGS) or has_only_words(
        name, _SHORT_FOR_BLOCK
    )
    return is_many_layers(name) or (is_block and not has_word(name, SUBLAYER))


@functools.lru_cache(maxsize=4096)
def is_numbered_block(name: str) -> bool:
    """Returns whether a name is like '3' or 'block_3'."""
    has_number = any(map(str.isdigit, name))
    return name.isdigit() or (has_number and is_layers(name) and not is_many_layers(name))
