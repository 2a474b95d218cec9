"""Ultrasound images and cine loops."""

import numpy as np
import pytest
from pydicom import uid

from fastdiff.errors import InputError
from fastdiff.scans import choose_result_suffix, describe_scan, find, read, to_stack, write
from tests.scans.formats.dicom.builders import make_translation, read_datasets, save_ultrasound


@pytest.mark.parametrize("frame_count", [1, 4])
@pytest.mark.parametrize("peak", [255, 60])
def test_overshoot_is_clipped_to_8_bits(rng, tmp_path, frame_count, peak):
    pixels = rng.integers(0, peak + 1, (frame_count, 20, 30))
    scan = read(save_ultrasound(tmp_path / "a.dcm", pixels))
    (result,) = read_datasets(write(scan.with_data(scan.data * 1.04 - 2.1), tmp_path / "b.dcm"))
    assert (result.SOPClassUID, result.BitsAllocated) == (read_datasets(scan.path)[0].SOPClassUID, 8)
    np.testing.assert_array_equal(result.pixel_array, np.rint(pixels * 1.04 - 2.1).clip(0, 255).squeeze())
    assert "RescaleSlope" not in result


@pytest.mark.parametrize("frame_count", [1, 4])
@pytest.mark.parametrize("factor", [1 / 255, 10])
def test_values_beyond_8_bits_become_secondary_capture(rng, tmp_path, frame_count, factor):
    scan = read(save_ultrasound(tmp_path / "a.dcm", rng.integers(0, 256, (frame_count, 5, 6))))
    (result,) = read_datasets(path := write(scan.with_data(scan.data * factor), tmp_path / "b.dcm"))
    assert result.SOPClassUID.startswith(uid.SecondaryCaptureImageStorage)
    assert "ImagePositionPatient" not in result and result.get("BurnedInAnnotation") != "NO"
    np.testing.assert_allclose(read(path).data, scan.data * float(factor), atol=1e-4)


@pytest.mark.parametrize("channels", [(), (3,)])
def test_cine_is_a_time_series(rng, tmp_path, channels):
    pixels = rng.integers(0, 256, (4, 5, 6, *channels))
    scan = read(save_ultrasound(tmp_path / "a.dcm", pixels))
    assert (scan.shape, scan.modality, choose_result_suffix(scan)) == ((5, 6, 1, 4), "US", ".dcm")
    assert describe_scan(scan)["spacing"] == "0.2 × 0.3 mm"
    np.testing.assert_array_equal(np.moveaxis(to_stack(scan, "axial"), 2, -1).squeeze(), pixels)
    grey = scan.with_data(scan.voxels[..., 0])
    results = [scan, make_translation(grey, "OT"), scan.with_data(grey.data > 99, mask=True)]
    for index, result in enumerate(results):
        path = write(result, tmp_path / f"{index}.dcm")
        assert read_datasets(path)[0].FrameTime == 40
        np.testing.assert_allclose(read(path).data, result.data, atol=0.01)


def test_each_loop_of_a_series_is_a_case(rng, tmp_path):
    for name in ("a", "b"):
        save_ultrasound(tmp_path / f"{name}.dcm", rng.integers(0, 256, (3, 5, 6)))
    assert list(find(tmp_path)) == ["a", "b"]
    with pytest.raises(InputError, match="form no volume"):
        read(tmp_path)
