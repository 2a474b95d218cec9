"""The cached volumes of a run, split into training and validation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastdiff.errors import InputError
from fastdiff.tasks.parts.examples import Crop
from fastdiff.tasks.parts.resizing import Size
from fastdiff.training.data.cache import CachedVolume, VolumeCache
from fastdiff.training.data.crops import CropLocation, Cropper


@dataclass(frozen=True)
class Dataset:
    cache: VolumeCache
    cropper: Cropper
    training: list[CachedVolume]
    validation: list[CachedVolume]
    crop_size: Size  # of a training example

    def _list_centres(self, volume: CachedVolume) -> list[tuple[int, ...]]:
        """(slice, row, column) of the foreground's centre in each possible target slice that has any."""
        targets, centres = self.cropper.examples.list_target_indices(volume.slice_count), []
        for index in targets:
            if len(anchors := volume.anchors[volume.anchors[:, 0] == index]):
                centres.append((index, *anchors[len(anchors) // 2, 1:].tolist()))
        return centres or [(index, volume.height // 2, volume.width // 2) for index in targets]

    def sample_crops(
        self, volumes: Sequence[CachedVolume], pixel_count: int, side: int, min_count: int = 1
    ) -> list[list[Crop]]:
        """Evenly spread slices with foreground, cropped to `side`, of about `pixel_count` in all."""
        centres = [(number, *centre) for number, x in enumerate(volumes) for centre in self._list_centres(x)]
        area = np.mean([min(side, volume.height) * min(side, volume.width) for volume in volumes])
        count = min(len(centres), max(min_count, round(pixel_count / area)))
        crops: dict[int, list[Crop]] = {}
        for i in range(count):
            number, index, row, column = centres[(2 * i + 1) * len(centres) // (2 * count)]
            volume = volumes[number]
            size = self.cropper.examples.adjust_crop_size(min(side, volume.height), min(side, volume.width))
            crop = self.cropper.read_crop(
                self.cache.voxels, self.cropper.locate(volume, index, row, column, size), size
            )
            if crop.batch.valid_mask is not None and crop.batch.valid_mask.any():
                crops.setdefault(number, []).append(crop)
        if not crops:
            raise InputError("region: expected valid voxels in the training and validation slices, got none")
        return list(crops.values())

    def iterate_slices(self, volume: CachedVolume) -> Iterator[Crop]:
        for index in range(volume.slice_count):
            location = CropLocation(volume, index, 0, 0)
            yield self.cropper.read_crop(self.cache.voxels, location, (volume.height, volume.width))
