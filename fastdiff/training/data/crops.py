"""Gathering crops from the cache's voxels. These tensor ops run on the CPU, or on a GPU that holds them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdiff.tasks.parts.examples import Crop, ExampleSource
from fastdiff.tasks.parts.positions import compute_positions
from fastdiff.tasks.parts.resizing import Size
from fastdiff.tasks.parts.slices import SliceBatch, normalise_values
from fastdiff.training.data.cache import CachedVolume


class CropLocation(NamedTuple):
    volume: CachedVolume
    slice_index: int  # of the target
    top: int
    left: int


class CropTable(NamedTuple):
    """A row for each crop."""

    slice_offsets: Tensor  # in the cache, of each slice to read
    geometry: Tensor  # top, left, the volume's height, width and channel count, and whether it has a mask
    statistics: Tensor  # the minimum, the four body moments, then each image channel's window


def _reflect_indices(start: Tensor, count: int, length: Tensor) -> Tensor:
    indices = (start + torch.arange(count, device=start.device)) % (2 * length)
    return indices.minimum(2 * length - 1 - indices)


@dataclass(frozen=True)
class Cropper:
    examples: ExampleSource
    target_channels: int  # that are stored: 0 if there is no target
    has_coarse: bool  # a coarse mask is stored

    def locate(self, volume: CachedVolume, index: int, row: int, column: int, size: Size) -> CropLocation:
        """The crop of `size` whose centre is nearest to (`row`, `column`)."""
        top = max(min(row - size[0] // 2, volume.height - size[0]), 0)
        left = max(min(column - size[1] // 2, volume.width - size[1]), 0)
        return CropLocation(volume, index, top - top % self.examples.row_alignment, left)

    def _get_slice_indices(self, locations: Sequence[CropLocation]) -> np.ndarray:
        indices, counts = np.array([(x.slice_index, x.volume.slice_count) for x in locations]).T[..., None]
        return self.examples.get_slice_indices(indices, counts)

    def make_table(self, locations: Sequence[CropLocation]) -> CropTable:
        volumes = [location.volume for location in locations]
        offsets, sizes = np.array([(volume.offset, volume.slice_size) for volume in volumes]).T[..., None]
        geometry = [
            (top, left, v.height, v.width, v.channel_count, v.has_valid_mask) for v, _, top, left in locations
        ]
        counts = [channel.channel_count for channel in self.examples.layout.channels][
            : len(volumes[0].windows)
        ]
        windows = np.repeat([volume.windows for volume in volumes], counts, 1).reshape(len(volumes), -1)
        statistics = np.concatenate([[(v.minimum, *v.body) for v in volumes], windows], 1, dtype=np.float32)
        arrays = offsets + sizes * self._get_slice_indices(locations), np.array(geometry), statistics
        return CropTable(*map(torch.from_numpy, arrays))

    def gather_planes(self, voxels: Tensor, table: CropTable, size: Size) -> Tensor:
        """(N, slices, channels, H, W). A volume that is smaller than `size` is mirrored to fill it."""
        top, left, height, width, stored_count, _ = table.geometry[..., None].unbind(1)
        count = self.examples.layout.slice_channels + self.target_channels + self.has_coarse + 1
        channels = torch.arange(count, device=voxels.device).minimum(stored_count - 1) * width
        rows = _reflect_indices(top, size[0], height) * (stored_count * width)
        pixels = rows[:, :, None] + _reflect_indices(left, size[1], width)[:, None]
        starts = table.slice_offsets[:, :, None] + channels[:, None]
        return voxels.take(starts[..., None, None] + pixels[:, None, None])

    def to_batch(self, planes: Tensor, table: CropTable) -> SliceBatch:
        layout, position = self.examples.layout, self.examples.target_position
        top, left, height, width, _, has_valid_mask = table.geometry[..., None].unbind(1)
        rows = top + torch.arange(planes.shape[3], device=planes.device)
        columns = left + torch.arange(planes.shape[4], device=planes.device)
        is_inside = (rows < height)[:, :, None] & (columns < width)[:, None]
        is_valid = (planes[:, :, -1:] != 0) | (has_valid_mask == 0).view(-1, 1, 1, 1, 1)
        slice_masks = is_valid & is_inside[:, None, None]
        minimum, body, windows = table.statistics.tensor_split([1, 5], 1)
        windows = windows.unflatten(1, (-1, 2, 1, 1))
        images = normalise_values(planes[:, :, : windows.shape[1]], windows[:, None])
        inputs, stop = layout.slice_channels, layout.slice_channels + self.target_channels
        return SliceBatch(
            windows[:, :inputs],
            minimum[..., None, None],
            compute_positions(body, rows, columns) if layout.context.positions else None,
            images[:, :, :inputs],
            coarse=planes[:, position, stop : stop + 1] if self.has_coarse else None,
            target=(planes if layout.labels else images)[:, :, inputs:stop] if self.target_channels else None,
            valid_mask=slice_masks[:, position],
            slice_masks=slice_masks,
        )

    def split_batch(self, batch: SliceBatch, locations: Sequence[CropLocation]) -> list[Crop]:
        return [
            Crop(batch.select(i), slices, index, volume.slice_count, (top, left), volume.acquisition)
            for i, ((volume, index, top, left), slices) in enumerate(
                zip(locations, self._get_slice_indices(locations), strict=True)
            )
        ]

    def read_crop(self, voxels: Tensor, location: CropLocation, size: Size) -> Crop:
        table = self.make_table([location])
        return self.split_batch(self.to_batch(self.gather_planes(voxels, table, size), table), [location])[0]
