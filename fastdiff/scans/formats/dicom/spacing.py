"""Distinguishing a series acquired in blocks of different spacing from one with missing slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fastdiff.scans.formats.dicom.headers import Frame

_ROUNDING_MM = 0.11  # some scanners round positions to 0.1 mm


@dataclass(frozen=True)
class _Block:
    """A run of equal gaps. A single gap is a transition between blocks, or missing slices."""

    start: int
    count: int
    step: float
    thickness: float


def find_missing_slices(gaps: np.ndarray, frames: Sequence[Frame]) -> int | None:
    """The gap in an uneven series at which slices are missing. `frames` holds one frame of each slice."""
    blocks = _split_blocks(gaps, frames)
    finest = min([block.step for block in blocks if block.count > 1] or gaps)
    skipped = _count_skipped_numbers(frames)
    # A skipped instance number counts only if the gap is wide enough for its slice.
    if (
        skipped is not None
        and (missing := (skipped > 0) & (gaps > skipped * finest + _compute_tolerance(finest))).any()
    ):
        return int(missing.argmax())

    sides = [[*blocks[max(n - 1, 0) : n], *blocks[n + 1 : n + 2]] for n in range(len(blocks))]
    for block, neighbours in zip(blocks, sides, strict=True):
        if neighbours and _has_missing_slices(block, neighbours):
            return block.start

    # Slices of one thickness on one lattice are an even series with missing slices, unless their instance
    # numbers are consecutive and the blocks have several gaps each.
    on_lattice = all(_is_multiple(block.step, gaps.min()) for block in blocks)
    if len(blocks) > 1 and on_lattice and len({block.thickness for block in blocks}) == 1:
        has_full_blocks = all(
            block.count > 1 or [other.count > 1 for other in neighbours] == [True, True]
            for block, neighbours in zip(blocks, sides, strict=True)
        )
        if skipped is None or not has_full_blocks:
            return int(gaps.argmax())
    return None


def _compute_tolerance(step: float) -> float:
    return max(0.02 * step, min(_ROUNDING_MM, 0.25 * step))


def _is_multiple(gap: float, step: float) -> bool:
    count = max(round(gap / step), 1)
    return abs(gap - count * step) <= min(count * _compute_tolerance(step), 0.25 * step)


def _split_blocks(gaps: np.ndarray, frames: Sequence[Frame]) -> list[_Block]:
    starts = [0]
    for n, gap in enumerate(gaps):
        if abs(gap - gaps[starts[-1]]) > _compute_tolerance(gap):
            starts.append(n)
    return [
        _Block(a, b - a, float(gaps[a:b].mean()), float(frames[(a + b) // 2].get("SliceThickness") or 0))
        for a, b in pairwise([*starts, len(gaps)])
    ]


def _count_skipped_numbers(frames: Sequence[Frame]) -> np.ndarray | None:
    """How many instance numbers each gap leaves out, if the numbers follow the slices."""
    steps = np.diff([int(frame.get("InstanceNumber") or 0) for frame in frames])
    if not ((steps > 0).all() or (steps < 0).all()):
        return None
    return np.abs(steps) // np.abs(steps).min() - 1


def _has_missing_slices(block: _Block, neighbours: list[_Block]) -> bool:
    steps = [other.step for other in neighbours]
    if block.step < max(steps):
        return False
    multiples = [_is_multiple(block.step, step) for step in steps]
    if block.count > 1:
        return multiples == [True, True] and all(other.thickness == block.thickness for other in neighbours)
    # A transition is seldom wider than the mean of both steps; with a missing slice it is at least their sum.
    return any(multiples) or block.step > steps[0] + steps[-1] - _compute_tolerance(block.step)
