"""Reconstruction slice by slice. A volume goes to the device in slabs, and each is copied back once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdiff.config.layout import Layout
from fastdiff.config.tasks import TaskConfig, Window
from fastdiff.scans import Intensity, Scan, from_stack, to_stack
from fastdiff.scans.case import Alignment, Case
from fastdiff.scans.padding import fill_padding
from fastdiff.scans.pairing import Sources
from fastdiff.tasks.parts.contrast import compute_matched_window, measure_contrast
from fastdiff.tasks.parts.examples import ConfigT
from fastdiff.tasks.parts.positions import BodyMoments, compute_positions, measure_body
from fastdiff.tasks.parts.reconstructor import Reconstruction, Reconstructor, SliceRunner, as_map
from fastdiff.tasks.parts.resizing import (
    Sample,
    Size,
    compute_working_size,
    get_known_spacing,
    sample_as_official,
    sample_resized,
)
from fastdiff.tasks.parts.roles import COARSE
from fastdiff.tasks.parts.slices import (
    Samples,
    SliceBatch,
    clamp_slice_indices,
    encode_labels,
    normalise_values,
    to_image_stack,
)

_SLAB_PIXELS = {"cpu": 1 << 21, "cuda": 1 << 25}  # on a CPU, a larger slab only leaves the cache


class Decoder(ABC):
    """From samples to a result's values."""

    dtype: torch.dtype
    channel_count: int
    map_suffix: str  # of the uncertainty map

    @abstractmethod
    def decode_values(self, batch: SliceBatch, samples: Samples) -> Tensor: ...

    @abstractmethod
    def decode_uncertainty(self, batch: SliceBatch, samples: Samples) -> Tensor: ...

    @abstractmethod
    def get_background(self, windows: Sequence[Window]) -> float:
        """The value where an input is missing."""


class VolumeStatistics(NamedTuple):
    windows: Sequence[Window]  # of each input channel
    minimum: float  # of the first input
    body: BodyMoments


def measure_volume(layout: Layout, inputs: Sequence[np.ndarray]) -> VolumeStatistics:
    """From each input's whole (S, C, H, W) volume."""
    windows = []
    for channel, volume in zip(layout.inputs, inputs, strict=True):
        if channel.reference and (contrast := measure_contrast(volume, has_polarity=False)):
            window = compute_matched_window(contrast, channel.reference)
        else:
            window = Intensity.parse(channel.intensity).compute_window(volume)
        windows += [window] * channel.channel_count
    body = measure_body(inputs[0]) if layout.context.positions else BodyMoments()
    return VolumeStatistics(windows, float(inputs[0].min()), body)


@dataclass(frozen=True)
class SlabPredictor:
    layout: Layout
    decoder: Decoder
    has_uncertainty: bool = False
    limit_indices: Callable[[np.ndarray, int], np.ndarray] = clamp_slice_indices
    sample_at: Callable[[Sample, Tensor, Size], Samples] = sample_resized

    def get_slice_indices(self, indices: range, slice_count: int) -> np.ndarray:
        return self.limit_indices(np.add.outer(indices, self.layout.offsets), slice_count)

    def predict_volume(
        self, runner: SliceRunner, volume: Tensor, statistics: VolumeStatistics, work_fraction: float
    ) -> Tensor:
        """The result for every slice of (S, C, H, W), which is on the device and in physical units."""
        indices, size = range(len(volume)), (volume.shape[2], volume.shape[3])
        slice_indices = self.get_slice_indices(indices, len(volume))
        return self.predict_slab(
            runner, volume, None, statistics, indices, slice_indices, size, work_fraction
        )[0]

    def predict_slab(
        self,
        runner: SliceRunner,
        slab: Tensor,
        coarse: Tensor | None,
        statistics: VolumeStatistics,
        indices: range,
        slice_indices: np.ndarray,
        size: Size,
        work_fraction: float,
    ) -> list[Tensor]:
        """The result for the volume's slices `indices`, and any uncertainty, on the device.

        `slice_indices` gives each condition's slices in `slab`. `coarse` has one slice for each result. The
        network sees slices at `size`.
        """
        height, width = slab.shape[2:]
        constants = np.array(
            [statistics.minimum, *statistics.body, *np.ravel(statistics.windows)], np.float32
        )
        minimum, body, windows = runner.upload(constants).split([1, 4, len(constants) - 5])
        windows, positions = windows.view(1, -1, 2, 1, 1), None
        if self.layout.context.positions:
            positions = compute_positions(
                body[None], *(torch.arange(n, device=slab.device) for n in (height, width))
            )
        images, rows = normalise_values(slab.float(), windows).contiguous(), runner.upload(slice_indices)
        shape = len(indices), self.decoder.channel_count, height, width
        outputs = [images.new_empty(shape, dtype=self.decoder.dtype)]
        outputs += [images.new_empty(shape)] if self.has_uncertainty else []

        def predict_batch(part: slice, sample: Sample) -> None:
            selected = _select_slices(images, slice_indices[part], rows[part])
            batch = SliceBatch(windows, minimum.view(1, 1, 1, 1), positions, selected)
            extra = [] if coarse is None else [encode_labels(coarse[part], self.layout.labels)]
            samples = self.sample_at(sample, batch.to_condition(*extra), size)
            outputs[0][part] = self.decoder.decode_values(batch, samples)
            if self.has_uncertainty:
                outputs[1][part] = self.decoder.decode_uncertainty(batch, samples)

        runner.run_batches(predict_batch, indices, size, work_fraction)
        return outputs


