"""The parts for tasks whose result is an image."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastdiff.config.tasks import ImageConfig, Window
from fastdiff.config.training import Augmentation
from fastdiff.evaluation import ssim
from fastdiff.evaluation.drawing import Panel, make_error_panel, make_image_panel, to_channels_last
from fastdiff.evaluation.metrics import compute_slice_errors, to_decibels, to_unit_range
from fastdiff.methods.preconditioning import average_core_slices
from fastdiff.scans import Axis, Intensity, Scan, from_stack, to_stack
from fastdiff.scans.padding import find_padding
from fastdiff.tasks.parts.examples import (
    GAIN_STD,
    Crop,
    Example,
    ExampleSource,
    RandomDraws,
    apply_gain,
    fit_channel,
    get_loss_weight,
)
from fastdiff.tasks.parts.reconstructor import as_map
from fastdiff.tasks.parts.slices import Samples, SliceBatch
from fastdiff.tasks.parts.slicewise import Decoder
from fastdiff.tasks.parts.validator import Cases, ValidationResult, Validator, choose_display_window

REMOVED_SUFFIX = "_removed"


class ImageExamples(ExampleSource[ImageConfig]):
    """For a target in its input's units, which the network learns as a difference from that input."""

    def select_example(self, batch: SliceBatch, simulated: Tensor | None) -> Example:
        assert batch.target is not None
        return Example(
            batch, batch.to_condition(), batch.target[:, self.target_position], get_loss_weight(batch)
        )

    def augment_example(self, example: Example, augmentation: Augmentation, draws: RandomDraws) -> Example:
        gain = self._expand_to_inputs(GAIN_STD * draws.draw_normal()).exp()
        images = apply_gain(self._augment_slice_order(example.batch.images, draws), gain)
        return example._replace(condition=images.flatten(1, 2), target=apply_gain(example.target, gain[:, 0]))

    def fit_range(self, windows: Sequence[Sequence[Window]], target_minimum: float) -> ImageConfig:
        low = np.median([volume[-1][0] for volume in windows])
        return self.config.replace(non_negative=bool(target_minimum >= low))

    def fit_scaling(self, crops: Sequence[Crop]) -> ImageConfig:
        assert self.layout.target
        rng, inputs, targets = np.random.default_rng(0), [], []
        for crop in crops:
            example = self.make_example(crop, rng)
            valid_mask = example.loss_weight[0, 0] > 0
            inputs.append(average_core_slices(self.layout, example.condition)[0][:, valid_mask])
            targets.append(example.target[0][:, valid_mask])
        base, target = torch.cat(inputs, 1), torch.cat(targets, 1)
        # With windows that start at 0, −1 stands for 0.
        is_blank = (base == -1).all(0)
        keeps_zero = (
            not any(crop.batch.windows[:, :, 0].any() for crop in crops)
            and not (self.config.target_window or (0,))[0]
            and is_blank.float().mean() > 0.01
            and (target[:, is_blank] == -1).float().mean() > 0.99
        )
        channel = fit_channel(self.layout.target, target if self.config.target_window else target - base)
        layout = self.layout.replace(inputs=self._fit_inputs(crops), target=channel)
        return self.config.replace(layout=layout, keeps_zero=bool(keeps_zero))


class ImageDecoder(Decoder):
    dtype, map_suffix = torch.float32, "_std"

    def __init__(self, config: ImageConfig) -> None:
        self.config, self.channel_count = config, config.layout.state_channels

    def get_window(self, batch: SliceBatch) -> tuple[Tensor | float, Tensor | float]:
        return self.config.target_window or (batch.windows[:, :1, 0], batch.windows[:, :1, 1])

    def denormalise(self, batch: SliceBatch, values: Tensor) -> Tensor:
        low, high = self.get_window(batch)
        return (values + 1).mul_((high - low) / 2).add_(low)

    def decode_values(self, batch: SliceBatch, samples: Samples) -> Tensor:
        """The papers clip to the window. Other methods keep bright values, and dark ones if they meet any."""
        config, values = self.config, samples.decision
        if config.clips:
            values = values.clamp(-1, 1)
        elif config.non_negative and config.target_window:
            values = values.clamp(min=-1)
        elif config.non_negative:
            values = values.maximum(torch.where(batch.minimum < self.get_window(batch)[0], -torch.inf, -1))
        return self._clear_blank_pixels(batch, self.denormalise(batch, values))

    def decode_uncertainty(self, batch: SliceBatch, samples: Samples) -> Tensor:
        assert samples.std is not None
        low, high = self.get_window(batch)
        return self._clear_blank_pixels(batch, samples.std * ((high - low) / 2))

    def _clear_blank_pixels(self, batch: SliceBatch, values: Tensor) -> Tensor:
        if not self.config.keeps_zero:
            return values
        low, high = batch.windows[:, None].unbind(-3)
        is_zero = batch.images[:, self.config.layout.core] == -low * (2 / (high - low)) - 1
        return values.masked_fill_(is_zero.flatten(1, 2).all(1, keepdim=True), 0)

    def get_background(self, windows: Sequence[Window]) -> float:
        return (self.config.target_window or windows[0])[0]


