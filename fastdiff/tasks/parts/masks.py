"""The parts for tasks whose result is a mask."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastdiff.config.layout import Channel, Layout
from fastdiff.config.tasks import TaskConfig, Window
from fastdiff.config.training import Augmentation
from fastdiff.diffusion.heat import with_background
from fastdiff.evaluation.drawing import Panel, assign_label_colours, make_mask_panels
from fastdiff.evaluation.overlap import compute_mean_dice
from fastdiff.methods.preconditioning import extract_detail
from fastdiff.scans import Scan, from_stack
from fastdiff.scans.pairing import Sources
from fastdiff.tasks.parts.examples import Crop, Example, ExampleSource, RandomDraws, get_loss_weight
from fastdiff.tasks.parts.positions import POSITION_LIMIT, has_separated_labels
from fastdiff.tasks.parts.slices import Samples, SliceBatch, encode_labels
from fastdiff.tasks.parts.slicewise import Decoder, SlicewiseReconstructor
from fastdiff.tasks.parts.validator import Cases, ValidationResult, Validator

# A vessel's contrast is a few hundredths of its image's std, which a network is slow to find. So detail is
# raised to this fraction of the std, but not so far that a clean image's edges dominate.
_DETAIL_FRACTION = 0.5
_MAX_DETAIL_GAIN = 16.0
_POSITION_SHIFT_STD, _POSITION_STRETCH_STD = 0.05, 0.1  # in training, as no two bodies have one shape


def _fit_detail_gain(channel: Channel, details: Tensor) -> Channel:
    gain = _DETAIL_FRACTION * channel.std / max(float(details.mean()), 1e-9)
    return channel.replace(detail_gain=min(max(gain, 1.0), _MAX_DETAIL_GAIN))


class MaskExamples(ExampleSource[TaskConfig]):
    def encode_target(self, batch: SliceBatch) -> Tensor:
        assert batch.target is not None
        return encode_labels(batch.target[:, self.target_position], self.layout.labels) * get_loss_weight(
            batch
        )

    def select_example(self, batch: SliceBatch, simulated: Tensor | None) -> Example:
        """`simulated` is a coarse mask, which ends the condition."""
        condition = batch.to_condition(*([] if simulated is None else [simulated]))
        return Example(batch, condition, self.encode_target(batch), get_loss_weight(batch))

    def augment_example(self, example: Example, augmentation: Augmentation, draws: RandomDraws) -> Example:
        batch = example.batch._replace(images=self._augment_inputs(example.batch.images, augmentation, draws))
        if batch.positions is not None:
            shift, stretch = (
                _POSITION_SHIFT_STD * draws.draw_normal(2),
                _POSITION_STRETCH_STD * draws.draw_normal(2),
            )
            batch = batch._replace(positions=(batch.positions - shift) / stretch.exp())
        return example._replace(
            condition=batch.to_condition(example.condition[:, self.layout.context_channels :])
        )

    def flip_planes(self, planes: Tensor, augmentation: Augmentation, draws: RandomDraws) -> Tensor:
        """With several labels, a flip could exchange left and right."""
        is_sided = augmentation.enabled and len(self.layout.labels) > 2
        return planes if is_sided else super().flip_planes(planes, augmentation, draws)

    def fit_scaling(self, crops: Sequence[Crop]) -> TaskConfig:
        batches, layout = [crop.batch for crop in crops], self.layout
        details = torch.stack([extract_detail(batch.images[:, 0]).abs().mean((0, 2, 3)) for batch in batches])
        inputs = map(_fit_detail_gain, self._fit_inputs(crops), details.split(layout.input_channel_counts, 1))
        has_positions = layout.context.positions and has_separated_labels(
            (
                batch.positions[0].clamp(-POSITION_LIMIT, POSITION_LIMIT).numpy(),
                self.encode_target(batch)[0].numpy(),
            )
            for batch in batches
            if batch.positions is not None
        )
        context = layout.context.replace(positions=has_positions)
        return self.config.replace(layout=layout.replace(inputs=tuple(inputs), context=context))


class MaskDecoder(Decoder):
    """Its values are indices into the labels."""

    channel_count, map_suffix = 1, "_probability"

    def __init__(self, layout: Layout) -> None:
        self.dtype = torch.uint8 if len(layout.labels) <= 256 else torch.int32

    def decode_scores(self, scores: Tensor) -> Tensor:
        return scores.max(1, keepdim=True).indices.to(self.dtype)

    def decode_values(self, batch: SliceBatch, samples: Samples) -> Tensor:
        return self.decode_scores(samples.decision)

    def decode_uncertainty(self, batch: SliceBatch, samples: Samples) -> Tensor:
        return (1 - samples.mean[:, :1]).clamp(0, 1)

    def get_background(self, windows: Sequence[Window]) -> float:
        return 0


class MaskValidator(Validator):
    metric, score_format, min_gain = "Dice", "{:.3f}", 0.002

    def _decode_scores(self, scores: Tensor) -> np.ndarray:
        return MaskDecoder(self.layout).decode_scores(scores)[0].numpy()

    def decode_result(self, example: Example, samples: Samples) -> np.ndarray:
        return self._decode_scores(samples.decision)

    def decode_truth(self, example: Example) -> np.ndarray:
        return self._decode_scores(with_background(example.target))

    def decode_baseline(self, example: Example) -> np.ndarray | None:
        coarse = example.condition[:, self.layout.context_channels :]
        return self._decode_scores(with_background(coarse)) if coarse.numel() else None

    def score(self, cases: Cases) -> float:
        def compute_dice(case: Sequence[ValidationResult]) -> float:
            result = np.concatenate([item.result[item.valid_mask] for item in case])
            return compute_mean_dice(
                result, np.concatenate([item.truth[item.valid_mask] for item in case]), 0
            )

        return float(np.mean([*map(compute_dice, cases)]))

    def rank_for_preview(self, result: ValidationResult) -> float:
        return float(np.count_nonzero(result.truth))

    def make_panels(self, result: ValidationResult) -> list[Panel]:
        labels = np.array([0, *self.layout.labels[1:]])
        masks = {
            "coarse": self.decode_baseline(result.example),
            "result": result.result,
            "truth": result.truth,
        }
        planes = {name: labels[x * result.valid_mask][0] for name, x in masks.items() if x is not None}
        image, colours = (
            self._get_input_planes(result.example)[0],
            assign_label_colours(self.layout.labels[1:]),
        )
        return self._make_input_panels(result.example) + make_mask_panels(planes, colours, image)


class MaskReconstructor(SlicewiseReconstructor[TaskConfig]):
    def locate_results(self, cases: Mapping[str, Sources], out: Path, task_name: str) -> Mapping[str, Path]:
        return {}  # a BIDS name would state the input's contrast

    def assemble_result(self, source: Scan, result: np.ndarray) -> Scan:
        labels = self.layout.labels
        dtype = np.result_type(np.min_scalar_type(labels[0]), np.min_scalar_type(labels[-1]))
        return replace(
            from_stack(np.array(labels, dtype)[result], source, self.config.axis, mask=True), padding=None
        )
