"""Finds a data set's images, classes and splits, and loads batches with Grain.

The image at each index of the stream, and its crop, depend on that index alone. So a run resumes
by skipping to its step, and any number of hosts share the same batches.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import hashlib
import math
import os
import re
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import grain
import jax
import numpy as np

from optax_discriminative.examples import _images, _runtime
from optax_discriminative.examples._config import Settings
from optax_discriminative.examples._errors import UserError

# Paths are strings, which for a million images take a fifth of the memory of `pathlib`'s.
ByClass = dict[str, list[str]]
# The images to train on, and those to hold out if the directory has them.
Splits = tuple[ByClass, ByClass | None]

# Some of these need a Pillow plug-in. Without it they are reported, and not silently left out.
_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".jxl", ".pbm", ".pgm", ".png", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
# What systems and file servers add, with thumbnails, deleted files and snapshots in it.
ADDED_BY_SYSTEMS: frozenset[str] = frozenset(
    {"__MACOSX", "Network Trash Folder", "lost+found", "~snapshot"}  # macOS, Linux and NetApp.
    | {"$RECYCLE.BIN", "$Recycle.Bin", "RECYCLER", "System Volume Information"}  # Windows.
    | {"@eaDir", "@tmp", "@sharebin", "#recycle", "#snapshot"}  # Synology.
    | {"@Recycle", "@Recently-Snapshot", "@Transcode", "@__thumb"}  # QNAP.
)
_EXACT_NAMES = ("train", "test", "val", "valid", "validation")
_FILLER = r"(?:data|dataset|set|images?|imgs?|split|folder|daten)*"


class _SplitRole(enum.Enum):
    """The words for a split. Of the last two, the first that a directory has is held out."""

    TRAIN = "train|training|trn|entrenamiento|entra[iî]nement|treino|treinamento|训练集?"
    TEST = "test|testing|tst|holdout|heldout|pruebas?|teste|测试集?"
    VALIDATION = "val|valid|validate|validating|validation|eval|evaluation|dev|验证集?"


class Listing(NamedTuple):
    """How the names in a directory are read.

    Attributes:
        skipped: The names of the entries to ignore.
        decode_errors: The error handler for bytes that are not UTF-8. The default escapes them, so
            that different names stay different.
    """

    skipped: frozenset[str] = ADDED_BY_SYSTEMS
    decode_errors: str = "backslashreplace"

    def normalize_name(self, name: str) -> str:
        """Returns `name` as valid text, with the same accents on macOS as on other systems."""
        return unicodedata.normalize("NFC", os.fsencode(name).decode(errors=self.decode_errors))


DEFAULT_LISTING = Listing()


def _list_visible(directory: str, listing: Listing) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name not in listing.skipped]
    return sorted(visible, key=lambda entry: listing.normalize_name(entry.name))


def find_images(directory: str, listing: Listing = DEFAULT_LISTING) -> Iterator[str]:
    for entry in _list_visible(directory, listing):
        if entry.is_dir():
            yield from find_images(entry.path, listing)
        elif entry.name.lower().endswith(_SUFFIXES):
            yield entry.path


def get_name_within_class(path: str, root: str, label: str, listing: Listing) -> str:
    """Returns an image's path below the directory of its class, as it reads on any system."""
    parts = listing.normalize_name(path.removeprefix(root)).split(os.sep)
    return "/".join(parts[parts.index(label) + 1 :])


def _group_by_subdirectory(paths: Iterable[str], depth: int, listing: Listing) -> ByClass:
    """Groups images by the directory that their paths have at `depth`, if they have one there."""
    groups: ByClass = {}
    for path in paths:
        if len(components := path.split(os.sep)) > depth + 1:
            groups.setdefault(listing.normalize_name(components[depth]), []).append(path)
    return groups


def _get_split_role(name: str, *, alone: bool = False) -> _SplitRole | None:
    """Returns the split that a word of `name` indicates.

    With `alone`, the name must have no other words.
    """
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    candidates = ["".join(words)] if alone else words
    patterns = {role: f"{_FILLER}(?:{role.value})s?{_FILLER}" for role in _SplitRole}
    return next(
        (role for role, p in patterns.items() for w in candidates if re.fullmatch(p, w)), None
    )


def _choose_split_name(names: list[str], root: str) -> str:
    exact = [name for known in _EXACT_NAMES for name in names if name.lower() == known]
    if len(names) > 1 and not exact:
        raise UserError(
            f"{root} contains {names}, which look like the same split. Merge them, or name the two "
            "to use 'train' and 'test'."
        )
    return (exact or names)[0]


