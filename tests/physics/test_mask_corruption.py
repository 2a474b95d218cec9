import numpy as np

from fastdiff.physics.mask_corruption import corrupt_mask


def test_corruption_keeps_one_label_a_pixel_and_changes_the_mask():
    mask = np.zeros((2, 40, 31), np.float32)
    mask[0, 5:20, 5:20] = mask[1, 22:35, 10:25] = 1
    image = mask + np.random.default_rng(0).standard_normal(mask.shape, np.float32)
    corrupted = np.stack([corrupt_mask(mask, image, np.random.default_rng(seed)) for seed in range(100)])
    assert set(np.unique(corrupted)) == {0, 1} and corrupted.sum(1).max() == 1
    assert (corrupted != mask).any((1, 2, 3)).mean() > 0.9
