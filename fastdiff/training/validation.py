"""Scoring a model on held-out slices, beside the score of its own input."""

from collections.abc import Callable

import numpy as np
import torch

from fastdiff.evaluation.drawing import Panel
from fastdiff.inference.model import Model
from fastdiff.inference.sampler import ModelSampler
from fastdiff.methods import Method
from fastdiff.tasks.parts.examples import Example
from fastdiff.tasks.parts.slices import Samples
from fastdiff.tasks.parts.validator import Cases, ValidationResult, Validator
from fastdiff.training.data.dataset import Dataset

_PIXEL_COUNT = 16 * 256 * 256  # enough to rank checkpoints, and few enough to take little of a short run
_SIDE = 512
_MAX_FULL_SIZE_CHANNELS = 16
_MAX_CASE_COUNT = 16  # that get a slice each, however large it is


def sample_example(sampler: ModelSampler, example: Example, generator: torch.Generator) -> Samples:
    """One sample, on the CPU."""
    decision = sampler(example.condition, generator=generator)
    return Samples(decision, decision, None)


class Validation:
    def __init__(self, dataset: Dataset, validator: Validator, method: Method) -> None:
        self.validator, self.method = validator, method
        self.is_blank = not any(len(volume.anchors) for volume in dataset.validation)
        # Each label is a channel, so slices of many labels are cropped smaller.
        side = _SIDE if method.layout.state_channels <= _MAX_FULL_SIZE_CHANNELS else _SIDE // 2
        fraction, rng = method.validation_fraction * (side / _SIDE) ** 2, np.random.default_rng(0)
        min_count = min(len(dataset.validation), max(round(fraction * _MAX_CASE_COUNT), 1))
        self.cases: list[list[Example]] = []
        self._centralities = []  # of each example: (not at an end of its volume, −distance from its middle)
        for crops in dataset.sample_crops(
            dataset.validation, round(fraction * _PIXEL_COUNT), side, min_count
        ):
            self.cases.append([])
            for crop in crops:
                self.cases[-1] += (examples := validator.make_examples(crop, rng))
                index, count = crop.target_index, crop.slice_count
                self._centralities += [(0 < index < count - 1, -abs((index + 0.5) / count - 0.5))] * len(
                    examples
                )
        self._truths = [[*map(validator.decode_truth, case)] for case in self.cases]
        has_baseline = validator.decode_baseline(self.cases[0][0]) is not None
        self.baseline = (
            validator.score(self._collect_results(validator.decode_baseline)) if has_baseline else None
        )

    def _collect_results(self, predict: Callable[[Example], np.ndarray | None]) -> Cases:
        return [
            [
                ValidationResult(x, np.asarray(predict(x)), truth)
                for x, truth in zip(case, truths, strict=True)
            ]
            for case, truths in zip(self.cases, self._truths, strict=True)
        ]

    def predict(self, model: Model, steps: int | None) -> Cases:
        sampler, generator = model.sampler_with(steps), torch.Generator().manual_seed(0)
        return self._collect_results(
            lambda x: self.validator.decode_result(x, sample_example(sampler, x, generator))
        )

    def score(self, model: Model, steps: int | None = None) -> tuple[float, Cases]:
        results = self.predict(model, steps or self.method.get_validation_steps(model.spec.steps))
        return self.validator.score(results), results

    def compute_metrics(self, model: Model) -> dict[str, float]:
        """At the model's default steps."""
        return self.validator.compute_metrics(self.predict(model, None))

    def make_preview(self, cases: Cases) -> list[Panel]:
        results = [result for case in cases for result in case]
        ranks = [
            (is_inner, self.validator.rank_for_preview(result), centrality)
            for result, (is_inner, centrality) in zip(results, self._centralities, strict=True)
        ]
        return self.validator.make_panels(results[ranks.index(max(ranks))])

    def format_score(self, score: float) -> str:
        template, name = self.validator.score_format, self.validator.baseline_name
        text = f"validation {self.validator.metric} {template.format(score)}"
        if self.baseline is None:
            return text
        remark = "" if score > self.baseline else f": the model is still behind its {name}"
        return f"{text} ({name} {template.format(self.baseline)}){remark}"
