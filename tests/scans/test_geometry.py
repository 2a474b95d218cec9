from itertools import permutations, product

import nibabel
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from fastdiff.errors import InputError
from fastdiff.scans import Scan, align, choose_axis, from_stack, read, to_stack, write

AXES = ["axial", "coronal", "sagittal"]


def iterate_storage_orders(scan):
    image = nibabel.Nifti2Image(scan.data, scan.affine)
    for axes, signs in product(permutations(range(3)), product([1, -1], repeat=3)):
        stored = image.as_reoriented(np.column_stack([axes, signs]))
        yield Scan(np.asarray(stored.dataobj), stored.affine)


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("angles", [(12, -7, 20), (0, 0, 45), (45, 0, 0)])
def test_all_48_storage_orders_give_one_stack(volume, axis, angles):
    volume.affine[:3, :3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() * [0.8, 1.1, 2.5]
    expected = to_stack(volume, axis)
    for scan in iterate_storage_orders(volume):
        stack = to_stack(scan, axis)
        assert np.shares_memory(stack, scan.data)
        assert choose_axis(scan) == choose_axis(volume)
        np.testing.assert_array_equal(stack, expected)
        np.testing.assert_array_equal(from_stack(stack, scan, axis).data, scan.data)


@pytest.mark.parametrize(
    ("axis", "where"), [("axial", (3, 3, 4)), ("coronal", (3, 0, 4)), ("sagittal", (4, 0, 3))]
)
def test_slices_lie_as_a_radiologist_views_them(axis, where):
    data = np.zeros((5, 4, 4))
    data[0, 0, 3] = 1  # left, posterior, superior
    assert to_stack(Scan(data, np.eye(4)), axis)[0, :, 0][where] == 1


def test_mask_in_another_order_is_not_flipped_against_its_image(volume):
    for scan in iterate_storage_orders(volume):
        np.testing.assert_array_equal(align(scan, volume).data, volume.data)


def test_other_grids_are_rejected_with_both_names(volume, tmp_path):
    like = read(write(volume, tmp_path / "like.nii"))
    shifted = volume.affine.copy()
    shifted[:, 3] += shifted[:, 0] / 2
    others = {
        "position": Scan(volume.data, shifted),
        "spacing": Scan(volume.data, volume.affine @ np.diag([1, 1, 1.1, 1])),
        "shape": Scan(volume.data[1:], volume.affine),
    }
    for cause, other in others.items():
        with pytest.raises(InputError, match=rf"{cause}\.nii: expected the .*{cause} .*like\.nii"):
            align(read(write(other, tmp_path / f"{cause}.nii")), like)


@pytest.mark.parametrize("suffix", [".npy", ".tif"])
def test_formats_without_geometry_align_by_shape(volume, tmp_path, suffix):
    np.testing.assert_allclose(align(read(write(volume, tmp_path / f"a{suffix}")), volume).data, volume.data)


def test_colour_and_grey_align_and_convert(rng):
    colour, grey = Scan(rng.random((4, 5, 3)), colour=True), Scan(rng.random((4, 5)))
    assert align(colour, grey).data.shape == (4, 5, 3)
    for axis in AXES:
        stack = to_stack(colour, axis)
        np.testing.assert_array_equal(stack[0, 0], colour.data.transpose(2, 0, 1))
        np.testing.assert_array_equal(from_stack(stack, grey, axis).data, colour.data)
        np.testing.assert_array_equal(from_stack(stack[:, :, :1], colour, axis).data, colour.data[..., 0])


@pytest.mark.parametrize(
    ("shape", "spacing", "axis"),
    [
        ((4, 4, 4), (1.4, 1, 1), "axial"),
        ((4, 4, 4), (1.5, 1, 1), "sagittal"),
        ((4, 4, 4), (1, 5, 1), "coronal"),
        ((4, 4, 4), (5, 5, 1), "axial"),
        ((4, 1, 4), (1, 1, 5), "coronal"),
    ],
)
def test_slice_axis(shape, spacing, axis):
    assert choose_axis(Scan(np.zeros(shape), np.diag([*spacing, 1]))) == axis


def test_single_slice_is_one_slice_on_any_axis_and_4d_is_several_volumes():
    for axis in AXES:
        assert to_stack(Scan(np.zeros((4, 1, 6)), np.eye(4)), axis).shape == (1, 1, 1, 6, 4)
    assert to_stack(Scan(np.zeros((4, 5, 6, 2)), np.eye(4)), "axial").shape == (2, 6, 1, 5, 4)


def test_added_slices_do_not_move_the_original_ones(volume):
    for scan in iterate_storage_orders(volume):
        finer = from_stack(np.repeat(to_stack(scan, "axial"), 2, axis=1)[:, :-1], scan, "axial")
        steps = np.where(np.array(finer.shape) == 7, 2, 1)
        np.testing.assert_array_equal(finer.data[:: steps[0], :: steps[1], :: steps[2]], scan.data)
        np.testing.assert_allclose(finer.affine * [*steps, 1], scan.affine)


def test_wrong_arrays_are_rejected(volume):
    with pytest.raises(InputError, match="expected a stack"):
        from_stack(np.zeros((1, 5, 1, 5, 6)), volume, "axial")
    with pytest.raises(InputError, match="expected a result of shape"):
        volume.with_data(volume.data.T)
    with pytest.raises(InputError, match="invertible"):
        Scan(volume.data, np.zeros((4, 4)))
