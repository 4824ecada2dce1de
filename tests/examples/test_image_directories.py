import os
import pathlib
import unicodedata

import pytest

from optax_discriminative.examples import _data, _old_formats
from optax_discriminative.examples._config import Settings
from optax_discriminative.examples._errors import UserError
from tests.examples.runs import write_images as write


def write_splits(root, **counts):
    for name, count in counts.items():
        write(root, *(f"{name}/{case}/{i}.png" for case in ("cat", "dog") for i in range(count)))


def test_load_dataset_reads_typical_directory(tmp_path):
    cafe = unicodedata.normalize("NFD", "café")
    write(tmp_path, f"{cafe}/1.JPG", f"{cafe}/2024/é 2.jpeg", "train/a.PNG", "train/b.webp")
    write(tmp_path, "train/.ipynb_checkpoints/a.png", "__MACOSX/train/a.png", "preview.png")
    for junk in (".DS_Store", "train/.DS_Store", "train/._a.PNG", "train/Thumbs.db", "train/a.txt"):
        (tmp_path / junk).write_text("junk")
    (tmp_path / "empty").mkdir()
    data = _data.load_directory(str(tmp_path))
    assert data.summary == {"classes": ["caf\u00e9", "train"], "train_images": 2, "test_images": 2}


@pytest.mark.parametrize(
    "added",
    [
        "cat/@eaDir/1.png/SYNOPHOTO_THUMB_M.jpg",
        "cat/.@__thumb/s1001.png",
        "#recycle/cat/9.png",
        "@Recently-Snapshot/GMT+01/cat/1.png",
        "$RECYCLE.BIN/S-1-5/$R1.png",
        "lost+found/7.png",
    ],
)
def test_load_dataset_ignores_file_server_metadata(tmp_path, added):
    write_splits(tmp_path, photos=3)
    clean = _data.load_directory(str(tmp_path / "photos"))
    write(tmp_path / "photos", added)
    data = _data.load_directory(str(tmp_path / "photos"))
    assert (data.summary, data.train.items) == (clean.summary, clean.train.items)


def test_load_dataset_accepts_symbol_as_class_name(tmp_path):
    write(tmp_path, *(f"{name}/{i}.png" for name in "@#$" for i in range(2)))
    assert _data.load_directory(str(tmp_path)).classes == ["#", "$", "@"]


def get_file_names(split):
    return {pathlib.Path(item).name for item in split.items}


def test_split_is_stable_when_other_images_change(tmp_path):
    root = tmp_path / "photos"
    write(root, *(f"{case}/{case}_{i}.png" for case in ("cat", "dog") for i in range(100)))
    before = _data.load_directory(str(root))
    write(root, "cat/a_new_one.png", "dog/another.png")
    (root / "dog/dog_0.png").unlink()
    for i in range(20):
        (root / f"cat/cat_{i}.png").rename(root / f"dog/cat_{i}.png")
    after = _data.load_directory(str(root.rename(tmp_path / "cat")))
    assert not get_file_names(after.test) & get_file_names(before.train)
    assert not get_file_names(after.train) & get_file_names(before.test)


def test_split_holds_out_a_fifth_and_covers_small_classes():
    def count_held_out(names):
        return _data.hold_out_by_unique_name({"cat": names})["cat"][1]

    assert count_held_out([f"IMG_{i}.jpg" for i in range(20_000)]) == pytest.approx(4000, abs=200)
    assert {count_held_out([f"{i}.jpg", f"{i}.png"]) for i in range(200)} == {1}


@pytest.mark.parametrize("template", ["{}.png", "img_{:03}.png", "view/{:c}.png"])
def test_held_out_fraction_if_classes_share_file_names(tmp_path, template):
    start = ord("a") if "c" in template else 0
    write(tmp_path, *(f"{c}/{template.format(start + i)}" for c in range(30) for i in range(10)))
    assert 0.15 < len(_data.load_directory(str(tmp_path)).test.items) / 300 < 0.27


def test_format_4_run_keeps_its_split(tmp_path):
    write(tmp_path, *(f"{case}/{i}.png" for case in ("cat", "dog") for i in range(10)))
    data = _old_formats.load_dataset(Settings(data=str(tmp_path), format=4))
    assert get_file_names(data.test) == {"0.png", "8.png", "6.png", "7.png"}
    assert len(data.test.items) == 8


