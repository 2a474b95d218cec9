"""The stored settings of tasks, and the base class of their options."""

from typing import Annotated, ClassVar

from pydantic import AfterValidator, ConfigDict, PositiveFloat, PositiveInt

from fastdiff.config.base import Config
from fastdiff.config.layout import Layout
from fastdiff.scans import Axis

Window = tuple[float, float]


def _check_window(window: Window) -> Window:
    if window[0] >= window[1]:
        raise ValueError(f"target_window: expected the lower bound first, got {window}")
    return window


class TaskConfig(Config):
    """The fields that every task stores."""

    layout: Layout
    axis: Axis
    pixel_size: tuple[PositiveFloat, PositiveFloat] | None = None  # in mm; slices are resampled to it
    slice_size: PositiveInt | None = None  # instead, the side to which the official code resizes slices
    joint_histograms: tuple[tuple[float, ...], ...] = ()  # of each pair of inputs, to check their order


class ImageConfig(TaskConfig):
    """For a task whose result is an image."""

    # The result's window in the target's units. None: the result is in its first input's units and window.
    target_window: Annotated[Window, AfterValidator(_check_window)] | None = None
    non_negative: bool = False  # no training target fell below its window
    keeps_zero: bool = False  # the training targets were 0 wherever all of their inputs were
    has_target_gaps: bool = False  # a target's zeros within the inputs' anatomy are missing data
    clips: bool = False  # the result is clipped to its window, as in the papers


class TaskOptions(Config):
    """The options that belong to one task. Each task subclasses this with its own fields."""

    model_config = ConfigDict(arbitrary_types_allowed=True)
    # The fields that `train` accepts and that a run stores. They must hold no path and no scan.
    training_fields: ClassVar[frozenset[str]] = frozenset()

    samples: PositiveInt = 1
