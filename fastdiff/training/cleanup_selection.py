"""Selecting a mask model's clean-up, and whether a refiner's network is used, on whole held-out cases."""

import logging

import numpy as np
import torch
from numpy.random import Generator

from fastdiff.checkpoints.model_card import format_cleanup
from fastdiff.config.spec import Cleanup, ModelSpec
from fastdiff.evaluation.overlap import compute_mean_dice
from fastdiff.inference.model import Model
from fastdiff.inference.postprocessing import remove_small_components
from fastdiff.tasks.parts.validator import Validator
from fastdiff.training.data.cache import CachedVolume
from fastdiff.training.data.dataset import Dataset
from fastdiff.training.validation import sample_example

_MAX_PIXEL_COUNT = 40_000_000
_MIN_DICE_GAIN = 0.001
_MIN_CORRUPTED_SLICES = 6  # of a case with no coarse mask: one random corruption may be too slight to correct
_MAX_HARMED_FRACTION = 0.25  # of the cases; one poor mask that gains much must not hide the harm to good ones
_logger = logging.getLogger(__name__)


def _predict_volume(
    model: Model, dataset: Dataset, validator: Validator, volume: CachedVolume, rng: Generator
) -> list[np.ndarray]:
    """(slices, H, W) of label indices: the truth, the network's result and any coarse mask."""
    generator, rows = torch.Generator().manual_seed(0), []
    for crop in dataset.iterate_slices(volume):
        example = validator.examples.make_example(crop, rng)
        result = validator.decode_result(example, sample_example(model.sampler, example, generator))
        masks = validator.decode_truth(example), result, validator.decode_baseline(example)
        rows.append([mask * (example.loss_weight[0].numpy() > 0) for mask in masks if mask is not None])
    return [np.concatenate(column) for column in zip(*rows, strict=True)]


def _list_cleanups(label_count: int, min_slice_count: int) -> list[Cleanup]:
    """The mildest first."""
    return [
        Cleanup(min_fraction=fraction, by_label=by_label, min_slices=(min_slice_count + 1) // 2)
        for fraction in (0.1, 1.0)
        for by_label in (False, True)[: label_count - 1]
    ]


def select_cleanup(model: Model, dataset: Dataset, validator: Validator) -> ModelSpec:
    """The simplest choice stands until another clearly beats it."""
    layout = model.spec.layout
    label_count, pixel_counts = (
        len(layout.labels),
        np.cumsum([v.slice_count * v.height * v.width for v in dataset.validation]),
    )
    volumes = dataset.validation[
        : np.searchsorted(pixel_counts, _MAX_PIXEL_COUNT // max(1, label_count // 4), "right")
    ]
    if not volumes:
        _logger.info("The held-out cases are too large to predict whole, so no clean-up was tried.")
        return model.spec
    rng, cases = np.random.default_rng(0), []
    is_corrupted = layout.has_coarse and not dataset.cropper.has_coarse
    for volume in volumes:
        draw_count = -(-_MIN_CORRUPTED_SLICES // volume.slice_count) if is_corrupted else 1
        cases.append([_predict_volume(model, dataset, validator, volume, rng) for _ in range(draw_count)])
    cleanups: list[Cleanup | None] = [None]
    if all(volume.is_whole for volume in volumes):
        cleanups += _list_cleanups(label_count, min(volume.slice_count for volume in dataset.validation))

    def compute_dice(masks: list[np.ndarray], uses_network: bool, cleanup: Cleanup | None) -> float:
        mask = masks[1 if uses_network else 2].copy()
        if cleanup:
            remove_small_components(mask, range(label_count), cleanup)
        return compute_mean_dice(mask, masks[0], 0)

    scores = {
        (uses_network, cleanup): np.array(
            [np.mean([compute_dice(x, uses_network, cleanup) for x in case]) for case in cases]
        )
        for uses_network in ((False, True) if layout.has_coarse else (True,))
        for cleanup in cleanups
    }
    first = best = next(iter(scores))
    for candidate in scores:
        gains = scores[candidate] - scores[best]
        if gains.mean() > _MIN_DICE_GAIN and np.mean(gains < -_MIN_DICE_GAIN) <= _MAX_HARMED_FRACTION:
            best = candidate
    uses_network, cleanup = best
    change = f"Dice {scores[first].mean():.3f} to {scores[best].mean():.3f} on whole held-out cases"
    if not uses_network:
        effect = f"only {format_cleanup(cleanup)} ({change})" if cleanup else "returns masks unchanged"
        _logger.info(
            f"The network gives no clear gain in validation, so this refiner {effect}; "
            "--strength turns it on."
        )
    elif cleanup:
        _logger.info(f"The model {format_cleanup(cleanup)} ({change}).")
    return model.spec.with_calibration(cleanup=cleanup, strength=None if uses_network else 0.0)
