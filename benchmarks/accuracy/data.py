"""The benchmarks' images and texts.

Fashion-MNIST comes from Debian's package `dataset-fashion-mnist`. The texts come from NLTK's data,
which conda-forge has as `nltk_data`. Set NLTK_DATA to the directory that holds its `corpora`.
"""

import gzip
import os
import pathlib
import string
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
import tokenizers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

from benchmarks.accuracy.models import IMAGE_SIZE, PYTHIA

_FASHION_MNIST = pathlib.Path("/usr/share/datasets/fashion-mnist")
_CORPORA = pathlib.Path(os.environ.get("NLTK_DATA", "~/nltk_data")).expanduser() / "corpora"
# BERT-Tiny has no tokenizer.json. This model has one, with the same vocabulary.
_BERT_TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
_SENTENCE_TOKENS, _WINDOW_TOKENS = 16, 32
_MOST_CHARACTERS = 1_300_000  # Enough for a language model to see no window twice in 1,500 steps.


class Examples(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray

    def at(self, chosen: np.ndarray | slice) -> "Examples":
        return Examples(self.inputs[chosen], self.labels[chosen])

    def shuffled(self, seed: int | Sequence[int] = 0) -> "Examples":
        return self.at(np.random.default_rng(seed).permutation(len(self.labels)))

    def in_order(self, size: int) -> Iterator["Examples"]:
        """Whole batches only."""
        return (self.at(slice(i, i + size)) for i in range(0, len(self.labels) - size + 1, size))


def _existing(path: pathlib.Path) -> pathlib.Path:
    if not path.exists():
        raise SystemExit(f"{path} is missing. {__doc__}")
    return path


def _tokenizer(model: str) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_file(hf_hub_download(model, "tokenizer.json")).compile()


def fashion_mnist() -> Examples:
    def read(name: str, header: int) -> np.ndarray:
        packed = _existing(_FASHION_MNIST / f"t10k-{name}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    images, margin = read("images-idx3", 16).reshape(-1, 28, 28), (IMAGE_SIZE - 28) // 2
    padded = np.pad(images, [(0, 0), (margin, margin), (margin, margin)])
    return Examples(padded, read("labels-idx1", 8).astype(np.int32))


def letters() -> Examples:
    """Capital letters in Matplotlib's fonts, at random sizes, places and angles, under noise."""
    directory, rng = pathlib.Path(matplotlib.get_data_path(), "fonts/ttf"), np.random.default_rng(0)
    files = [*directory.glob("DejaVu*"), *directory.glob("STIXGeneral*")]
    files = sorted(file for file in files if "Display" not in file.name)  # Those have no letters.
    fonts = [ImageFont.truetype(file, size) for file in files for size in (20, 23, 26)]

    def drawn(letter: str) -> np.ndarray:
        image = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
        centre, font = IMAGE_SIZE / 2 + rng.uniform(-3, 3, 2), fonts[rng.integers(len(fonts))]
        ImageDraw.Draw(image).text(tuple(centre), letter, 255, font, anchor="mm")
        turned = np.asarray(image.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR))
        return np.clip(turned + rng.normal(0, 20, turned.shape), 0, 255).astype(np.uint8)

    labels = rng.integers(26, size=10_000, dtype=np.int32)
    return Examples(np.stack([drawn(string.ascii_uppercase[i]) for i in labels]), labels)


def _lines(name: str) -> list[str]:
    return _existing(_CORPORA / name).read_text("latin-1").strip().split("\n")


def _sentences(texts: Sequence[str], labels: Sequence[object]) -> Examples:
    """Each text as BERT's tokens, cut to one length or padded with 0."""
    tokenizer, padding = _tokenizer(_BERT_TOKENIZER), [0] * _SENTENCE_TOKENS
    ids = [[*tokenizer.encode(text).ids, *padding][:_SENTENCE_TOKENS] for text in texts]
    return Examples(np.array(ids), np.unique(labels, return_inverse=True)[1])


def trec() -> Examples:
    """Which of six kinds of answer a question asks for. A line reads 'NUM:date When was ...?'."""
    lines = _lines("qc/train.txt") + _lines("qc/test.txt")
    return _sentences([x.split(" ", 1)[1] for x in lines], [x.split(":")[0] for x in lines])


def subjectivity() -> Examples:
    """Whether a sentence is from a film's review or from a summary of its plot."""
    plots, reviews = map(
        _lines, ("subjectivity/plot.tok.gt9.5000", "subjectivity/quote.tok.gt9.5000")
    )
    return _sentences(plots + reviews, [0] * len(plots) + [1] * len(reviews))


def windows(pattern: str, model: str = PYTHIA) -> np.ndarray:
    """The corpus files that match, as rows of a model's tokens, each with one more to predict."""
    files = sorted(_existing(_CORPORA / pattern.split("/")[0]).parent.glob(pattern))
    words = (word for file in files for word in file.read_text("latin-1").split())
    ids = np.array(_tokenizer(model).encode(" ".join(words)[:_MOST_CHARACTERS]).ids)
    size = _WINDOW_TOKENS + 1
    return ids[: len(ids) // size * size].reshape(-1, size)


def by_frequency(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that occur, the most frequent first, and `ids` as places among them."""
    vocabulary, places, counts = np.unique(ids, return_inverse=True, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    return vocabulary[order], np.argsort(order)[places]
