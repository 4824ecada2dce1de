import numpy as np
import pytest
from PIL import Image

from optax_discriminative.examples import _images, _old_formats


@pytest.mark.parametrize(
    ("image", "name", "pixel"),
    [
        (Image.new("L", (3, 7), 100), "grey.png", [100] * 3),
        (Image.new("1", (3, 7), 1), "bits.png", [255] * 3),
        (Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), "deep.png", [100] * 3),
        (Image.new("RGBA", (30, 7), (0, 0, 0, 0)), "clear.png", [255] * 3),
        (Image.new("LA", (3, 3), (0, 128)), "half.png", [127] * 3),
        (Image.new("RGB", (3, 3), "red").convert("P"), "palette.gif", [255, 0, 0]),
        (Image.new("CMYK", (3, 3), (0, 255, 255, 0)), "print.tif", [255, 0, 0]),
    ],
)
def test_read_image_converts_every_mode_to_rgb(tmp_path, image, name, pixel):
    image.save(tmp_path / name)
    assert _images.read_image(str(tmp_path / name), 2).tolist() == [[pixel] * 2] * 2


def write_and_read_image(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)
    return _images.read_image(str(path), len(pixels))[..., 0]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("value", [1, 250, 260, 4095, 65535])
def test_read_image_uses_fixed_range_for_16_bits(tmp_path, name, value):
    assert (
        write_and_read_image(tmp_path / name, np.full((4, 4), value, np.uint16))
        == round(value / 257)
    ).all()


@pytest.mark.parametrize(("odd", "expected"), [(1.001, 255), (9e9, 255), (-1, 0), (np.nan, 0)])
def test_read_image_uses_fixed_range_for_floats(tmp_path, odd, expected):
    pixels = np.full((16, 16), 0.4, np.float32)
    pixels[0, 0] = odd
    assert (
        write_and_read_image(tmp_path / "a.tif", pixels).ravel().tolist()
        == [expected] + [102] * 255
    )


def test_read_image_makes_transparent_16_bit_value_white(tmp_path):
    pixels = np.uint16([[0, 257], [1, 0]])
    assert write_and_read_image(tmp_path / "a.png", pixels, transparency=0).tolist() == [
        [255, 1],
        [0, 255],
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_read_image_raises_for_unknown_range_except_in_old_run(tmp_path, dtype):
    with pytest.raises(_images.UnreadableImageError, match="save it with 8 or 16 bits"):
        write_and_read_image(tmp_path / "a.tif", np.full((4, 4), 200, dtype))
    assert (
        _images.read_image(
            str(tmp_path / "a.tif"),
            4,
            None,
            _old_formats.read_preprocessor(2, tmp_path, "vit").framing,
        )
        == 200
    ).all()


def test_read_image_applies_exif_rotation(tmp_path):
    white_left, exif = np.tile(np.repeat(np.uint8([255, 0]), 8), (16, 1)), Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    Image.fromarray(white_left).save(tmp_path / "photo.jpg", exif=exif)
    assert (_images.read_image(str(tmp_path / "photo.jpg"), 2)[..., 0] > 128).tolist() == [
        [1, 1],
        [0, 0],
    ]


@pytest.mark.parametrize(("shape", "resized"), [((40, 67), (26, 16)), ((51, 33), (16, 24))])
def test_read_image_center_crop_equals_resize_then_crop(shape, resized):
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    left, top = ((length - 16) // 2 for length in resized)
    full = np.asarray(Image.fromarray(pixels).resize(resized, Image.Resampling.BICUBIC))
    expected = full[top : top + 16, left : left + 16].astype(int)
    assert abs(_images.read_image(pixels, 16)[..., 0] - expected).max() <= 1


def test_read_image_random_crops_have_expected_distribution():
    rng = np.random.default_rng(0)
    left, top, width, height = np.transpose(
        [_images.sample_random_crop(100, 100, rng) for _ in range(50_000)]
    )
    assert min(left.min(), top.min()) >= 0
    assert max((left + width).max(), (top + height).max()) <= 100
    assert np.percentile(width * height / 100**2, [0, 100]) == pytest.approx([0.08, 1], abs=0.01)
    assert np.percentile(width / height, [0, 100]) == pytest.approx([3 / 4, 4 / 3], abs=0.01)
    ramp = np.tile(np.arange(64, dtype=np.uint8), (64, 1))
    rows = [_images.read_image(ramp, 4, rng)[0, :, 0] for _ in range(200)]
    assert 80 < sum(row[0] > row[-1] for row in rows) < 120
