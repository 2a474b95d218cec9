"""Detecting whether a case's inputs come in the order of training.

Sequences differ in how their fine structure relates: a sulcus is a dark line in T1 and a bright one in T2.
That holds in any crop and at any gain, so each pair of inputs is described by the joint histogram of it.
"""

from collections.abc import Sequence
from itertools import combinations, permutations

import numpy as np
from scipy import ndimage

MAX_ORDERED_INPUTS = 6
_EDGES = np.linspace(-2.4, 2.4, 9)  # in standard deviations
_BIN_COUNT = len(_EDGES) + 1
_SLICE_COUNT = 16
_MIN_PROBABILITY = 2e-3  # of a bin, so that a rare bin is no evidence
_MIN_EVIDENCE = 0.05  # nats a voxel; orders that differ less in training cannot be told apart
_EVIDENCE_FRACTION = 0.3  # of the evidence that the training cases would give


def compute_joint_histograms(stacks: Sequence[np.ndarray]) -> np.ndarray:
    """For each pair of the (volumes, slices, channels, H, W) inputs, in the order of `combinations`."""
    stride = stacks[0].shape[1] // _SLICE_COUNT + 1
    images = np.stack([stack[0, stride // 2 :: stride].mean(1, dtype=np.float32) for stack in stacks])
    images -= images.min((1, 2, 3), keepdims=True)
    fine, wide = (ndimage.uniform_filter(images, (1, 1, side, side)) for side in (3, 11))
    brightness = (wide / (wide.mean((1, 2, 3), keepdims=True) + 1e-30)).mean(0)
    detail = (fine - wide)[:, ndimage.minimum_filter(brightness, (1, 7, 7)) > 0.6]  # well inside the tissue
    count = max(detail.shape[1], 1)
    bins = np.digitize(detail / np.sqrt((detail**2).sum(1, keepdims=True) / count + 1e-30), _EDGES)
    return np.array(
        [np.bincount(a * _BIN_COUNT + b, minlength=_BIN_COUNT**2) / count for a, b in combinations(bins, 2)]
    )


def _reorder_histograms(histograms: np.ndarray, order: Sequence[int]) -> np.ndarray:
    squares = dict(
        zip(combinations(sorted(order), 2), histograms.reshape(-1, _BIN_COUNT, _BIN_COUNT), strict=True)
    )
    return np.array(
        [(squares[i, j] if i < j else squares[j, i].T).ravel() for i, j in combinations(order, 2)]
    )


def find_better_order(
    stacks: Sequence[np.ndarray], trained: Sequence[Sequence[float]]
) -> tuple[int, ...] | None:
    """The order in which these inputs clearly fit the `trained` histograms better than as given."""
    actual, reference = compute_joint_histograms(stacks), np.array(trained)

    def compute_likelihood(histograms: np.ndarray) -> float:
        """The mean log-likelihood of a voxel."""
        return float((histograms * np.log(reference + _MIN_PROBABILITY)).sum())

    best = max(
        permutations(range(len(stacks))),
        key=lambda order: compute_likelihood(_reorder_histograms(actual, order)),
    )
    expected = compute_likelihood(reference) - compute_likelihood(
        _reorder_histograms(reference, np.argsort(best).tolist())
    )
    is_clear = (
        expected > _MIN_EVIDENCE
        and compute_likelihood(_reorder_histograms(actual, best)) - compute_likelihood(actual)
        > _EVIDENCE_FRACTION * expected
    )
    return best if is_clear else None
