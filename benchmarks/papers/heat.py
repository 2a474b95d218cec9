"""The heat paper's Table 1, but for SegDiff and MedSegDiff."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from benchmarks.masks import data as mask_data
from benchmarks.papers.runs import Setup, sample_batches, subsample_evenly, train_model
from benchmarks.papers.scales import MASK_DATASETS, Training
from fastdiff import Model, ops, scans
from fastdiff.evaluation import dice, iou
from fastdiff.methods.ddpm import Ddpm
from fastdiff.methods.inverse_heat import compute_sigmas

_EPOCHS, _BATCH = 100, 16
_ENSEMBLE = 5  # the paper does not state its size; this is DDPM Seg's


def prepare_dataset(setup: Setup, name: str) -> Path:
    return mask_data.prepare_dataset(name, setup.data, setup.get_cache_path("data", "masks"))


def _to_planes(scan: scans.Scan) -> Tensor:
    return torch.from_numpy(scans.to_stack(scan, "axial")[0, 0].astype(np.float32))


def _compute_scores(masks: Sequence[Tensor], truths: Sequence[Tensor]) -> dict[str, list[float]]:
    """One score for each image."""
    pairs = [(mask.numpy(), truth.numpy()) for mask, truth in zip(masks, truths, strict=True)]
    return {metric.__name__: [metric(*pair) for pair in pairs] for metric in (iou, dice)}


def _fit_constant_mask(labels: Sequence[Tensor]) -> Tensor:
    """The input-independent baseline: the mean training mask, at the threshold with the best Dice."""
    masks = torch.stack([*labels]).float()
    mean = masks.mean(0)

    def compute_mean_dice(prediction: Tensor) -> float:
        return float(
            (2 * (masks * prediction).sum((1, 2, 3)) / (masks.sum((1, 2, 3)) + prediction.sum())).mean()
        )

    return max((mean >= level for level in torch.linspace(0, float(mean.max()), 20)), key=compute_mean_dice)


def run_experiment(name: str, setup: Setup) -> dict:
    scale, data = setup.scale[name], prepare_dataset(setup, name)
    cases = [
        (_to_planes(image) / 127.5 - 1, _to_planes(mask) > 0) for image, mask in mask_data.list_cases(data)
    ]
    images, truths = zip(*subsample_evenly(cases, cases[0][1].numel(), scale.pixels), strict=True)
    labels = [_to_planes(scans.read(path)) > 0 for path in sorted((data / "train/labels").iterdir())]

    def train_network(training: Training, task: str, recipe: str, network: str, **options: Any) -> Model:
        options |= {"input": data / "train/images", "target": data / "train/labels", "intensity": "0:255"}
        iterations = training.iterations or math.ceil(_EPOCHS * len(labels) / _BATCH)
        options |= {"network": network, "iterations": iterations}
        options |= {"size": "tiny"} if training.network else {}
        return train_model(setup, training, f"{name}-{task}-{recipe}", task, recipe, **options)[0]

    def predict_masks(
        model: Model, conditions: Sequence[Tensor], samples: int, steps: int | None = None
    ) -> list:
        results, _ = sample_batches(setup, model.sampler_with(steps), conditions, samples)
        return [probabilities.argmax(0, keepdim=True) > 0 for probabilities in results]

    rows = {"fixed": [_fit_constant_mask(labels)] * len(truths)}
    with mock.patch.object(Ddpm, "parameterisation", "v" if scale.ddpm.predicts_v else "noise"):
        ddpm = train_network(scale.ddpm, "segment", "ddpm", scale.network)
        rows["ddpm"] = predict_masks(ddpm, images, _ENSEMBLE, scale.ddpm_steps)
    refiner = train_network(scale.refiner, "refine", "paper", scale.network, steps=scale.heat_levels)
    sigma = torch.tensor([compute_sigmas(refiner.spec.method)[refiner.sampler.call_count]])

    def refine_masks(coarse: Sequence[Tensor], samples: int) -> list:
        return predict_masks(refiner, [torch.cat(pair) for pair in zip(images, coarse, strict=True)], samples)

    # A refiner that has learnt anything restores a true mask better than a threshold does.
    rows["truth blurred"] = [ops.heat(mask[None].float(), sigma)[0] > 0.5 for mask in truths]
    rows["truth refined"] = refine_masks(truths, 1)
    for network in scale.segmenters:
        rows[network] = predict_masks(train_network(scale.segmenter, "segment", "paper", network), images, 1)
        rows[f"{network} refined"] = refine_masks(rows[network], _ENSEMBLE)
    return {row: _compute_scores(predictions, truths) for row, predictions in rows.items()}


def list_jobs() -> dict[str, Callable[[Setup], dict]]:
    return {f"{name}-heat": partial(run_experiment, name) for name in MASK_DATASETS}
