"""The channels of a network's condition and result."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from fastdiff.config.base import Config, Fraction
from fastdiff.scans import Intensity

IntensityRule = Annotated[str, AfterValidator(lambda text: str(Intensity.parse(text)))]


class Fingerprint(Config):
    """Statistics of one dataset's training scans."""

    role: str
    modalities: tuple[str, ...]  # empty if any scan's was unknown
    spacing: tuple[float, float, float] | None  # the median, between slices, rows and columns
    percentiles: tuple[float, float, float]  # the median 0.5th, 50th and 99.5th of the nonzero values
    peaks: tuple[float, float]  # the minimum and maximum over the scans
    negative_fractions: tuple[float, float]  # likewise
    hounsfield: bool  # every scan could be in HU


class ContrastReference(Config):
    """The contrast of one dataset's training scans, once they are scaled to one another."""

    histogram: tuple[Fraction, ...] = Field(min_length=3)  # of the logarithms of the foreground values
    window_top: PositiveFloat  # relative to the value at the histogram's centre
    max_distance: float  # of a training scan's histogram from this one
    polarities: tuple[float, float] | None  # the minimum and maximum over the scans


class Channel(Config):
    """One input, or the target image."""

    intensity: IntensityRule  # its window maps to [−1, 1]
    channel_count: Literal[1, 3] = 1
    # Standardisation, in normalised units. For a residual target, these describe the residual.
    mean: float = 0.0
    std: PositiveFloat = 1.0
    detail_gain: PositiveFloat = 1.0  # amplifies the image's high frequencies
    fingerprint: Fingerprint | None = None
    reference: ContrastReference | None = None  # it sets the window, in place of the 99.5th percentile

    @property
    def modality(self) -> str | None:
        modalities = self.fingerprint.modalities if self.fingerprint else ()
        return modalities[0] if len(modalities) == 1 else "CT" if self.intensity == "ct" else None


class SliceContext(Config):
    """What a network sees besides the slices that a task's result depends on."""

    neighbour_distances: tuple[PositiveInt, ...] = ()  # of the further slices on each side, ascending
    positions: bool = False  # each pixel's row and column relative to the body
    noise_level: bool = False  # each pixel's noise standard deviation, in normalised units


class Layout(Config):
    """A condition holds every input's channels at each of `offsets`, then the context, then a coarse mask."""

    inputs: tuple[Channel, ...] = Field(min_length=1)
    target: Channel | None = None
    labels: tuple[int, ...] = ()  # of a mask result, ascending; the first is the background
    core_slice_count: PositiveInt = 1  # consecutive slices, from the one at the result's index
    context: SliceContext = SliceContext()
    has_coarse: bool = False

    @model_validator(mode="after")
    def check_result(self) -> Self:
        is_mask = len(self.labels) > 1 and list(self.labels) == sorted(set(self.labels))
        if not (is_mask if self.target is None else not self.labels):
            raise ValueError(f"labels: expected a target image, or two or more ascending; got {self.labels}")
        return self

    @property
    def channels(self) -> tuple[Channel, ...]:
        """The inputs, then the target if it is an image."""
        return (*self.inputs, self.target) if self.target else self.inputs

    @property
    def offsets(self) -> tuple[int, ...]:
        distances, count = self.context.neighbour_distances, self.core_slice_count
        return (
            *(-step for step in distances[::-1]),
            *range(count),
            *(count - 1 + step for step in distances),
        )

    @property
    def core(self) -> slice:
        """The indices into `offsets` of the core slices."""
        start = len(self.context.neighbour_distances)
        return slice(start, start + self.core_slice_count)

    @property
    def input_channel_counts(self) -> list[int]:
        return [channel.channel_count for channel in self.inputs]

    @property
    def slice_channels(self) -> int:
        return sum(self.input_channel_counts)

    @property
    def image_channels(self) -> int:
        return len(self.offsets) * self.slice_channels

    @property
    def context_channels(self) -> int:
        return self.image_channels + 2 * self.context.positions + self.context.noise_level

    @property
    def state_channels(self) -> int:
        """Of what is diffused: the image's channels, or one for each label but the background."""
        return self.target.channel_count if self.target else len(self.labels) - 1

    @property
    def coarse_channels(self) -> int:
        return self.state_channels if self.has_coarse else 0

    @property
    def target_std(self) -> float:
        return self.target.std if self.target else 1.0
