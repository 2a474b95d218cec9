"""Training batches, in two stages: a few random numbers on the host, then the images on the device.

A batch is a function of the seed and the iteration, so neither a restart nor the process count changes it.
"""

import numpy as np
import torch
from torch import Tensor

from fastdiff.config.training import Hyperparameters
from fastdiff.methods.base import Method, TrainingBatch
from fastdiff.tasks.parts.examples import RandomDraws
from fastdiff.training.data.crops import CropLocation, CropTable
from fastdiff.training.data.dataset import Dataset

_SPARE_DRAWS = 24  # random numbers for an example's augmentation, besides one for each input channel
_MAX_MEMORY_FRACTION = 0.4  # of a GPU's free memory, for the training volumes
_UINT32 = 0xFFFFFFFF


def generate_noise(keys: Tensor, like: Tensor) -> Tensor:
    """Standard normal noise shaped as `like`, each example's a function of its 32-bit key alone.

    It hashes a counter with MurmurHash3's finaliser. Having no state, it can be captured and sharded.
    """
    bits = (keys[:, None] + 0x9E3779B9 * torch.arange(like[0].numel(), device=like.device)) & _UINT32
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = ((bits ^ (bits >> shift)) * multiplier) & _UINT32
    return 2**0.5 * torch.erfinv(((bits >> 9) + 0.5) / 2**22 - 1).view(like.shape)


class BatchSource:
    """The volumes are resident on the device if they fit, and the task simulates nothing on the host."""

    def __init__(
        self,
        dataset: Dataset,
        method: Method,
        hyperparameters: Hyperparameters,
        seed: int,
        shard: slice,
        device: torch.device,
    ) -> None:
        self.dataset, self.cropper, self.examples = dataset, dataset.cropper, dataset.cropper.examples
        self.method, self.seed, self.augmentation = method, seed, hyperparameters.augmentation
        self.batch_size, self.shard = hyperparameters.batch_size, shard
        self.targets = [self.examples.list_target_indices(volume.slice_count) for volume in dataset.training]
        self.ends = np.cumsum([*map(len, self.targets)])
        voxels = dataset.cache.voxels
        fits = (
            device.type != "cuda" or voxels.nbytes < _MAX_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
        )
        self.resident_voxels = voxels.to(device) if fits and not self.examples.has_simulation else None

    def _locate_crop(self, uniforms: list[float]) -> CropLocation:
        number = int(self.ends.searchsorted(uniforms[0] * self.ends[-1], "right"))
        volume, targets, size = self.dataset.training[number], self.targets[number], self.dataset.crop_size
        index = targets[int(uniforms[1] * len(targets))]
        row, column = uniforms[2] * volume.height, uniforms[3] * volume.width
        if len(volume.anchors) and uniforms[4] < self.augmentation.foreground_fraction:
            anchor = volume.anchors[int(uniforms[1] * len(volume.anchors))].tolist()
            if anchor[0] in targets:
                index = anchor[0]
                row, column = (
                    anchor[1] + (uniforms[2] - 0.5) * size[0],
                    anchor[2] + (uniforms[3] - 0.5) * size[1],
                )
        return self.cropper.locate(volume, index, int(row), int(column), size)

    def draw_inputs(self, iteration: int) -> list[Tensor]:
        """The arguments of `assemble_batch`, on the CPU. With resident volumes, they hold no image."""
        rng, count = np.random.default_rng([self.seed, iteration]), self.batch_size
        locations = [*map(self._locate_crop, rng.random((count, 5))[self.shard].tolist())]
        draws = rng.uniform(1e-6, 1 - 1e-6, (count, _SPARE_DRAWS + self.examples.layout.slice_channels))
        keys, level_indices = (
            rng.integers(_UINT32, size=count),
            self.method.draw_level_indices(count, iteration, rng),
        )
        table = self.cropper.make_table(locations)
        inputs = [
            *(torch.from_numpy(x[self.shard]) for x in (draws.astype(np.float32), keys, level_indices)),
            *table,
        ]
        if self.resident_voxels is not None:
            return inputs
        planes = self.cropper.gather_planes(self.dataset.cache.voxels, table, self.dataset.crop_size)
        if not self.examples.has_simulation:
            return [*inputs, planes]
        crops = self.cropper.split_batch(self.cropper.to_batch(planes, table), locations)
        simulated = [
            self.examples.simulate(
                crop, self.augmentation, np.random.default_rng([self.seed, iteration, index + 1])
            )
            for crop, index in zip(crops, range(count)[self.shard], strict=True)
        ]
        return [*inputs, planes, torch.from_numpy(np.stack(simulated))]

    def assemble_batch(
        self, uniforms: Tensor, keys: Tensor, level_indices: Tensor, *rest: Tensor
    ) -> TrainingBatch:
        """On the device, without waiting for it."""
        table, images = CropTable(*rest[:3]), rest[3:]
        if self.resident_voxels is not None:
            images = (self.cropper.gather_planes(self.resident_voxels, table, self.dataset.crop_size),)
        batch, draws = self.cropper.to_batch(images[0], table), RandomDraws(uniforms)
        example = self.examples.select_example(batch, images[1] if len(images) > 1 else None)
        if self.augmentation.enabled:
            example = self.examples.augment_example(example, self.augmentation, draws)
        planes = self.examples.flip_planes(torch.cat(example[1:], 1), self.augmentation, draws)
        condition, target, loss_weight = planes.split([x.shape[1] for x in example[1:]], 1)
        return TrainingBatch(condition, target, generate_noise(keys, target), level_indices, loss_weight)
