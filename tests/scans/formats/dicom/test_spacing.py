"""Series in blocks of different spacing, as head CT is, against series that have lost slices."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest

from fastdiff.errors import InputError
from fastdiff.scans import (
    Scan,
    align,
    choose_axis,
    describe_scan,
    from_stack,
    read,
    resample_to_even_spacing,
    to_stack,
    write,
)

TILTED = [1, 0, 0, 0, 0.9483237, -0.3173047]
HEADS = [
    [4] * 4 + [7] * 4,
    [4] * 4 + [5.5] + [7] * 4,
    [4.22] * 4 + [1.14] + [7.38] * 4,
    [4] * 4 + [9] + [7] * 4,
    [7] * 4 + [4] * 4,
    [2.5] * 4 + [5] * 4,
    [2.5] * 4 + [3.75] + [5] * 4 + [7.5] + [10] * 4,
    [5] * 4 + [2.5] * 4 + [5] * 4,
]


def compute_heights(gaps):
    return np.append(0, np.cumsum(gaps)).round(3)


def read_heights(directory):
    return [pydicom.dcmread(file).ImagePositionPatient[2] for file in sorted(directory.iterdir())]


@pytest.fixture
def make_head(make_series):
    """Each voxel's value is 100 times its slice's height."""

    def write_head(gaps, directory="head", **attributes):
        z = compute_heights(gaps)
        pixels = np.rint(100 * z[:, None, None] * np.ones((5, 6))).astype(np.int16)
        positions = {"ImagePositionPatient": lambda n: [10, 20, z[n]], "ImageOrientationPatient": TILTED}
        return make_series(pixels, directory, RescaleIntercept=0, **positions | attributes)

    return write_head


@pytest.mark.parametrize("gaps", HEADS)
def test_each_result_slice_lies_at_its_sources_position(make_head, gaps, tmp_path, rng):
    scan, z = read(make_head(gaps)), compute_heights(gaps)
    np.testing.assert_allclose(scan.affine[2, 2] * scan.slice_positions, z, atol=1e-9)
    stack = to_stack(scan, choose_axis(scan))
    assert read_heights(write(from_stack(stack + 1, scan, "axial"), tmp_path / "same")) == z.tolist()

    finer = write(from_stack(np.repeat(stack, 2, axis=1)[:, :-1], scan, "axial"), tmp_path / "finer")
    np.testing.assert_allclose(read_heights(finer), compute_heights(np.repeat(gaps, 2) / 2), atol=1e-6)
    assert read(finer).shape[2] == 2 * len(z) - 1

    mask = scan.with_data(rng.choice([0, 1, 4], scan.shape), mask=True)
    back = read(write(mask, tmp_path / "mask.dcm"))
    np.testing.assert_allclose(back.slice_positions, scan.slice_positions)
    np.testing.assert_array_equal(align(back, scan).data, mask.data)


@pytest.mark.parametrize("gaps", HEADS)
def test_any_missing_inner_slice_of_a_head_is_rejected(make_head, gaps):
    directory = make_head(gaps)
    for number in range(1, len(gaps)):
        hidden = (directory / f"{number}.dcm").rename(directory / ".hidden")
        with pytest.raises(InputError, match="missing"):
            read(directory)
        hidden.rename(directory / f"{number}.dcm")


@pytest.mark.parametrize("numbers", [None, lambda n: n + 1])
@pytest.mark.parametrize(
    "gaps",
    [
        [2, 2, 4, 2, 2],
        [2, 2, 2, 4],
        [2, 2, 4, 4, 2, 2],
        [2, 2, 14, 2, 2],
        [2, 2, 4, 6, 8],
        [4, 4, 2],
        [0.6, 0.7, 1.2, 0.6, 0.6],
        [4, 4, 8, 4, 7, 7, 7],
        [4, 4, 4, 7, 7, 14, 7],
        [4, 4, 11, 7, 7],
        [4, 4, 8, 7, 7],
    ],
)
def test_missing_slices_are_found_without_the_help_of_instance_numbers(make_head, gaps, numbers):
    with pytest.raises(InputError, match="missing"):
        read(make_head(gaps, InstanceNumber=numbers))


def test_every_other_slice_missing_is_no_second_block(make_head):
    directory = make_head([2] * 12)
    for number in (7, 9, 11):
        (directory / f"{number}.dcm").unlink()
    with pytest.raises(InputError, match="missing"):
        read(directory)


def test_slice_shifted_sideways_is_rejected(make_series, stored):
    with pytest.raises(InputError, match=r"2\.dcm is shifted sideways"):
        read(make_series(stored, ImagePositionPatient=lambda n: [3 * (n == 2), 0, 2 * n]))


def test_scans_share_a_grid_only_if_their_positions_agree(make_head):
    scan, reverse = read(make_head(HEADS[0])), read(make_head(HEADS[4], "reverse"))
    assert "uneven slices, 4 to 7 mm" in describe_scan(scan)["spacing"]
    for other in (reverse, Scan(scan.data, scan.affine)):
        for pair in ((other, scan), (scan, other)):
            with pytest.raises(InputError, match="position and spacing"):
                align(*pair)
    upside_down = scan.affine @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, -1, 8], [0, 0, 0, 1]]
    flipped = Scan(scan.data[..., ::-1], upside_down, slice_positions=reverse.slice_positions)
    np.testing.assert_array_equal(align(flipped, scan).data, scan.data)
    np.testing.assert_array_equal(align(flipped, scan).slice_positions, scan.slice_positions)


@pytest.mark.parametrize("suffix", [".nii", ".nrrd"])
@pytest.mark.parametrize("gaps", HEADS[:3])
def test_even_formats_are_interpolated_at_the_finest_step(make_head, gaps, suffix, tmp_path):
    back = read(write(read(make_head(gaps)), tmp_path / f"out{suffix}"))
    assert back.spacing[2] == pytest.approx(gaps[0])
    z = np.minimum(back.affine[2, 2] * np.arange(back.shape[2]), sum(gaps))
    np.testing.assert_allclose(back.data[0, 0], 100 * z, atol=0.01)
    assert z[-1] >= sum(gaps) - gaps[0] / 2


def test_labels_and_padding_are_not_blended(make_head):
    scan = read(make_head(HEADS[0]))
    nearest = [0, 400, 800, 1200, 1600, 2300, 2300, 3000, 3000, 3700, 3700, 4400]
    assert resample_to_even_spacing(scan.with_data(scan.data, mask=True)).data[0, 0].tolist() == nearest
    assert (
        resample_to_even_spacing(replace(scan, padding=(2300, 2300))).data[0, 0, 4:8].tolist() == nearest[4:8]
    )
