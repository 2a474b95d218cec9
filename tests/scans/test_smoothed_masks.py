"""Binary masks made grey are binary again, and maps of many labels are left alone."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, spatial

from fastdiff.errors import InputError
from fastdiff.scans import Scan, as_mask, list_mask_labels, read

FILTERS = [
    Image.Resampling.BILINEAR,
    Image.Resampling.BICUBIC,
    Image.Resampling.LANCZOS,
    Image.Resampling.BOX,
]


def draw_mask(rng, pattern, shape=(96, 96)):
    field = ndimage.gaussian_filter(rng.normal(size=shape), 6)
    return field > field.std() / 2 if pattern == "blobs" else abs(field) < field.std() / 6


def make_parcellation(rng, labels, shape, scale=1):
    """Cells of a Voronoi diagram in a ball, each with a distinct label."""
    coordinates = np.moveaxis(np.indices(shape), 0, -1) / shape - 0.5
    nearest = spatial.KDTree(rng.uniform(-0.3, 0.3, (len(labels), len(shape))) * scale).query(coordinates)[1]
    return np.where(np.linalg.norm(coordinates, axis=-1) < 0.45, np.array(labels)[nearest], 0)


@pytest.mark.parametrize("pattern", ["blobs", "vessels"])
@pytest.mark.parametrize("side", [48, 70, 300])
@pytest.mark.parametrize("resampling", FILTERS)
def test_a_resized_binary_mask_is_binary(rng, pattern, side, resampling):
    grey = np.array(Image.fromarray(draw_mask(rng, pattern) * np.uint8(255)).resize((side, side), resampling))
    assert list_mask_labels(Scan(grey)).tolist() == [0, 255]
    np.testing.assert_array_equal(as_mask(Scan(grey)).data, (grey > 127) * np.uint8(255), strict=True)


@pytest.mark.parametrize("value", [100, 255, 65535])
@pytest.mark.parametrize("zoom", [(1.5, 1.5, 1.5), (1, 1, 2.3), (0.7, 0.7, 1)])
def test_a_resampled_volume_is_binary(rng, value, zoom):
    grey = ndimage.zoom(draw_mask(rng, "blobs", (40, 40, 20)) * np.uint16(value), zoom, order=1)
    np.testing.assert_array_equal(as_mask(Scan(grey)).data, (grey > value / 2) * value)


@pytest.mark.parametrize("pattern", ["blobs", "vessels"])
@pytest.mark.parametrize("quality", [40, 75, 95, 100])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_jpeg_mask_is_binary_even_when_saved_again_as_png(rng, tmp_path, pattern, quality, mode):
    mask = draw_mask(rng, pattern) * np.uint8(255)
    Image.fromarray(mask).convert(mode).save(tmp_path / "a.jpg", quality=quality)
    with Image.open(tmp_path / "a.jpg") as image:
        image.save(tmp_path / "a.png")
    for name in ("a.jpg", "a.png"):
        np.testing.assert_array_equal(as_mask(read(tmp_path / name)).data, mask)


@pytest.mark.parametrize("shape", [(64, 64), (24, 24), (40, 40, 40), (48, 48, 4)])
@pytest.mark.parametrize(
    "labels",
    [range(1, 118), range(1, 256), [85, 170, 255], [1, 2, 3, 4, 255], range(50, 251, 50), range(1000, 1070)],
)
def test_maps_of_many_labels_stay_as_they_are(rng, shape, labels):
    regions = make_parcellation(rng, list(labels), shape)
    outlines = regions * (regions != np.roll(regions, 1, 0))
    for data in (regions, outlines, rng.choice([0, *labels], shape)):
        np.testing.assert_array_equal(as_mask(Scan(data)).data, data)


@pytest.mark.parametrize("shape", [(16, 16), (8, 8, 4), (1, 256)])
def test_labels_in_counting_order_are_no_slope(shape):
    assert list_mask_labels(Scan(np.arange(256).reshape(shape))).tolist() == list(range(256))


def test_what_cannot_be_restored_is_rejected(rng, tmp_path):
    labels = Image.fromarray(make_parcellation(rng, [85, 170, 255], (96, 96)).astype(np.uint8))
    labels.resize((70, 70), Image.Resampling.BILINEAR).save(tmp_path / "resized.png")
    low = Image.fromarray(make_parcellation(rng, [1, 2, 255], (96, 96)).astype(np.uint8))
    low.resize((70, 70), Image.Resampling.BILINEAR).save(tmp_path / "low.png")
    labels.save(tmp_path / "labels.jpg")
    Image.fromarray(draw_mask(rng, "blobs").astype(np.uint8) * 3).save(tmp_path / "faint.jpg")
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="blurred its labels"):
            list_mask_labels(read(path))


def test_an_image_is_not_made_into_a_mask(rng):
    head = make_parcellation(rng, [1], (96, 96), 0) * rng.normal(1000, 200, (96, 96)).round()
    with pytest.raises(InputError, match="Is it an image"):
        list_mask_labels(Scan(np.pad(head, 30)))
    assert len(list_mask_labels(Scan(np.pad(head / head.max() * 255, 30).round()))) > 100
