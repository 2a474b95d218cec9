"""Everything about a model but its weights. It holds no case name and no path."""

from typing import Annotated, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, SerializeAsAny, model_validator

from fastdiff.config.base import Config, Fraction
from fastdiff.config.layout import Layout
from fastdiff.config.methods import AnyMethodConfig
from fastdiff.config.tasks import TaskConfig
from fastdiff.nets import ARCHITECTURES, UNetShape

CUSTOM_NETWORK = "custom"  # built by a function that the user passes to `train` and `load`
_MAX_DEPTH, _MAX_BLOCKS = 12, 64


def _check_network(network: UNetShape | str) -> UNetShape | str:
    if isinstance(network, str):
        is_valid = network in (*ARCHITECTURES, CUSTOM_NETWORK)
    else:
        is_valid = (
            0 < len(network.widths) <= _MAX_DEPTH
            and 0 < network.blocks <= _MAX_BLOCKS
            and min(*network.widths, network.patch) > 0
            and network.groups >= 0
            and not any(width % (network.groups or 1) for width in network.widths)
        )
    if not is_valid:
        raise ValueError(f"network: {network} cannot be built")
    return network


Network = Annotated[UNetShape | str, AfterValidator(_check_network)]  # a string names a library's network


class Cleanup(Config):
    """The removal of a mask's small connected components."""

    min_fraction: float = Field(gt=0, le=1)  # of the largest component's voxels
    by_label: bool = False  # otherwise the components are those of all labels together
    min_slices: PositiveInt = 1  # in a thinner scan one structure may appear as several, so all are kept


class Calibration(Config):
    """The settings that are selected on the validation cases, after training."""

    error_gain: PositiveFloat = 1.3  # from the predicted error to a standard deviation
    slice_correlation: Fraction | None = None  # of the sampling noise; replaces the method's default
    strength: Fraction | None = None  # replaces the method's default
    cleanup: Cleanup | None = None
    min_fp8_level: int | None = None  # calls down to this level passed the fp8 check, at the default steps
    int16: bool = False  # the model passed the int16 check, at the default steps


class ModelSpec(Config):
    task: str
    recipe: str
    size: str  # the network's name
    network: Network
    method: AnyMethodConfig
    task_config: SerializeAsAny[TaskConfig]
    steps: PositiveInt  # the default number of network calls
    calibration: Calibration = Calibration()

    @model_validator(mode="after")
    def check_consistency(self) -> Self:
        if self.steps > len(self.levels):
            raise ValueError(f"steps: expected at most {len(self.levels)}, got {self.steps}")
        if self.calibration.cleanup and not self.layout.labels:
            raise ValueError("cleanup: expected none, as the result is not a mask")
        return self

    def with_calibration(self, **changes: object) -> Self:
        return self.replace(calibration=self.calibration.replace(**changes))

    @property
    def layout(self) -> Layout:
        return self.task_config.layout

    @property
    def levels(self) -> tuple[int, ...]:
        return self.method.levels

    @property
    def offsets(self) -> tuple[int, ...]:
        """The slices of the condition, relative to the result's."""
        return self.layout.offsets

    @property
    def positions(self) -> bool:
        """Whether the condition holds each pixel's position in the body."""
        return self.layout.context.positions
