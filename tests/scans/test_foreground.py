import numpy as np
import pytest
from scipy import ndimage

from fastdiff.evaluation import dice
from fastdiff.scans import find_foreground

RADIUS = np.hypot(*(np.indices((64, 72)) - np.reshape((30, 37), (2, 1, 1))))
ANATOMY = (RADIUS < 22) & (abs(np.arange(10) - 4) < 3)[:, None, None]


def make_scans(rng):
    texture = ndimage.gaussian_filter(rng.normal(size=ANATOMY.shape), 1.5)
    texture /= texture.std()
    noise = rng.normal(size=(2, *ANATOMY.shape))
    mri = ANATOMY * (300 + 50 * texture)
    ct = np.where(ANATOMY, 40 + 30 * texture, -1000) + 20 * noise[0]
    return {
        "skull-stripped": mri,
        "stray negative voxels": np.where(rng.random(mri.shape) < 0.002, -3, mri),
        "one extreme voxel": np.where(noise[0] == noise[0].min(), -1e6, mri + 5 * noise[1]),
        "Rician at an SNR of 4": np.hypot(mri + 75 * noise[0], 75 * noise[1]),
        "z-scored in the anatomy": ANATOMY * texture,
        "detector offset": 1000 + mri + 10 * noise[0],
        "transmission": 30000 - 60 * mri + 100 * noise[0],
        "hot lesion": ANATOMY * np.where(RADIUS < 4, 40, 1 + 0.1 * texture),
        "CT": ct,
        "CT with lungs": np.where(ANATOMY & (RADIUS < 12), -900, ct),
        "CT with padding": np.where(RADIUS > 33, -3024, ct),
        "CT filled with 0": np.where(RADIUS > 33, 0, ct),
    }


@pytest.mark.parametrize("seed", range(3))
def test_anatomy_is_found_in_any_background(seed):
    for name, stack in make_scans(np.random.default_rng(seed)).items():
        mask = find_foreground(stack)
        assert dice(mask, ANATOMY) > 0.9, name
        assert mask[~ANATOMY.any((1, 2))].mean() < 0.005, name


@pytest.mark.parametrize("shape", [(1, 1), (2, 3, 1, 20, 30), (1, 301, 200)])
def test_a_scan_without_background_is_all_foreground(rng, shape):
    for stack in (np.zeros(shape, np.int16), rng.normal(100, 10, shape)):
        np.testing.assert_array_equal(find_foreground(stack), np.ones(shape, bool), strict=True)


def test_a_subsampled_slice_keeps_its_position():
    anatomy = np.zeros((401, 333), bool)
    anatomy[50:250, 100:320] = True
    assert dice(find_foreground(anatomy * np.uint8(200)), anatomy) > 0.98
