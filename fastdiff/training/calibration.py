"""The settings that are selected on the validation cases once the weights are trained."""

import logging
import math
from statistics import NormalDist

import numpy as np
import torch

from fastdiff.config.spec import ModelSpec
from fastdiff.inference.model import Model
from fastdiff.methods.texture import extract_texture
from fastdiff.tasks.parts.examples import Example
from fastdiff.training.data.dataset import Dataset
from fastdiff.training.validation import Validation

_COVERAGE = 0.9
_Z_SCORE = NormalDist().inv_cdf((1 + _COVERAGE) / 2)  # 1.645
_FOREGROUND_THRESHOLD = -0.8  # normalised: a tenth of the window, which is −615 HU in a CT
_MAX_CORRELATION = 0.95  # identical noise would draw lines in the other two planes
_MAX_CORRELATION_VOLUMES, _SIDE = 8, 256
_logger = logging.getLogger(__name__)


def select_steps(model: Model, validation: Validation) -> tuple[ModelSpec, float | None]:
    """More calls are tried for as long as they score clearly better. Returns the last such, and its score."""
    scores, best = {}, None
    for steps in validation.method.step_choices:
        scores[steps] = validation.score(model, steps)[0]
        if best and scores[steps] < scores[best] + validation.validator.min_gain:
            break
        best = steps
    if len(scores) > 1:
        _logger.info("By steps: " + ", ".join(f"{steps}: {score:.3f}" for steps, score in scores.items()))
    return (model.spec.replace(steps=best), scores[best]) if best else (model.spec, None)


def calibrate_slice_correlation(model: Model, dataset: Dataset) -> ModelSpec:
    """Correlate the sampled texture of neighbouring slices as the real texture is."""
    sampler, rng, correlations = model.sampler_with(1), np.random.default_rng(0), []
    volumes = [x for x in (*dataset.validation, *dataset.training) if x.slice_count > 1 and len(x.anchors)]
    for volume in volumes[:_MAX_CORRELATION_VOLUMES]:
        index, row, column = volume.anchors[len(volume.anchors) // 2].tolist()
        size, textures = (min(volume.height, _SIDE), min(volume.width, _SIDE)), []
        for offset in (0, 1):
            location = dataset.cropper.locate(
                volume, min(index, volume.slice_count - 2) + offset, row, column, size
            )
            crop = dataset.cropper.read_crop(dataset.cache.voxels, location, size)
            example = dataset.cropper.examples.make_example(crop, rng)
            texture = extract_texture(example.target - sampler(example.condition))
            textures.append(texture.sign() * _select_foreground(example))
        # For normal variables, the mean product of their signs gives their correlation, at any scale.
        if (signs := textures[0] * textures[1]).any():
            correlations.append(math.sin(math.pi / 2 * float(signs[signs != 0].mean())))
    if not correlations:
        return model.spec
    return model.spec.with_calibration(
        slice_correlation=round(float(np.mean(correlations).clip(0, _MAX_CORRELATION)), 2)
    )


def _select_foreground(example: Example) -> torch.Tensor:
    return (example.loss_weight > 0) & (example.target > _FOREGROUND_THRESHOLD)


def _compute_ratio_limit(ratios: list[np.ndarray]) -> float:
    return max(float(np.quantile(np.concatenate(ratios), _COVERAGE)), 1e-6)


def calibrate_error(model: Model, validation: Validation) -> ModelSpec:
    """Scale the predicted error so that result ± 1.645·std holds 90% of the held-out foreground."""
    sampler, generator, ratios = model.sampler_with(1), torch.Generator().manual_seed(0), []
    for case in validation.cases:
        parts = []
        for _, condition, target, loss_weight in case:
            error = (sampler(condition, generator=generator) - target).abs()
            ratio = error / sampler.predict_error(condition.to(sampler.device)).cpu()
            parts.append(ratio[(loss_weight > 0) & (target > _FOREGROUND_THRESHOLD)].numpy())
        if (values := np.concatenate(parts)).size:
            ratios.append(np.quantile(values, np.linspace(0, 1, 1001)))  # so that the cases weigh alike
    if not ratios:
        return model.spec
    if len(ratios) > 1:
        coverages = [
            np.mean(x <= _compute_ratio_limit(ratios[:i] + ratios[i + 1 :])) for i, x in enumerate(ratios)
        ]
        _logger.info(
            f"Uncertainty: the 90% interval covers {np.mean(coverages):.0%} of a held-out case's foreground "
            f"({min(coverages):.0%} to {max(coverages):.0%}) when it is calibrated on the others."
        )
    else:
        _logger.info(
            "Uncertainty: the 90% interval covers 90% of the one held-out case, on which it is calibrated."
        )
    return model.spec.with_calibration(
        error_gain=sampler.error_gain * _compute_ratio_limit(ratios) / _Z_SCORE
    )
