import numpy as np
import pytest
from medpy.metric import binary
from scipy import ndimage

from fastdiff.evaluation import dice, hd95, iou


@pytest.mark.parametrize("margin", [0, 4])
@pytest.mark.parametrize(
    ("shape", "spacing"), [((40, 31), None), ((40, 31), (0.5, 2)), ((18, 23, 9), (0.7, 1.1, 3))]
)
def test_scores_match_medpy(shape, spacing, margin):
    fields = np.random.default_rng(0).standard_normal((2, *shape))
    a, b = (np.pad(ndimage.gaussian_filter(field, 2) > 0.02, margin) for field in fields)
    assert dice(a, b) == pytest.approx(binary.dc(a, b))
    assert iou(a, b) == pytest.approx(binary.jc(a, b))
    assert hd95(a, b, spacing) == pytest.approx(binary.hd95(a, b, spacing))


def test_empty_masks_have_finite_scores():
    empty = np.zeros((3, 8), bool)
    assert (dice(empty, empty), iou(empty, empty), hd95(empty, empty)) == (1, 1, 0)
    assert (dice(empty, ~empty), iou(~empty, empty), hd95(empty, ~empty, (2, 1))) == (0, 0, 10)


def test_a_volume_of_one_slice_scores_as_that_slice():
    a, b = np.zeros((2, 30, 30), bool)
    a[5:25, 5:25] = b[5:25, 5:25] = True
    b[12:18, 12:18] = False
    assert hd95(a[..., None], b[..., None], (1, 1, 5)) == pytest.approx(binary.hd95(a, b))
