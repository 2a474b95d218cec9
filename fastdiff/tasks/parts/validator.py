"""The validator: how held-out crops are scored and shown."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fastdiff.config.layout import Channel
from fastdiff.evaluation.drawing import Panel, make_image_panel, to_channels_last
from fastdiff.evaluation.windows import Window, choose_windows
from fastdiff.tasks.parts.examples import Crop, Example, ExampleSource
from fastdiff.tasks.parts.roles import list_input_roles
from fastdiff.tasks.parts.slices import Samples, denormalise_values


class ValidationResult(NamedTuple):
    """The arrays are (channels, H, W): physical values, or indices into the labels."""

    example: Example
    result: np.ndarray
    truth: np.ndarray

    @property
    def valid_mask(self) -> np.ndarray:
        return self.example.loss_weight[0].numpy() > 0


Cases = Sequence[Sequence[ValidationResult]]


class Validator(ABC):
    metric: str  # what `score` returns; more is better
    score_format: str
    min_gain: float  # in the score, that is worth more network calls
    baseline_name = "input"

    def __init__(self, examples: ExampleSource) -> None:
        self.examples, self.layout = examples, examples.layout

    def make_examples(self, crop: Crop, rng: Generator) -> list[Example]:
        return [self.examples.make_example(crop, rng)]

    @abstractmethod
    def decode_result(self, example: Example, samples: Samples) -> np.ndarray:
        """As prediction would give it."""

    @abstractmethod
    def decode_truth(self, example: Example) -> np.ndarray: ...

    @abstractmethod
    def decode_baseline(self, example: Example) -> np.ndarray | None:
        """The result of doing nothing, if there is one."""

    @abstractmethod
    def score(self, cases: Cases) -> float:
        """As `evaluate` would give it."""

    def compute_metrics(self, cases: Cases) -> dict[str, float]:
        """The scores that a reduced precision must keep: PSNR and SSIM, or Dice."""
        return {self.metric: self.score(cases)}

    def rank_for_preview(self, result: ValidationResult) -> float:
        """The preview shows the highest. Among equals, it shows the slice nearest to its volume's middle."""
        return 0.0

    @abstractmethod
    def make_panels(self, result: ValidationResult) -> list[Panel]:
        """The preview, with each scan in its own window and units."""

    def _get_input_planes(self, example: Example) -> list[tuple[np.ndarray, Window]]:
        batch = example.batch
        values = denormalise_values(batch.images[:, self.layout.core.start], batch.windows)[0]
        planes = (to_channels_last(part.numpy()) for part in values.split(self.layout.input_channel_counts))
        return [(x, choose_display_window(x, c)) for x, c in zip(planes, self.layout.inputs, strict=True)]

    def _make_input_panels(self, example: Example) -> list[Panel]:
        roles, planes = list_input_roles(len(self.layout.inputs)), self._get_input_planes(example)
        return [make_image_panel(role, *plane) for role, plane in zip(roles, planes, strict=True)]


def choose_display_window(plane: np.ndarray, channel: Channel) -> Window:
    return choose_windows(plane, channel.intensity == "ct")[0]