def _find_split_names(inner: dict[str, ByClass], root: str) -> tuple[str, str | None] | None:
    """Returns the directories to train on and to hold out.

    A split has class directories, unlike a class.
    """
    named = [name for name in inner if inner[name]]
    train, *held = (
        [name for name in named if _get_split_role(name) is role] for role in _SplitRole
    )
    is_unambiguous = any(name.lower() == "train" for name in train) or len(inner) == 1
    # 'train station' and 'test tube' may be classes with subdirectories of their own.
    is_pair = any(
        (_get_split_role(a, alone=True) and _get_split_role(b, alone=True))
        or _have_same_classes(inner[a], inner[b])
        for a in train
        for b in [*held[0], *held[1]]
    )
    if not train or not (is_unambiguous or is_pair):
        return None
    return _choose_split_name(train, root), next(
        (_choose_split_name(names, root) for names in held if names), None
    )


def _have_same_classes(a: ByClass, b: ByClass) -> bool:
    return len(a.keys() & b.keys()) > 1 or (
        len(a) == len(b) == 1 and all(map(_get_split_role, a | b))
    )


def _check_classes(inner: dict[str, ByClass], root: str) -> None:
    """Raises `UserError` for splits that would be mistaken for classes, and warns where they may
    be.
    """
    names, fullest = list(inner), max(inner.values(), key=len, default={})
    similar = [name for name in names if len(inner[name].keys() & fullest.keys()) > 1]
    fix = (
        "Keep a directory for each class in one named 'train', and any held out in one named "
        "'test'."
    )
    if len(names) > 1 and all(_get_split_role(name, alone=True) for name in names):
        raise UserError(f"{root} contains {names}, which look like splits, not classes. {fix}")
    if len(similar) > 1:
        description = (
            f"{root} contains {similar[:4]}, each with directories such as {list(fullest)[:4]}"
        )
        if any(_get_split_role(name, alone=True) for name in similar) and similar == names:
            raise UserError(
                f"{description}, but does not specify which to train on and hold out. {fix}"
            )
        _runtime.print_warning(
            f"{description}. The outer ones are taken for the classes. If they are splits: {fix}"
        )


def _count_components(root: str) -> int:
    return len(os.path.join(root, "").split(os.sep))


def group_two_levels(
    root: str, images: list[str], listing: Listing
) -> tuple[ByClass, dict[str, ByClass]]:
    """Returns the images by the directory of `root` that they are in, and by the one below that."""
    outer = _group_by_subdirectory(images, _count_components(root) - 1, listing)
    return outer, {
        name: _group_by_subdirectory(paths, _count_components(root), listing)
        for name, paths in outer.items()
    }


def find_splits(root: str, images: list[str], listing: Listing) -> Splits:
    outer, inner = group_two_levels(root, images, listing)
    if not (names := _find_split_names(inner, root)):
        _check_classes(inner, root)
        return outer, None

    def classes(split: str) -> ByClass:
        # Unpacking 'train.zip' often leaves 'train/train'.
        if list(inner[split]) == [split]:
            return _group_by_subdirectory(outer[split], _count_components(root) + 1, listing)
        return inner[split]

    train, test = classes(names[0]), classes(names[1]) if names[1] else None
    if unknown := sorted((test or {}).keys() - train.keys()):
        raise UserError(f"The classes {unknown} have no images in {root}/{names[0]}. Add some.")
    if unused := [name for name in outer if name not in names]:
        _runtime.print_warning(
            f"Training on {names[0]!r} in {root}. The images in {unused[:8]} are not used."
        )
    return train, test


Groups = Mapping[str, Sequence[_images.Item]]
NamesByClass = Mapping[str, Sequence[str]]
# Maps the image names of each class to an order of their indices, and how many of the first are
# held out.
HoldOut = Callable[[NamesByClass], dict[str, tuple[list[int], int]]]

_HELD_OUT_FRACTION = 0.2


@dataclasses.dataclass(frozen=True)
class ImageSet:
    # Grain names a function by its repr, which would list each image of a split that it is given.
    items: Sequence[_images.Item] = dataclasses.field(repr=False)
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Dataset:
    classes: list[str]
    train: ImageSet
    test: ImageSet

    @property
    def summary(self) -> dict[str, object]:
        """What must stay the same for a run to be resumed."""
        return {
            "classes": self.classes,
            "train_images": len(self.train.items),
            "test_images": len(self.test.items),
        }


