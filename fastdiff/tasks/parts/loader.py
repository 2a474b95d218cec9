"""How a task's training cases are read. This precedes its configuration, which is fitted to them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from fastdiff.scans import Axis, choose_axis
from fastdiff.scans.case import Alignment, Case, load_case
from fastdiff.scans.foreground import find_foreground
from fastdiff.scans.pairing import Sources
from fastdiff.tasks.parts.roles import TARGET, VALID

Arrays = Mapping[str, np.ndarray]  # by role, each (slices, channels, H, W); the inputs come first
_Volume = TypeVar("_Volume")


class TrainingVolume(NamedTuple):
    arrays: Arrays
    acquisition: object = None  # what the example source needs to know of how the volume was measured
    foreground: np.ndarray | None = None  # (slices, H, W), in place of the loader's `find_foreground`


class Split(NamedTuple, Generic[_Volume]):
    training: list[_Volume]
    validation: list[_Volume]
    description: str  # of what is held out


@dataclass(frozen=True, kw_only=True)
class CaseLoader:
    mask_roles: tuple[str, ...] = ()
    auxiliary_roles: tuple[str, ...] = ()  # of scans that the loader reads, but the network does not see
    has_common_units: bool = False  # the target takes its input's intensity rule, window and channel count
    resamples: bool = False  # all slices are brought to one pixel size
    stacks_images: bool = False  # a directory of numbered 2-D images is one volume
    min_slice_count: int = 1

    def load(self, sources: Sources, alignment: Alignment, axis: Axis | None) -> tuple[Case, Axis]:
        """A training case, and the axis of its slices."""
        case = load_case(sources, self.mask_roles, alignment)
        return case, axis or choose_axis(case.grid)

    def extract_volumes(self, case: Case, axis: Axis, series: Sequence[Arrays]) -> Iterator[TrainingVolume]:
        """The volumes to train on, from those of the case's time `series`. It may add to the case's notes."""
        return map(TrainingVolume, series)

    def find_foreground(self, arrays: Arrays) -> np.ndarray:
        """(slices, H, W): the valid voxels of the anatomy, or of a mask's labels."""
        target, valid_mask = arrays.get(TARGET, next(iter(arrays.values()))), arrays.get(VALID, np.True_)
        lowest = target.min(where=valid_mask, initial=target.max())
        if TARGET in self.mask_roles:
            return ((target > lowest) & valid_mask)[:, 0]
        image = np.where(valid_mask, target, lowest).max(1, keepdims=True)
        is_varying = image.max((2, 3), keepdims=True) > image.min((2, 3), keepdims=True)
        return (find_foreground(image) & is_varying & valid_mask)[:, 0]

    def group_by_units(self, image_roles: Sequence[str]) -> list[list[str]]:
        """The roles of a group share an intensity rule, and the window and channel count of its first."""
        return [list(image_roles)] if self.has_common_units else [[role] for role in image_roles]

    def choose_pixel_size(self, spacings: Sequence[Sequence[float] | None]) -> tuple[float, float] | None:
        """The median pixel size, if slices are resampled and every file stores its spacing."""
        if not self.resamples or None in spacings:
            return None
        _, row, column = np.quantile(np.array(spacings), 0.5, 0, method="lower").tolist()
        return row, column

    def split(self, volumes: list[_Volume], hold_out: Callable[[], Split[_Volume]]) -> Split[_Volume]:
        """The default split of `volumes`. `hold_out` holds out whole cases or slices."""
        return hold_out()