class SlicewiseReconstructor(Reconstructor[ConfigT]):
    """Each slice of the result comes from one condition."""

    def __init__(
        self,
        config: ConfigT,
        decoder: Decoder,
        sample_count: int,
        map_suffixes: Mapping[str, bool] | None = None,
        sample_at: Callable[[Sample, Tensor, Size], Samples] = sample_resized,
    ) -> None:
        super().__init__(config, {decoder.map_suffix: sample_count > 1, **(map_suffixes or {})})
        self.decoder = decoder
        self.predictor = SlabPredictor(
            self.layout,
            decoder,
            sample_count > 1,
            sample_at=sample_as_official if config.slice_size else sample_at,
        )

    @abstractmethod
    def assemble_result(self, source: Scan, result: np.ndarray) -> Scan:
        """The decoded stack as a scan in the geometry of `source`."""

    def assemble_map(self, source: Scan, values: np.ndarray) -> Scan:
        return as_map(from_stack(values, source, self.config.axis))

    def load(self, sources: Sources, alignment: Alignment) -> Case:
        case, config = super().load(sources, alignment), self.config
        if case.coverage_mask is not None:
            case.notes[-1] += ", so the result is blank there"
        if _get_working_size(config, case.grid) != to_stack(case.grid, config.axis).shape[3:]:
            if side := config.slice_size:
                case.notes.append(f"the network saw it at its own slice size, {side}×{side}")
            elif config.pixel_size:
                size = "{:.3g}×{:.3g} mm".format(*config.pixel_size)
                case.notes.append(f"the network saw it at its own pixel size, {size}")
        return case

    def reconstruct(self, case: Case, runner: SliceRunner) -> Reconstruction:
        axis, size = self.config.axis, _get_working_size(self.config, case.grid)
        stacks = [to_image_stack(fill_padding(case.scans[role]), axis) for role in self.input_roles]
        coarse = to_stack(case.scans[COARSE], axis) if COARSE in case.scans else None
        coverage = case.stack_mask(case.coverage_mask, axis)
        volume_count, slice_count, _, height, width = stacks[0].shape
        count = slice_count - self.layout.core_slice_count + 1
        shape = volume_count, count, self.decoder.channel_count, height, width
        outputs = [np.empty(shape, torch.empty(0, dtype=self.decoder.dtype, device="cpu").numpy().dtype)]
        outputs += [np.empty(shape, np.float32)] if self.predictor.has_uncertainty else []
        step = max(_SLAB_PIXELS.get(runner.device.type, _SLAB_PIXELS["cpu"]) // (height * width), 8)

        for time in range(volume_count):
            inputs = [stack[time] for stack in stacks]
            statistics = measure_volume(self.layout, inputs)
            for start in range(0, count, step):
                indices = range(start, min(start + step, count))
                part, rows = (
                    slice(start, indices.stop),
                    self.predictor.get_slice_indices(indices, slice_count),
                )
                slabs = [runner.upload(volume[rows.min() : rows.max() + 1]).float() for volume in inputs]
                results = self.predictor.predict_slab(
                    runner,
                    torch.cat(slabs, 1) if len(slabs) > 1 else slabs[0],
                    None if coarse is None else runner.upload(coarse[time, part]).int(),
                    statistics,
                    indices,
                    rows - rows.min(),
                    size,
                    len(indices) / (count * volume_count),
                )
                runner.download(results, [output[time, part] for output in outputs])
            if coverage is not None:
                for output, value in zip(
                    outputs, (self.decoder.get_background(statistics.windows), 0), strict=False
                ):
                    np.copyto(output[time], value, "unsafe", where=~coverage[time, :count])

        maps = {self.decoder.map_suffix: self.assemble_map(case.grid, outputs[1])} if len(outputs) > 1 else {}
        return Reconstruction(self.assemble_result(case.grid, outputs[0]), maps)


def _select_slices(images: Tensor, indices: np.ndarray, device_indices: Tensor) -> Tensor:
    """images[indices]. It is a view for one slice and its neighbours, and for a 2-D image."""
    if len(images) == 1:
        return images.expand(*indices.shape, -1, -1, -1)
    if (np.diff(indices.ravel()) == 1).all():
        return images[indices.min() : indices.max() + 1].unflatten(0, indices.shape)
    return images.index_select(0, device_indices.flatten()).unflatten(0, indices.shape)


def _get_working_size(config: TaskConfig, grid: Scan) -> Size:
    if config.slice_size:
        return config.slice_size, config.slice_size
    size, spacing = to_stack(grid, config.axis).shape[3:], get_known_spacing(grid, config.axis)
    return compute_working_size(grid.label, size, spacing, config.pixel_size)
