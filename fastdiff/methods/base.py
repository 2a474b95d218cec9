"""The interface of a method."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from fastdiff.config.layout import Layout
from fastdiff.config.methods import MethodConfig
from fastdiff.diffusion.base import BaseSampler
from fastdiff.errors import InputError
from fastdiff.methods.preconditioning import Preconditioner

ConfigT = TypeVar("ConfigT", bound=MethodConfig)


class TrainingBatch(NamedTuple):
    condition: Tensor
    target: Tensor
    noise: Tensor  # standard normal, shaped as the target
    level_index: Tensor  # into the method's levels
    loss_weight: Tensor  # (N, 1, H, W); 0 where a pixel is not valid


class Objective(nn.Module):
    """objective(batch) is the loss: a mean over the examples, so that processes can shard a batch."""

    levels: Tensor

    def __init__(self, net: nn.Module, levels: tuple[int, ...]) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("levels", torch.tensor(levels, dtype=torch.float32))


class Method(ABC, Generic[ConfigT]):
    max_level_count: ClassVar[int] = 1000
    default_strength: ClassVar[float | None] = None  # None: the method takes no strength
    has_zero_head: ClassVar[bool] = True  # an untrained network returns 0: the input itself, or the mean
    # Between the initial noise of neighbouring slices. None: the sampler draws its own noise, if any.
    slice_correlation: ClassVar[float | None] = None
    is_ancestral: ClassVar[bool] = False  # it draws noise between calls
    selects_steps: ClassVar[bool] = False  # the published methods keep all of theirs
    validation_fraction: ClassVar[float] = 1.0  # of the usual pixel count

    def __init__(self, config: ConfigT, layout: Layout) -> None:
        self.config, self.layout, self.levels = config, layout, config.levels

    @classmethod
    def create_levels(cls, steps: int, schedule: str | None) -> tuple[int, ...]:
        if schedule:
            raise InputError("schedule: this recipe has no noise levels")
        if not 1 <= steps <= cls.max_level_count:
            raise InputError(f"steps: expected 1 to {cls.max_level_count} for this recipe, got {steps}")
        return tuple(range(1, steps + 1))

    @classmethod
    def adapt_to_crop(cls, config: ConfigT, side: int) -> ConfigT:
        """The configuration for training examples of this `side`."""
        return config

    def check_levels(self) -> None:
        """Raise a ValueError if the stored levels are not ones that training gives."""
        if self.levels != self.create_levels(len(self.levels), None):
            raise ValueError("levels: expected consecutive ones")

    # The network

    @property
    def channel_counts(self) -> tuple[int, int]:
        """Of the network's input and of its output."""
        return self.layout.context_channels + self.layout.state_channels, self.layout.state_channels

    def precondition(self, net: nn.Module) -> nn.Module:
        """`net` behind its input scaling, as training and sampling call it."""
        return Preconditioner(net, self.layout)

    # Training

    @abstractmethod
    def create_objective(self, net: nn.Module) -> Objective:
        """The loss of the preconditioned `net`."""

    def draw_level_indices(self, count: int, iteration: int, rng: Generator) -> np.ndarray:
        """One for each of `count` examples. They are antithetic: each pair comes from opposite ends."""
        first = rng.integers(len(self.levels), size=(count + 1) // 2)
        return np.stack([first, len(self.levels) - 1 - first], 1).ravel()[:count]

    # Sampling

    @property
    def default_steps(self) -> int:
        return len(self.levels)

    @property
    def ensemble_steps(self) -> int | None:
        """For several samples. One call has almost no variance, which would read as certainty."""
        return len(self.levels)

    @property
    def step_choices(self) -> list[int]:
        """The call counts among which validation selects the default."""
        count = len(self.levels)
        return sorted({n for n in (1, 2, 4, count) if n <= count}) if self.selects_steps else []

    def get_validation_steps(self, steps: int) -> int | None:
        """The call count to validate with, for a model whose default is `steps`."""
        return None

    def is_deterministic(self, call_count: int) -> bool:
        """Whether sampling starts from zeros, unless the caller supplies noise."""
        return False

    def count_noise_channels(self, call_count: int) -> int:
        return call_count * self.layout.state_channels

    @abstractmethod
    def create_sampler(self, net: nn.Module, steps: int, strength: float) -> tuple[BaseSampler, int]:
        """The loop around the preconditioned `net`, and its number of calls."""

    def resolve_steps(self, requested: int | None, default: int, strength: float) -> int:
        """The `steps` of `create_sampler`, from the user's and the model's."""
        return default if requested is None else requested

    def to_estimate(self, condition: Tensor, sample: Tensor) -> Tensor:
        """From the sampler's output to a normalised image, or to each label's probability."""
        return sample

    def to_decision(self, condition: Tensor, estimate: Tensor, strength: float) -> Tensor:
        """From an estimate to the result. For masks, the largest channel is the label."""
        return estimate

    @property
    def predicts_error(self) -> bool:
        return False

    def predict_error(self, net: nn.Module, condition: Tensor) -> Tensor:
        """If it `predicts_error`: a map proportional to the normalised error of a one-call result."""
        raise NotImplementedError
