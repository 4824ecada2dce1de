import dataclasses
import tracemalloc

import numpy as np
import pytest

from optax_discriminative.examples import _data, _images, _old_formats
from optax_discriminative.examples._config import Settings
from optax_discriminative.examples._data import Loader
from optax_discriminative.examples._images import Framing
from tests.examples.runs import write_images
from tests.helpers import assert_equal

S = Settings(batch_size=12, steps=6)
NOISE = np.random.default_rng(0).integers(0, 256, (36, 8, 8), np.uint8)
NUMBERED = _data.ImageSet(list(NOISE), np.arange(36))


def test_pipeline_splits_digits():
    data = _data.load_digits_dataset()
    assert (len(data.train.items), len(data.test.items)) == (1442, 355)
    assert not {x.tobytes() for x in data.train.items} & {x.tobytes() for x in data.test.items}


@pytest.mark.parametrize("format", [1, 2])
def test_pipeline_yields_each_image_once_per_shuffled_epoch(format):
    orders = set()
    for seed in (0, 1):
        s = dataclasses.replace(S, seed=seed, format=format)
        images, labels, _ = map(
            np.concatenate,
            zip(
                *Loader(s, 8, Framing(), order=_old_formats.shuffle_indices).iter_training_batches(
                    NUMBERED
                ),
                strict=True,
            ),
        )
        assert_equal(images[..., 0], NOISE[labels])
        orders |= set(map(tuple, labels.reshape(2, 36)))
    assert [sorted(order) for order in orders] == [list(range(36))] * 4


@pytest.mark.parametrize("augment", [False, True])
def test_pipeline_reads_only_host_shard_after_resume(monkeypatch, augment):
    s, read, calls = dataclasses.replace(S, augment=augment), _images.read_image, []
    full = list(Loader(s, 8, Framing()).iter_training_batches(NUMBERED))
    assert augment == (full[0].images[..., 0] != NOISE[full[0].labels]).any()
    monkeypatch.setattr(_images, "read_image", lambda *a, **k: calls.append(1) or read(*a, **k))
    for host in range(3):
        host_batches = list(
            Loader(s, 8, Framing(), host=host, hosts=3).iter_training_batches(NUMBERED, start=2)
        )
        assert_equal(
            host_batches, [_data.ImageBatch(*(x[host::3] for x in batch)) for batch in full[2:]]
        )
    assert len(calls) == 4 * 12


def test_pipeline_gives_zero_weight_to_padding_and_unreadable_images(tmp_path, capsys):
    write_images(tmp_path, "1.png", "truncated.bmp")
    (tmp_path / "truncated.bmp").write_bytes((tmp_path / "truncated.bmp").read_bytes()[:-30])
    (tmp_path / "empty.jpg").touch()
    files = [str(tmp_path / name) for name in ("truncated.bmp", "1.png", "empty.jpg", "gone.png")]
    (batch,) = Loader(S, 8, Framing()).iter_ordered_batches(_data.ImageSet(files, np.arange(4)))
    assert batch.weights.tolist() == [0, 1] + [0] * 10
    assert [line.split("'")[1] for line in capsys.readouterr().err.splitlines()] == [
        files[0],
        *files[2:],
    ]


def test_pipeline_memory_is_independent_of_dataset_size(tmp_path):
    write_images(tmp_path, *(f"{i % 2}/{i}.png" for i in range(600)))
    tracemalloc.start()
    train = _data.load_directory(str(tmp_path)).train
    batches = Loader(S, 224, Framing()).iter_ordered_batches(train)
    count = sum(batch.weights.sum() for batch in batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(train.items) > 450
    assert peak < 160 * 224 * 224 * 3
