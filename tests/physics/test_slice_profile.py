"""The slice model, the estimate of its profile, and thin slices without a network."""

import math

import numpy as np
import pytest
import torch
from scipy import ndimage

from fastdiff.physics.profile_estimation import estimate_profile
from fastdiff.physics.slice_profile import SliceProfile
from fastdiff.physics.slice_upsampling import (
    enforce_consistency,
    interpolate_labels,
    interpolate_slices,
    minimise_total_variation,
    subdivide_indices,
)
from fastdiff.scans.labels import is_label_map
from tests.thick_slices import compute_gain_db, interpolate_cubic, make_blobs, thicken

UNKNOWN = SliceProfile(5, 5, 2, "assumed")


@pytest.fixture(scope="module")
def thin():
    return make_blobs((81, 81, 81), sigma=3.5)


def estimate_from_voxels(thick, prior=UNKNOWN, pixel_sizes=(1, 1)):
    return estimate_profile(np.moveaxis(thick, 2, 0), pixel_sizes, prior)


@pytest.mark.parametrize(("thickness", "exponent"), [(5, 2), (5, 8), (1.5, 8), (7, 3)])
def test_matrix_and_transfer_function_agree(thickness, exponent):
    profile, positions = SliceProfile(5, thickness, exponent), np.arange(0, 80, 0.8)
    slice_positions, frequency = np.arange(20.0, 60, 5), np.array([0.07])
    measured = profile.build_matrix(slice_positions, positions) @ np.cos(2 * np.pi * frequency * positions)
    expected = profile.compute_transfer_function(frequency) * np.cos(2 * np.pi * frequency * slice_positions)
    np.testing.assert_allclose(measured, expected, atol=0.001)
    curvature = 2 * (1 - profile.compute_transfer_function(np.array([0.001]))) / (0.002 * np.pi) ** 2
    assert curvature**0.5 == pytest.approx(profile.std, rel=0.001)


@pytest.mark.parametrize(("thickness", "exponent"), [(5, 2), (5, 8)])
def test_estimate_is_close_in_any_units(thin, thickness, exponent):
    thick = thicken(thin, 5, thickness, exponent)
    assert estimate_from_voxels(thick).std == pytest.approx(
        SliceProfile(5, thickness, exponent).std, abs=0.25
    )
    assert estimate_from_voxels(thick * -1e-3 + 7).std == pytest.approx(
        estimate_from_voxels(thick).std, abs=0.01
    )
    assert estimate_from_voxels(thick[::2], pixel_sizes=(2, 1)).std == pytest.approx(
        estimate_from_voxels(thick).std, abs=0.3
    )


def test_box_averages_the_thin_slices_within_it():
    matrix = SliceProfile(5, 4, math.inf).build_matrix(np.array([3.0]), np.arange(7.0))
    np.testing.assert_allclose(matrix, [[0, 0.125, 0.25, 0.25, 0.25, 0.125, 0]])


@pytest.mark.parametrize("thickness", [1, 2, 3])
def test_estimate_for_wide_gaps_is_not_too_wide(thin, thickness):
    assert estimate_from_voxels(thicken(thin, 5, thickness, 8)).thickness < thickness + 0.5


def test_estimate_keeps_what_is_known_and_is_narrow_without_evidence(thin):
    for exponent in (2, 8):
        profile = estimate_from_voxels(
            thicken(thin, 5, 5, exponent), SliceProfile(5, 5, 2, "from the header")
        )
        assert profile.thickness == 5 and (profile.exponent > 3) == (exponent == 8)
    assert estimate_from_voxels(thicken(thin, 5, 5), UNKNOWN._replace(exponent=math.inf))[1:3] == (
        5,
        math.inf,
    )
    assert estimate_from_voxels(thicken(thin, 5, 10)).thickness == 5
    for thick in (thicken(thin, 5, 5)[..., :4], np.ones((60, 60, 9))):
        assert (
            estimate_from_voxels(thick).std == pytest.approx(1)
            and estimate_from_voxels(thick).thickness_source == "assumed"
        )


def test_total_variation_beats_linear_deconvolution(thin):
    thin, profile = thin[:40, :40, :41], SliceProfile(4, 4, 2)
    slices = torch.from_numpy(thick := thicken(thin)).permute(2, 0, 1)
    cubic = torch.from_numpy(interpolate_cubic(thick)).float().permute(2, 0, 1)
    linear = enforce_consistency(cubic, slices, profile, subdivide_indices(11, 4)).permute(1, 2, 0).numpy()
    result = minimise_total_variation(slices[:, None], profile, np.ones(2), 4)[:, 0].permute(1, 2, 0).numpy()
    assert compute_gain_db(linear, result, thin) > 0.5


@pytest.mark.parametrize("offset", [500, -500])
def test_consistent_slices_give_back_the_measured_ones(thin, offset):
    thick, indices = thicken(thin[:9, :9]) + offset, subdivide_indices(21, 4)
    slices = torch.from_numpy(thick).permute(2, 0, 1)
    result = enforce_consistency(interpolate_slices(slices, indices), slices, SliceProfile(4, 4, 2), indices)
    np.testing.assert_allclose(
        thicken(result.permute(1, 2, 0).numpy())[..., 1:-1], thick[..., 1:-1], atol=0.1
    )


def test_labels_keep_their_slices_and_beat_nearest_neighbours(thin):
    labels = np.array([0, 1, 300])[np.digitize(ndimage.gaussian_filter(thin, 2), [110, 170])][:41]
    result = interpolate_labels(labels[::4], subdivide_indices(11, 4), np.array([4.0, 1, 1]))
    np.testing.assert_array_equal(result[::4], labels[::4])
    nearest = labels[::4][np.rint(np.arange(41) / 4).astype(int)]
    assert set(np.unique(result)) == {0, 1, 300}
    assert (result != labels).mean() < 0.75 * (nearest != labels).mean()


def test_label_maps_are_told_from_integer_images(thin):
    vessels = np.random.default_rng(0).random(thin.shape) > 0.98
    assert all(map(is_label_map, (np.digitize(thin, [60, 180]), 255.0 * vessels, -1 * (thin > 120))))
    assert not any(map(is_label_map, (thin, thin.round(), (thin > 120) * thin.round(), 0 * thin)))


def test_masked_scan_that_was_interpolated_is_sharpened_less(thin):
    mask = np.linalg.norm(np.indices(thin.shape) - 40, axis=0) < 36
    interpolated = ndimage.gaussian_filter1d(thin, 3.5, 2)
    strengths = [
        estimate_from_voxels(thicken(mask * (x + 200), 5, 5, 8)).strength for x in (thin, interpolated)
    ]
    assert strengths == [1, 0.3]