def _build_dataset(train: Groups, test: Groups) -> Dataset:
    def split(groups: Groups) -> ImageSet:
        class_items = [groups.get(name, ()) for name in train]
        labels = np.repeat(
            np.arange(len(class_items), dtype=np.int32), [len(items) for items in class_items]
        )
        return ImageSet([item for items in class_items for item in items], labels)

    return Dataset(list(train), split(train), split(test))


def _hash_to_fraction(name: str) -> float:
    """Returns a number from 0 to 1.

    A hash, unlike a seeded generator, is the same under any NumPy.
    """
    return int.from_bytes(hashlib.sha256(name.encode()).digest()) / 2**256


def _order_by_hash(keys: Sequence[str]) -> tuple[list[int], int]:
    """Holds out about a fifth of `keys`, and at least one if there are two or more."""
    hashes = [_hash_to_fraction(key) for key in keys]
    held = max(sum(hash_value < _HELD_OUT_FRACTION for hash_value in hashes), 1)
    return sorted(range(len(hashes)), key=hashes.__getitem__), min(held, len(hashes) - 1)


def hold_out_by_name(names: NamesByClass) -> dict[str, tuple[list[int], int]]:
    """Holds out images by a hash of their names, so that other images do not affect their split."""
    return {label: _order_by_hash(class_names) for label, class_names in names.items()}


def hold_out_by_unique_name(names: NamesByClass) -> dict[str, tuple[list[int], int]]:
    """Applies `hold_out_by_name`, with the class as a prefix of each name that several classes
    contain.

    Otherwise classes with the same names would all hold out the same fraction, however far that
    is from a fifth.
    """
    counts = collections.Counter(name for class_names in names.values() for name in class_names)
    unique_names = {
        label: [name if counts[name] == 1 else f"{label}/{name}" for name in class_names]
        for label, class_names in names.items()
    }
    return hold_out_by_name(unique_names)


def hold_out_by_index(names: NamesByClass) -> dict[str, tuple[list[int], int]]:
    """Holds out exactly a fifth of each class, for images that never change."""

    def split_class(count: int) -> tuple[list[int], int]:
        order = sorted(range(count), key=lambda i: _hash_to_fraction(str(i)))
        return order, max(int(count * _HELD_OUT_FRACTION), count > 1)

    return {label: split_class(len(class_names)) for label, class_names in names.items()}


def _split_dataset(groups: Groups, names: NamesByClass, hold_out: HoldOut) -> Dataset:
    train, test = {}, {}
    for label, (order, held) in hold_out(names).items():
        items = [groups[label][i] for i in order]
        test[label], train[label] = items[:held], items[held:]
    return _build_dataset(train, test)


def load_digits_dataset() -> Dataset:
    """Returns the 1,797 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak,
    UCI).
    """
    from sklearn.datasets import load_digits  # It takes a second, which a directory need not wait.

    data = load_digits()
    pixels = (data.images * 255 / 16).round().astype(np.uint8)
    groups = {str(d): list(pixels[data.target == d]) for d in range(10)}
    return _split_dataset(
        groups,
        {label: [""] * len(images) for label, images in groups.items()},
        hold_out_by_index,
    )


def load_directory(
    path: str,
    listing: Listing = DEFAULT_LISTING,
    splits: Callable[[str, list[str], Listing], Splits] = find_splits,
    hold_out: HoldOut = hold_out_by_unique_name,
) -> Dataset:
    """Returns the data set in a directory of class directories, or of splits with those.

    It decodes nothing.
    """
    try:
        train, test = splits(path, list(find_images(path, listing)), listing)
    except OSError as error:
        raise UserError(
            f"Cannot read --data: {error}. Pass a directory of class directories."
        ) from error
    if test:
        data = _build_dataset(train, test)
    else:
        names = {
            label: [get_name_within_class(image, path, label, listing) for image in images]
            for label, images in train.items()
        }
        data = _split_dataset(train, names, hold_out)
    if len(data.classes) < 2 or not data.test.items:
        raise UserError(
            "--data needs a directory for each of at least two classes, with two or more images "
            f"in it, but {path} has images of {data.classes}."
        )
    return data


def check_classes_readable(data: Dataset) -> None:
    """Raises `UserError` if a class has no training image that can be decoded."""
    for label, name in enumerate(data.classes):
        problem = ""
        for index in np.flatnonzero(data.train.labels == label).tolist():
            try:
                _images.read_image(data.train.items[index], size=1)
                break
            except _images.UnreadableImageError as error:
                problem = str(error)
        else:
            raise UserError(
                f"No training image of the class {name!r} is readable. {problem} Replace its "
                "images, or remove the class."
            )


