"""The example source: how crops become conditions and targets."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fastdiff.config.layout import Channel
from fastdiff.config.tasks import TaskConfig, Window
from fastdiff.config.training import Augmentation
from fastdiff.tasks.parts.slices import SliceBatch, clamp_slice_indices

ConfigT = TypeVar("ConfigT", bound=TaskConfig)

GAIN_STD = 0.15  # of the logarithm of a random gain
_SINGLE_SLICE_PROBABILITY = 0.1  # that a crop loses its neighbours, as 2-D images and a volume's ends do


class Crop(NamedTuple):
    """One crop on the CPU, and where it comes from."""

    batch: SliceBatch
    slice_indices: np.ndarray  # in its volume, of each slice in `batch`
    target_index: int
    slice_count: int  # of its volume
    corner: tuple[int, int]  # its first row and column
    acquisition: object


class Example(NamedTuple):
    """Each tensor is (N, channels, H, W)."""

    batch: SliceBatch  # as prediction would have it
    condition: Tensor
    target: Tensor  # normalised, or one-hot
    loss_weight: Tensor  # 0 where a pixel is not valid


class RandomDraws:
    """Random numbers for each example of a batch, from an (N, count) matrix of uniform ones."""

    def __init__(self, uniforms: Tensor) -> None:
        self._remaining = uniforms[:, :, None, None]

    def draw_uniform(self, count: int = 1) -> Tensor:
        """(N, count, 1, 1), in (0, 1)."""
        result, self._remaining = self._remaining.split([count, self._remaining.shape[1] - count], 1)
        return result

    def draw_normal(self, count: int = 1) -> Tensor:
        return 2**0.5 * torch.erfinv(2 * self.draw_uniform(count) - 1)

    def draw_bernoulli(self, probability: float = 0.5) -> Tensor:
        return self.draw_uniform() < probability


class ExampleSource(ABC, Generic[ConfigT]):
    """`select_example` and `augment_example` run on the training device, inside a captured step.

    So they use tensor ops alone, and neither wait for the device nor copy to it. What needs the host belongs
    in `simulate`, which costs a transfer of the batch in every step.
    """

    has_simulation = False
    row_alignment = 1  # a crop's first row is a multiple of this

    def __init__(self, config: ConfigT) -> None:
        self.config, self.layout = config, config.layout

    # Which voxels a crop holds

    def list_target_indices(self, slice_count: int) -> range:
        return range(slice_count)

    def get_slice_indices(self, indices: np.ndarray, slice_counts: np.ndarray) -> np.ndarray:
        """(N, slices) to read for each of the (N, 1) target `indices`."""
        return clamp_slice_indices(indices + np.array(self.layout.offsets), slice_counts)

    @property
    def target_position(self) -> int:
        """Of the target slice, among those of `get_slice_indices`."""
        return self.layout.core.start

    def adjust_crop_size(self, height: int, width: int) -> tuple[int, int]:
        return height, width

    # From crops to examples

    def simulate(self, crop: Crop, augmentation: Augmentation | None, rng: Generator) -> np.ndarray:
        """If it `has_simulation`: (channels, H, W) for `select_example`. Validation has no `augmentation`."""
        raise NotImplementedError

    @abstractmethod
    def select_example(self, batch: SliceBatch, simulated: Tensor | None) -> Example:
        """The example without augmentation."""

    @abstractmethod
    def augment_example(self, example: Example, augmentation: Augmentation, draws: RandomDraws) -> Example:
        """The example with its values varied."""

    def flip_planes(self, planes: Tensor, augmentation: Augmentation, draws: RandomDraws) -> Tensor:
        """Random flips and transposes of (N, channels, H, W), which hold all of an example's tensors."""
        planes = flip_randomly(planes, 3, draws)
        if not augmentation.enabled:
            return planes
        planes = flip_randomly(planes, 2, draws)
        is_square = planes.shape[2] == planes.shape[3]
        return torch.where(draws.draw_bernoulli(), planes.mT, planes) if is_square else planes

    def make_example(self, crop: Crop, rng: Generator) -> Example:
        """For validation and statistics."""
        simulated = torch.from_numpy(self.simulate(crop, None, rng))[None] if self.has_simulation else None
        return self.select_example(crop.batch, simulated)

    # Fitting the configuration to the training data

    def fit_range(self, windows: Sequence[Sequence[Window]], target_minimum: float) -> ConfigT:
        """The configuration given each volume's windows, of its inputs and then of any target image."""
        return self.config

    @abstractmethod
    def fit_scaling(self, crops: Sequence[Crop]) -> ConfigT:
        """The configuration with the standardisation that these crops call for."""

    def _fit_inputs(self, crops: Sequence[Crop]) -> tuple[Channel, ...]:
        rng = np.random.default_rng(0)
        examples = (self.make_example(crop, rng) for crop in crops)
        values = torch.cat([x.batch.images[0][:, :, x.loss_weight[0, 0] > 0] for x in examples], -1)
        return tuple(map(fit_channel, self.layout.inputs, values.split(self.layout.input_channel_counts, 1)))

    # Shared augmentations

    def _augment_slice_order(self, images: Tensor, draws: RandomDraws) -> Tensor:
        core = self.layout.core
        if core.start:
            first, last = images[:, core.start, None], images[:, core.stop - 1, None]
            alone = torch.cat([*[first] * core.start, images[:, core], *[last] * core.start], 1)
            images = torch.where(draws.draw_bernoulli(_SINGLE_SLICE_PROBABILITY)[..., None], alone, images)
        return flip_randomly(images, 1, draws)

    def _expand_to_inputs(self, values: Tensor) -> Tensor:
        """(N, 1 or channels, 1, 1) as (N, 1, channels, 1, 1). It is 0 for a CT, whose units are absolute."""
        parts = values.expand(-1, self.layout.slice_channels, -1, -1).split(
            self.layout.input_channel_counts, 1
        )
        scaled = [part * (c.intensity != "ct") for part, c in zip(parts, self.layout.inputs, strict=True)]
        return torch.cat(scaled, 1)[:, None]

    def _augment_inputs(self, images: Tensor, augmentation: Augmentation, draws: RandomDraws) -> Tensor:
        """For a target that does not depend on its inputs' gain or contrast."""
        gains = self._expand_to_inputs(GAIN_STD * draws.draw_normal(self.layout.slice_channels)).exp()
        images = apply_gain(self._augment_slice_order(images, draws), gains)
        if not augmentation.contrast_std:
            return images
        mean = images.mean((1, 3, 4), keepdim=True)
        return (
            mean
            + (images - mean) * self._expand_to_inputs(augmentation.contrast_std * draws.draw_normal()).exp()
        )


def flip_randomly(tensor: Tensor, axis: int, draws: RandomDraws) -> Tensor:
    is_flipped = draws.draw_bernoulli().view(-1, *[1] * (tensor.ndim - 1))
    return torch.where(is_flipped, tensor.flip(axis), tensor)


def apply_gain(values: Tensor, gain: Tensor) -> Tensor:
    """Scale normalised `values` about the bottom of their window."""
    return (values + 1) * gain - 1


def fit_channel(channel: Channel, values: Tensor) -> Channel:
    values = values.double()
    return channel.replace(mean=float(values.mean()), std=max(float(values.std(correction=0)), 1e-4))


def get_loss_weight(batch: SliceBatch) -> Tensor:
    assert batch.valid_mask is not None
    return batch.valid_mask.float()
