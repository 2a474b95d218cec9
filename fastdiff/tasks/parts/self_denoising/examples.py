"""Training and validation examples made by adding simulated noise to a scan."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from fastdiff.config.tasks import ImageConfig
from fastdiff.config.training import Augmentation
from fastdiff.methods.recorrupted import RECORRUPTION
from fastdiff.physics.noise import Indices, VolumeNoise
from fastdiff.physics.noise.filters import find_constant_pixels
from fastdiff.physics.noise.restoration import extract_low_pass
from fastdiff.tasks.parts.examples import (
    Crop,
    Example,
    RandomDraws,
    fit_channel,
    flip_randomly,
    get_loss_weight,
)
from fastdiff.tasks.parts.images import ImageExamples, ImageValidator
from fastdiff.tasks.parts.slices import Samples, SliceBatch, denormalise_values, mirror_slice_indices
from fastdiff.tasks.parts.validator import Cases

_MIN_STD = 1e-5  # in normalised units, well above float32's rounding
_BLOCK_SIDE, _HELD_OUT_PERIOD = 8, 12  # one in so many squares of this side is held out


def smooth_noise_level(std: Tensor) -> Tensor:
    """The condition's channel, from a normalised standard deviation.

    One that depends on the signal holds some of the scan's own noise, which the network must not see there.
    """
    return extract_low_pass(std).clamp_(min=_MIN_STD)


def _get_indices(crop: Crop) -> Indices:
    sides = crop.batch.images.shape[3:]
    return Indices(crop.slice_indices, *(x + np.arange(n) for x, n in zip(crop.corner, sides, strict=True)))


def _find_held_out_pixels(crop: Crop) -> np.ndarray:
    _, rows, columns = _get_indices(crop)
    blocks = 5 * (rows[:, None] // _BLOCK_SIDE) + columns // _BLOCK_SIDE
    return (blocks + 7 * crop.target_index) % _HELD_OUT_PERIOD == 1


class RecorruptionExamples(ImageExamples):
    """In place of a target, an example has simulated noise for each of the condition's slices."""

    has_simulation = True

    def get_slice_indices(self, indices: np.ndarray, slice_counts: np.ndarray) -> np.ndarray:
        """A repeated slice would share its noise with the target."""
        return mirror_slice_indices(indices + np.array(self.layout.offsets), slice_counts)

    def simulate(self, crop: Crop, augmentation: Augmentation | None, rng: Generator) -> np.ndarray:
        """The normalised noise, its standard deviation, and a plane that is 1 where the loss counts.

        That is the held-out anatomy in validation, and every other pixel that has noise in training.
        """
        values = denormalise_values(crop.batch.images[0], crop.batch.windows).numpy()
        is_held_out, middle = _find_held_out_pixels(crop), self.target_position
        mask = ~is_held_out if augmentation else is_held_out
        if isinstance(crop.acquisition, VolumeNoise):
            indices, is_varying = _get_indices(crop), ~find_constant_pixels(values).min(1, keepdims=True)
            noise, std = crop.acquisition.simulate(values, indices, rng)
            noise, mask = noise * is_varying, mask & is_varying[middle, 0]
            if not augmentation:
                mask &= crop.acquisition.primary.get_anatomy_mask(indices)[middle]
        else:
            noise, std = np.zeros_like(values), np.zeros_like(values[:, :1])
            mask &= not augmentation
        scale = 2 / np.ptp(crop.batch.windows.numpy()[0, 0])
        planes = [*(scale * noise), scale * std[middle], mask[None]]
        return np.concatenate(planes, dtype=np.float32)

    def select_example(self, batch: SliceBatch, simulated: Tensor | None) -> Example:
        assert simulated is not None
        noise, std, mask = simulated.tensor_split([-2, -1], 1)
        condition = batch.to_condition(*[smooth_noise_level(std)] * self.layout.context.noise_level)
        return Example(batch, condition, noise, get_loss_weight(batch) * mask)

    def augment_example(self, example: Example, augmentation: Augmentation, draws: RandomDraws) -> Example:
        images, context = example.batch.images, example.condition[:, self.layout.image_channels :]
        pair = flip_randomly(torch.stack([images, example.target.view_as(images)], 1), 2, draws).flatten(2, 3)
        return example._replace(condition=torch.cat([pair[:, 0], context], 1), target=pair[:, 1])

    def flip_planes(self, planes: Tensor, augmentation: Augmentation, draws: RandomDraws) -> Tensor:
        """No transposes, since noise often differs between rows and columns."""
        return flip_randomly(flip_randomly(planes, 3, draws), 2, draws)

    def fit_scaling(self, crops: Sequence[Crop]) -> ImageConfig:
        assert self.layout.target
        rng = np.random.default_rng(0)
        noise = torch.cat([self.make_example(crop, rng).target[0, 0].flatten() for crop in crops])
        return self.config.replace(layout=self.layout.replace(target=fit_channel(self.layout.target, noise)))


class RecorruptionValidator(ImageValidator):
    metric, score_format = "error removed", "{:.0%}"

    def make_examples(self, crop: Crop, rng: Generator) -> list[Example]:
        """y + αn and y − n/α have independent noise, so one is an unbiased target for the other.

        Taking n with both signs cancels most of the variance of that estimate.
        """
        example, middle = self.examples.make_example(crop, rng), self.examples.target_position
        images, context = crop.batch.images, example.condition[:, self.layout.image_channels :]
        examples = []
        for noise in (example.target.view_as(images), -example.target.view_as(images)):
            batch = crop.batch._replace(images=images + RECORRUPTION * noise)
            condition = batch.to_condition(context * (1 + RECORRUPTION**2) ** 0.5)
            target = (images - noise / RECORRUPTION)[:, middle]
            examples.append(Example(batch, condition, target, example.loss_weight))
        return examples

    def decode_result(self, example: Example, samples: Samples) -> np.ndarray:
        middle = example.batch.images[:, self.examples.target_position]
        result = samples.decision + extract_low_pass(middle - samples.decision)
        return self.decoder.denormalise(example.batch, result)[0].numpy()

    def score(self, cases: Cases) -> float:
        """1 − (the result's squared error) / (the input's), each less what the target's own noise adds."""
        fractions = []
        for case in cases:
            before = after = 0.0
            for item in case:
                baseline = self.decode_baseline(item.example)
                before += np.sum((baseline - item.truth) ** 2 * item.valid_mask, dtype=float)
                after += np.sum((item.result - item.truth) ** 2 * item.valid_mask, dtype=float)
            # before = (α + 1/α)²·n², of which the input's own error is (1 + α²)·n².
            fractions.append((1 - after / before) * (1 + RECORRUPTION**-2) if before else 0.0)
        return round(float(np.mean(fractions)), 4) + 0.0