# Pillow releases the GIL, so threads decode in parallel.
_THREADS = min(2 * (os.cpu_count() or 1), 32)
_BATCHES_AHEAD = 3
_RECENT, _MAX_UNREADABLE = 200, 50


class ImageBatch(NamedTuple):
    """This host's shard of a batch. A weight is 0 for padding and for an unreadable image."""

    images: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


ImageBatches = Generator[ImageBatch, None, None]


class _Example(NamedTuple):
    image: np.ndarray | None
    label: int = 0
    problem: str = ""


def _derive_seed(settings: Settings) -> int:
    """Returns Grain's seed for a run.

    Grain adds the epoch to the seed, so neighbouring seeds would share their orders.
    """
    return int(np.random.SeedSequence(settings.seed).generate_state(1)[0]) // 2


def shuffle_indices(settings: Settings, count: int) -> grain.MapDataset[int]:
    return grain.MapDataset.range(count).shuffle(_derive_seed(settings)).repeat()


@dataclasses.dataclass
class Loader:
    """Makes batches of `settings.batch_size / s.accumulate` images over all hosts.

    Attributes:
        on_too_many: Called when a quarter of the recent training images were unreadable, or more
            than half of a small data set.
        order: Gives the numbers of the training images, epoch after epoch.
        unreadable: The warning for each image that could not be read.
    """

    settings: Settings
    size: int
    framing: _images.Framing
    on_too_many: Callable[[], None] = lambda: None
    order: Callable[[Settings, int], grain.MapDataset[int]] = shuffle_indices
    host: int = dataclasses.field(default_factory=jax.process_index)
    hosts: int = dataclasses.field(default_factory=jax.process_count)
    unreadable: set[str] = dataclasses.field(default_factory=set)

    def iter_training_batches(self, split: ImageSet, start: int = 0) -> ImageBatches:
        """Yields the shuffled batches, from update `start` to the end of the run."""
        settings, order = self.settings, self.order(self.settings, len(split.items))
        read = functools.partial(self._read, split)
        examples = (
            order.random_map(read, seed=_derive_seed(settings))
            if settings.augment
            else order.map(read)
        )
        rest = examples[start * settings.batch_size : settings.steps * settings.batch_size]
        return self._iter_batches(rest, min(_MAX_UNREADABLE, len(split.items) // 2 + 1))

    def iter_ordered_batches(self, split: ImageSet) -> ImageBatches:
        """Yields each image once, with padding at the end."""
        padding = -len(split.items) % (self.settings.batch_size // self.settings.accumulate)
        indices = grain.MapDataset.range(len(split.items) + padding)
        examples = indices.map(functools.partial(self._read, split))
        return self._iter_batches(examples, math.inf)

    def _read(self, split: ImageSet, i: int, rng: np.random.Generator | None = None) -> _Example:
        if i >= len(split.items):
            return _Example(None)
        try:
            image = _images.read_image(split.items[i], self.size, rng, self.framing)
        except _images.UnreadableImageError as error:
            return _Example(None, problem=str(error))
        return _Example(image, split.labels[i])

    def _iter_batches(
        self, examples: grain.MapDataset[_Example], unreadable_limit: float
    ) -> ImageBatches:
        recent: collections.deque[str] = collections.deque(maxlen=_RECENT)
        host_batch_size = self.settings.batch_size // self.settings.accumulate // self.hosts
        blank = np.zeros((self.size, self.size, 3), np.uint8)

        def check_example(example: _Example) -> ImageBatch:
            recent.append(example.problem)
            if example.problem and example.problem not in self.unreadable:
                self.unreadable.add(example.problem)
                _runtime.print_warning(f"{example.problem} It is left out.", on_any_host=True)
            if example.problem and len(set(recent) - {""}) >= unreadable_limit:
                self.on_too_many()
            weight = np.array(example.image is not None, np.float32)
            image = blank if example.image is None else example.image
            return ImageBatch(image, np.array(example.label, np.int32), weight)

        options = grain.ReadOptions(_THREADS, max(_BATCHES_AHEAD * host_batch_size, 2 * _THREADS))
        host_examples = examples[self.host :: self.hosts].to_iter_dataset(options)
        with contextlib.closing(
            iter(host_examples.map(check_example).batch(host_batch_size))
        ) as batches:
            yield from batches
