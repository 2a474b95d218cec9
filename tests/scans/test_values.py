import numpy as np
import pytest

from fastdiff.errors import InputError
from fastdiff.scans import (
    Intensity,
    Scan,
    as_mask,
    choose_intensity,
    list_mask_labels,
    read,
    require_finite,
    suggest_intensity,
    write,
)

RELATIVE = Intensity.parse("relative")


@pytest.mark.parametrize("text", ["ct", "relative", "-1:1", "0:255", "-0.1:1234567.891"])
def test_intensity_round_trips(text):
    assert str(Intensity.parse(text)) == text


@pytest.mark.parametrize("text", ["", "mri", "1:1", "2:1", "0:inf", "nan:1", "1:2:3"])
def test_wrong_intensity_is_refused(text):
    with pytest.raises(InputError, match="ct, relative or LO:HI"):
        Intensity.parse(text)


@pytest.mark.parametrize("kind", [np.float32, np.int16])
@pytest.mark.parametrize("shape", [(1, 7), (140, 130, 120)])
def test_relative_window_is_the_percentile_of_nonzero_voxels(rng, kind, shape):
    data = rng.normal(100, 300, shape).clip(0).astype(kind).T[::-1]
    assert RELATIVE.compute_window(data) == pytest.approx((0, np.percentile(data[data != 0], 99.5)), rel=1e-6)
    assert Intensity.parse("ct").compute_window(data) == (-1024, 3071)


@pytest.mark.parametrize(
    ("values", "window"),
    [([0, 0], (0, 1)), ([7, 7], (0, 7)), ([-3, -3], (0, 1)), ([-9, -2], (-9, -2)), ([], (0, 1))],
)
def test_constant_and_negative_images_have_a_window(values, window):
    assert RELATIVE.compute_window(np.array(values, np.float32)) == window


def test_suggestions(make_series, stored, rng, tmp_path):
    def suggested(data, name):
        return str(suggest_intensity(read(write(Scan(data), tmp_path / name))))

    tissue = rng.uniform(0, 200, (8, 8))
    assert suggested(np.where(tissue < 50, -1000, tissue), "ct.nii") == "ct"
    assert suggested(tissue, "mr.nii") == "relative"
    assert suggested(tissue.round(), "photo.png") == "0:255"
    assert suggested(tissue / 100 - 1, "official.npy") == "-1:1"
    ct = suggest_intensity(read(make_series(stored, "ct", RescaleIntercept=0)))
    assert str(ct) == "ct"
    assert suggest_intensity(read(make_series(stored, "mr", Modality="MR"))) == RELATIVE
    assert (choose_intensity([ct, ct]), choose_intensity([ct, Intensity.parse("0:255")])) == (ct, RELATIVE)


def test_labels():
    scan = Scan(np.array([[4.0, 0], [2, 3.99999]]))
    assert list_mask_labels(scan).tolist() == [0, 2, 4]
    np.testing.assert_array_equal(as_mask(scan).data, np.array([[4, 0], [2, 4]], np.uint8), strict=True)


@pytest.mark.parametrize(
    ("scan", "cause"),
    [
        (Scan(np.full((2, 2), 0.5)), "integer labels"),
        (Scan(np.arange(400).reshape(20, 20)), "at most 255"),
        (Scan(np.arange(12).reshape(2, 2, 3), colour=True), "colour"),
        (Scan(np.full((2, 2), np.nan)), "4 voxels are NaN"),
    ],
)
def test_images_are_not_masks(scan, cause):
    with pytest.raises(InputError, match=cause):
        list_mask_labels(scan)


def test_infinity_is_refused():
    with pytest.raises(InputError, match="1 voxels are NaN or infinite"):
        require_finite(Scan(np.array([[0, -np.inf]])))
