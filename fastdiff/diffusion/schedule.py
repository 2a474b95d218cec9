"""The noise levels of a diffusion, by default DDPM's 1,000, and the few of them that a model visits."""

import math
import operator
from collections.abc import Iterable
from typing import SupportsFloat

import numpy as np

from fastdiff.errors import InputError

LEVELS = 1000
Betas = Iterable[SupportsFloat]  # a list, an array or a tensor


def _compute_alpha2(betas: tuple[float, ...]) -> tuple[float, ...]:
    """α² for each level: x = α·x0 + √(1 − α²)·ε.

    The factors are rounded to float32, as they are in the official code and in diffusers, because the top
    level multiplies any difference by 157.
    """
    return tuple(np.cumprod(1 - np.array(betas, np.float32), dtype=np.float64).astype(np.float32).tolist())


_BETAS: tuple[float, ...] = tuple(np.linspace(1e-4, 0.02, LEVELS).astype(np.float32).tolist())
ALPHA2 = _compute_alpha2(_BETAS)


def _validate_betas(betas: Betas | None) -> tuple[float, ...]:
    if betas is None or betas is _BETAS:
        return _BETAS
    try:
        values = tuple(float(np.float32(float(beta))) for beta in betas)
    except (TypeError, ValueError, RuntimeError):
        raise InputError("betas: expected one number for each level") from None
    if not values or not all(0 < beta <= 1 for beta in values):
        raise InputError("betas: expected one or more, each above 0 and at most 1")
    alpha2 = _compute_alpha2(values)
    if alpha2[0] == 1:
        raise InputError(f"betas: the first, {values[0]:.3g}, adds no noise in float32")
    if 0 in alpha2[:-1]:
        raise InputError(f"betas: they leave no signal from level {alpha2.index(0)} up. Are they alphas?")
    return values


def _check_steps(steps: int, max_steps: int) -> None:
    if not 1 <= steps <= max_steps:
        raise InputError(f"steps: expected 1 to {max_steps}, got {steps}")


class Schedule:
    """Distinct noise levels, kept in ascending order. Sampling walks them downwards.

    A level is an index into `betas`, which by default are DDPM's: 1,000 even ones from 1e-4 to 0.02.
    `alpha2[level]` is the product of 1 − β up to that level.
    """

    def __init__(self, levels: Iterable[int], betas: Betas | None = None) -> None:
        self.levels, self.betas = sorted(map(operator.index, levels)), _validate_betas(betas)
        self.alpha2 = ALPHA2 if self.betas is _BETAS else _compute_alpha2(self.betas)
        if not self.levels or self.levels[0] < 0 or self.levels[-1] >= len(self.betas):
            raise InputError(
                f"levels: expected one or more from 0 to {len(self.betas) - 1}, got {self.levels}"
            )
        if len(set(self.levels)) < len(self.levels):
            raise InputError(f"levels: expected no repeats, got {self.levels}")

    @classmethod
    def uniform(cls, steps: int, betas: Betas | None = None) -> "Schedule":
        """Exactly `steps` even levels that end at the top: 99, 199, …, 999 for ten."""
        betas = _validate_betas(betas)
        _check_steps(steps, len(betas))
        return cls(select_levels_evenly(list(range(len(betas))), steps), betas)

    @classmethod
    def non_uniform(cls, steps: int, betas: Betas | None = None) -> "Schedule":
        """Exactly `steps` levels, 60% of them in the top 30% (from 699 up) while they fit there."""
        betas = _validate_betas(betas)
        _check_steps(steps, len(betas))
        if steps == 10 and len(betas) == LEVELS:
            return cls([0, 199, 399, 599, 699, 799, 849, 899, 949, 999], betas)  # the paper's own list
        top, knee = len(betas) - 1, max(len(betas) * 7 // 10 - 1, 0)
        above = min(steps - steps * 2 // 5, len(betas) - knee)
        low = [math.ceil(knee * i / (steps - above)) for i in range(steps - above)]
        return cls(low + [top - (top - knee) * i // max(above - 1, 1) for i in range(above)], betas)

    @classmethod
    def from_name(cls, name: str, steps: int) -> "Schedule":
        if name not in ("uniform", "non-uniform"):
            raise InputError(f"schedule: expected uniform or non-uniform, got {name!r}")
        return cls.uniform(steps) if name == "uniform" else cls.non_uniform(steps)

    def select_subset(self, steps: int) -> "Schedule":
        return Schedule(select_levels_evenly(self.levels, steps), self.betas)

    def __len__(self) -> int:
        return len(self.levels)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and (self.levels, self.betas) == (other.levels, other.betas)

    def __hash__(self) -> int:
        return hash(tuple(self.levels))

    def __repr__(self) -> str:
        betas_text = (
            "" if self.betas == _BETAS else f", betas=<{len(self.betas)} up to {max(self.betas):.3g}>"
        )
        return f"Schedule({self.levels}{betas_text})"


def select_levels_evenly(levels: list[int], steps: int) -> list[int]:
    """`steps` of the ascending `levels`, evenly spread, with the top one among them."""
    if not 1 <= steps <= len(levels):
        raise InputError(f"steps: expected 1 to {len(levels)}, the number of trained levels; got {steps}")
    return [levels[len(levels) * i // steps - 1] for i in range(1, steps + 1)]