class ImageValidator(Validator):
    metric, score_format, min_gain = "PSNR", "{:.2f} dB", 0.05

    def __init__(self, examples: ExampleSource[ImageConfig], baseline_name: str = "input") -> None:
        super().__init__(examples)
        assert self.layout.target
        self.config, self.decoder, self.baseline_name = (
            examples.config,
            ImageDecoder(examples.config),
            baseline_name,
        )
        self.target = self.layout.target

    def decode_result(self, example: Example, samples: Samples) -> np.ndarray:
        return self.decoder.decode_values(example.batch, samples)[0].numpy()

    def decode_truth(self, example: Example) -> np.ndarray:
        return self.decoder.denormalise(example.batch, example.target)[0].numpy()

    def decode_baseline(self, example: Example) -> np.ndarray | None:
        first = average_core_slices(self.layout, example.condition)[:, : self.layout.inputs[0].channel_count]
        if first.shape != example.target.shape:
            return None
        return self.decoder.denormalise(example.batch, first)[0].numpy()

    def _to_unit_range(self, item: ValidationResult) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        low, high = map(float, self.decoder.get_window(item.example.batch))
        is_fixed = Intensity.parse(self.target.intensity).bounds is not None
        result, truth = (
            to_unit_range(values, (low, high), clip=is_fixed) for values in (item.result, item.truth)
        )
        return result, truth, item.valid_mask

    def score(self, cases: Cases) -> float:
        errors = (
            np.concatenate([compute_slice_errors(*self._to_unit_range(x)) for x in case]) for case in cases
        )
        return float(np.mean([*map(to_decibels, errors)]))

    def compute_metrics(self, cases: Cases) -> dict[str, float]:
        values = [ssim(*self._to_unit_range(x)) for case in cases for x in case if x.valid_mask.any()]
        return {"PSNR": self.score(cases), "SSIM": float(np.mean(values or [0]))}

    def make_panels(self, result: ValidationResult) -> list[Panel]:
        actual, truth = to_channels_last(result.result), to_channels_last(result.truth)
        window, baseline = choose_display_window(truth, self.target), self.decode_baseline(result.example)
        if self.config.target_window or baseline is None:
            panels = self._make_input_panels(result.example)
        else:
            panels = [make_image_panel("input", to_channels_last(baseline), window)]
        panels += [make_image_panel("result", actual, window), make_image_panel("truth", truth, window)]
        return [*panels, make_error_panel(actual, truth, window, valid_mask=result.valid_mask[0])]


def find_padding_stack(source: Scan, axis: Axis) -> np.ndarray | None:
    """The padding of `source`, ordered as `to_stack` orders its voxels."""
    if (mask := find_padding(source)) is None:
        return None
    return to_stack(source.with_data(mask.reshape(source.shape)), axis).view(bool)


def assemble_in_source_units(source: Scan, result: np.ndarray, axis: Axis) -> Scan:
    """A stack on the grid of `source`, within its storage range and with its padding restored."""
    if source.storage_range:
        result.clip(*source.storage_range, out=result)
    if (padding := find_padding_stack(source, axis)) is not None:
        np.copyto(result, to_stack(source, axis), where=padding)
    return from_stack(result, source, axis)


def compute_removed(source: Scan, result: Scan) -> Scan:
    return as_map(source.with_data(source.data - result.data))
