"""Display windows: the values that are drawn black and white. A scoring range is too wide for display."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage


class Window(NamedTuple):
    low: float
    high: float
    preset: str = ""  # only a CT's has one
    inverted: bool = False

    @property
    def units(self) -> str:
        return " HU" if self.preset else ""

    def __str__(self) -> str:
        return f"{self.preset} window {self.low:.5g} to {self.high:.5g}{self.units}".strip()


BRAIN = Window(0, 80, "brain")
SOFT_TISSUE = Window(-160, 240, "soft tissue")
LUNG = Window(-1350, 150, "lung")
BONE = Window(-500, 1300, "bone")

_LUNG_HU, _BONE_HU = -400, 250
_MIN_TISSUE_FRACTION = 0.25  # of the body, for lung or bone to get its own preview


def choose_ct_windows(plane: np.ndarray, focus: np.ndarray | None = None) -> list[Window]:
    """The presets that suit the body in a slice, or its part in `focus`; the most useful first."""
    body = ndimage.binary_fill_holes(plane > _LUNG_HU)
    values = plane[body if focus is None else body & focus]
    if not values.size:
        return [LUNG]
    lung, bone = np.mean(values < _LUNG_HU), np.mean(values > _BONE_HU)
    skull = plane > _BONE_HU
    enclosed = plane[ndimage.binary_fill_holes(skull) & ~skull]
    is_head = np.count_nonzero((enclosed > BRAIN.low) & (enclosed < BRAIN.high)) > 0.3 * body.sum()
    fractions = {
        BRAIN if is_head else SOFT_TISSUE: max(1 - lung - bone, _MIN_TISSUE_FRACTION),
        LUNG: lung,
        BONE: bone,
    }
    return sorted((w for w in fractions if fractions[w] >= _MIN_TISSUE_FRACTION), key=lambda w: -fractions[w])


def compute_percentile_window(plane: np.ndarray) -> Window:
    """All but the extreme values, to three significant digits of their span."""
    low, high = np.percentile(plane, [0.5, 99.5]).tolist()
    if high <= low:
        low, high = float(plane.min()), float(plane.max())
    if high <= low:
        low, high = min(low, 0), max(high, 0) or float(not low)
    digits = 2 - int(np.floor(np.log10(high - low)))
    return Window(round(low, digits), round(high, digits))


def choose_windows(plane: np.ndarray, is_ct: bool, focus: np.ndarray | None = None) -> list[Window]:
    return (
        choose_ct_windows(plane, focus) if is_ct and plane.ndim == 2 else [compute_percentile_window(plane)]
    )
