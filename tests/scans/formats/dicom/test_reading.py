import shutil

import numpy as np
import pydicom
import pytest
from pydicom.uid import BasicTextSRStorage

from fastdiff.errors import InputError
from fastdiff.scans import find, read


def test_rows_columns_and_their_spacings_are_not_swapped(make_series, stored):
    scan = read(make_series(stored))
    assert scan.data[5, 1, 2] == stored[2, 1, 5] - 1024
    np.testing.assert_allclose(scan.affine @ [5, 1, 2, 1], [-(10 + 5 * 0.75), -(20 + 0.5), 34, 1])
    assert (scan.modality, scan.data.dtype) == ("CT", np.int16)


def test_slices_are_ordered_by_position_not_by_name_or_number(make_series, stored):
    directory = make_series(
        stored, names=["c.dcm", "a.dcm", "d.dcm", "b.dcm"], InstanceNumber=lambda n: 9 - n
    )
    np.testing.assert_array_equal(read(directory).data.T, stored - 1024)


def test_spacing_comes_from_positions_not_thickness(make_series, stored):
    assert read(make_series(stored, SpacingBetweenSlices=7)).spacing == (0.75, 0.5, 2)


def test_one_file_series_keeps_its_spacing(make_series, stored):
    directory = make_series(stored[:1])
    assert read(directory).spacing == read(directory / "0.dcm").spacing == (0.75, 0.5, 5)


def test_rounded_positions_are_not_uneven(make_series, stored):
    directory = make_series(stored, ImagePositionPatient=lambda n: [0, 0, round(0.625 * n, 1)])
    assert read(directory).spacing[2] == pytest.approx(0.625, abs=0.01)


def test_missing_slice_is_named(make_series, stored):
    directory = make_series(stored)
    (directory / "2.dcm").unlink()
    with pytest.raises(InputError, match=r"missing.*1\.dcm and 3\.dcm lie 4 mm apart"):
        read(directory)


@pytest.mark.parametrize("copied", [[1], [0, 1, 2, 3]])
def test_repeated_slices_are_named(make_series, stored, copied):
    directory = make_series(stored)
    for number in copied:
        shutil.copy(directory / f"{number}.dcm", directory / f"copy{number}.dcm")
    with pytest.raises(InputError, match=rf"repeated: {copied[0]}\.dcm and copy"):
        read(directory)


def test_time_points_become_a_fourth_axis(make_series, stored):
    directory = make_series(
        stored, ImagePositionPatient=lambda n: [0, 0, n % 2], TemporalPositionIdentifier=lambda n: 2 - n // 2
    )
    np.testing.assert_array_equal(read(directory).data.T, stored.reshape(2, 2, 5, 6)[::-1] - 1024)


def test_two_series_in_a_directory_are_not_merged(make_series, stored):
    make_series(stored[:2])
    directory = make_series(
        stored[2:], names=["x.dcm", "y.dcm"], ImagePositionPatient=lambda n: [10, 20, 34 + 2 * n]
    )
    with pytest.raises(InputError, match="one DICOM series, found 2"):
        read(*find(directory).values())


@pytest.mark.parametrize("image_type", [["ORIGINAL", "PRIMARY", "LOCALIZER"], ["DERIVED", "SECONDARY"]])
@pytest.mark.parametrize("series_uid", ["2.25.1", "2.25.2"])
def test_a_localizer_within_the_series_is_skipped(make_series, stored, image_type, series_uid):
    coronal = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "ImageType": image_type}
    make_series(stored[:1, :3], names=["00.dcm"], SeriesInstanceUID=series_uid, **coronal)
    directory = make_series(stored, SeriesInstanceUID="2.25.1")
    np.testing.assert_array_equal(read(*find(directory).values()).data.T, stored - 1024)
    assert read(directory / "00.dcm").shape == (6, 3, 1)


def test_a_slice_of_another_image_type_is_kept(make_series, stored):
    directory = make_series(stored, ImageType=lambda n: ["ORIGINAL" if n else "DERIVED", "PRIMARY"])
    assert read(directory).shape == (6, 5, 4)


def test_a_slice_in_another_plane_is_named(make_series, stored):
    directory = make_series(stored, ImageOrientationPatient=lambda n: [1, 0, 0, 0, int(n != 3), -(n == 3)])
    with pytest.raises(InputError, match=r"3\.dcm: expected the orientation"):
        read(directory)


def test_each_slice_has_its_own_rescale(make_series, stored):
    slopes = np.array([9, 4.5, 0.45, 1])
    scan = read(make_series(stored, RescaleSlope=lambda n: slopes[n], RescaleIntercept=lambda n: -n))
    np.testing.assert_allclose(scan.data, stored.T * slopes - np.arange(4), rtol=1e-6)


@pytest.mark.parametrize(
    ("pixels", "bits", "intercept", "expected"),
    [
        (np.array([-2000, 5], np.int16), 16, 0, [-2000, 5]),
        (np.array([0x0FFF, 5], np.int16), 12, 0, [-1, 5]),
        (np.array([-32768, 32767], np.int16), 16, -1024, [-33792, 31743]),
        (np.array([0, 65535], np.uint16), 16, 0, [0, 65535]),
        (np.array([0, 65535], np.uint16), 16, -32768, [-32768, 32767]),
    ],
)
def test_sign_and_range_of_pixels_survive(make_series, pixels, bits, intercept, expected):
    directory = make_series(pixels[None, None], BitsStored=bits, HighBit=bits - 1, RescaleIntercept=intercept)
    assert read(directory).data.ravel().tolist() == expected


def test_unrelated_files_and_names_without_a_suffix(make_series, stored):
    directory = make_series(stored, names=["IM0", "1.2.840.1", "IM2.DCM", "IM3.IMA"])
    shutil.copy(directory / "IM0", directory / "DICOMDIR")
    for name in (".DS_Store", "._IM2.DCM", "README.txt", "preview.jpg"):
        (directory / name).write_bytes(b"stray")
    report = pydicom.dcmread(directory / "IM0", stop_before_pixels=True)
    report.SOPClassUID = BasicTextSRStorage
    report.save_as(directory / "dose.dcm")
    assert find(directory) == {"series": directory}
    np.testing.assert_array_equal(read(directory).data.T, stored - 1024)


def test_old_file_with_no_preamble(make_series, stored, tmp_path):
    dataset = pydicom.dcmread(make_series(stored) / "0.dcm")
    del dataset.file_meta
    dataset.preamble = None
    dataset.save_as(tmp_path / "old.dcm", implicit_vr=True)
    np.testing.assert_array_equal(read(tmp_path / "old.dcm").data.T, stored[:1] - 1024)


@pytest.mark.parametrize("length", [0, 200, 600, -10])
def test_truncated_last_slice_is_not_skipped(make_series, stored, length):
    file = make_series(stored) / "3.dcm"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(InputError, match=r"3\.dcm"):
        read(file.parent)


def test_absurd_size_is_rejected(make_series, stored):
    with pytest.raises(InputError, match="limit of 2,147,483,648"):
        read(make_series(stored, Rows=30000, Columns=30000))