def test_class_names_that_are_not_utf8_stay_distinct(tmp_path):
    names = ["dog", os.fsdecode(b"caf\xe8"), os.fsdecode(b"caf\xe9")]
    write(tmp_path, *(f"{name}/{i}.png" for name in names for i in range(3)))
    assert _data.load_directory(str(tmp_path)).classes == [r"caf\xe8", r"caf\xe9", "dog"]
    format_4 = _old_formats.load_dataset(Settings(data=str(tmp_path), format=4))
    assert format_4.classes == ["caf\ufffd", "dog"]


def test_format_3_run_keeps_its_images_and_split(tmp_path):
    write(tmp_path, *(f"{case}/{i}.png" for case in ("cat", "dog") for i in range(9)))
    write(tmp_path, "cat/@eaDir/thumbnail.png")
    data = _old_formats.load_dataset(Settings(data=str(tmp_path), format=3))
    held_out = [str(pathlib.Path(item).relative_to(tmp_path)) for item in data.test.items]
    assert (len(data.train.items), held_out) == (
        16,
        ["cat/@eaDir/thumbnail.png", "cat/8.png", "dog/8.png"],
    )


def test_load_dataset_uses_train_and_validation_directories(tmp_path):
    write(tmp_path, "train/a/1.png", "train/b/1.png", "train/b/2.png", "Val/b/3.png")
    data = _data.load_directory(str(tmp_path))
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1, 1], [1])


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training Data", "Testing Data"),
        ("training_set", "test_set"),
        ("TrainImages", "ValImages"),
        ("trainset", "devset"),
        ("1 - training", "2 - validation"),
        ("train2017", "val2017"),
        ("pets_train", "pets_holdout"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Entraînement", "Test"),
    ],
)
def test_load_dataset_recognizes_splits_by_name(tmp_path, capsys, train, test):
    write_splits(tmp_path, **{train: 3, test: 1})
    data = _data.load_directory(str(tmp_path))
    assert data.summary == {"classes": ["cat", "dog"], "train_images": 6, "test_images": 2}
    assert capsys.readouterr().err == ""


def test_load_dataset_reports_unused_third_split(tmp_path, capsys):
    write_splits(tmp_path, Training=3, Validation=2, Testing=1)
    assert _data.load_directory(str(tmp_path)).summary["test_images"] == 2
    assert "['Validation'] are not used" in capsys.readouterr().err


def test_format_1_run_keeps_its_directory_listing(tmp_path):
    write_splits(tmp_path, Training=3, Testing=1)
    assert _old_formats.load_dataset(Settings(data=str(tmp_path), format=1)).classes == [
        "Testing",
        "Training",
    ]


@pytest.mark.parametrize("names", [["train station", "test tube"], ["train", "bus", "valley"]])
def test_load_dataset_accepts_classes_named_like_splits(tmp_path, names):
    write(tmp_path, *(f"{name}/{i}.png" for name in names for i in range(2)))
    assert _data.load_directory(str(tmp_path)).classes == sorted(names)


def test_load_dataset_warns_about_possible_splits(tmp_path, capsys):
    write_splits(tmp_path, spring=2, autumn=2)
    assert _data.load_directory(str(tmp_path)).classes == ["autumn", "spring"]
    assert "If they are splits" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("1.png", "at least two classes"),
        ("a/1.png a/2.png", "at least two classes"),
        ("a/1.png b/1.png", "at least two classes"),
        ("train/1.png train/2.png test/1.png test/2.png", "look like splits"),
        ("learn/a/1.png learn/b/1.png test/a/1.png test/b/1.png", "which to train on"),
        ("train1/a/1.png train2/a/1.png test/a/1.png", "look like the same split"),
        ("train/a/1.png train/b/1.png test/c/1.png", r"\['c'\] have no images"),
    ],
)
def test_load_dataset_raises_for_ambiguous_directory(tmp_path, names, message):
    write(tmp_path, *names.split())
    with pytest.raises(UserError, match=message):
        _data.load_directory(str(tmp_path))
