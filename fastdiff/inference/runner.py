"""Running a sampler over batches of slices, without waiting for the device."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from fastdiff.config.prediction import PredictionOptions
from fastdiff.errors import InputError, is_out_of_memory
from fastdiff.inference.sampler import ModelSampler
from fastdiff.inference.transfers import download_tensors, upload_array
from fastdiff.tasks.parts.resizing import Sample, Size
from fastdiff.tasks.parts.slices import Samples

# Pixels in a batch. On a CPU, more only leave the cache. On a GPU, this is 16 slices of 256×256.
_BATCH_PIXELS = {"cpu": 1 << 16, "cuda": 1 << 20}


class NonFiniteResultError(InputError):
    pass


def create_generator(device: torch.device, seed: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def generate_slice_noise(
    shape: Sequence[int], correlation: float, generator: torch.Generator
) -> Iterator[Tensor]:
    """Standard normal noise for one slice after another, as a first-order autoregression."""
    draw = functools.partial(torch.randn, *shape, generator=generator, device=generator.device)
    noise = draw()
    while True:
        yield noise
        noise = draw().mul_(math.sqrt(1 - correlation**2)).add_(noise, alpha=correlation)


class DeviceRunner:
    """The `SliceRunner` of one case."""

    def __init__(
        self,
        sampler: ModelSampler,
        options: PredictionOptions,
        sample_count: int,
        label: str,
        advance: Callable[[float], None],
    ) -> None:
        self.device, self._sampler, self._options = sampler.device, sampler, options
        self._sample_count, self._label, self._advance = sample_count, label, advance
        self._max_batch_size = options.batch_size
        self._checksum = torch.zeros((), device=self.device)  # it is finite if every sample was

    def upload(self, array: np.ndarray) -> Tensor:
        return upload_array(array, self.device)

    def download(self, tensors: Sequence[Tensor], destinations: Sequence[np.ndarray]) -> None:
        checksum, *copies = download_tensors([self._checksum, *tensors])
        if not checksum.isfinite():
            raise NonFiniteResultError(
                f"{self._label}: the model's result is not finite; its weights may be damaged"
            )
        for copy, destination in zip(copies, destinations, strict=True):
            np.copyto(destination, copy.numpy())

    def run_batches(
        self, function: Callable[[slice, Sample], None], indices: range, size: Size, work_fraction: float
    ) -> None:
        if not indices.start:
            self._restart_noise(size)
        default_size = max(1, _BATCH_PIXELS.get(self.device.type, 1 << 18) // math.prod(size))
        start, noises = 0, list[Tensor]()
        while start < len(indices):
            count = min(self._max_batch_size or default_size, len(indices) - start)
            noises += islice(self._noises, max(0, count - len(noises)))
            try:
                function(slice(start, start + count), functools.partial(self._sample, noises[:count]))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if count == 1:
                    raise InputError(
                        f"{self._label}: one slice of {size[0]}×{size[1]} does not fit the memory of "
                        f"{self.device}"
                    ) from error
                self._max_batch_size = count // 2
                continue
            del noises[:count]
            start += count
            self._advance(work_fraction * count / len(indices))

    def _restart_noise(self, size: Size) -> None:
        """The initial noise is drawn slice by slice, so it does not depend on the batch size."""
        initial, self._generator = (create_generator(self.device, self._options.seed + i) for i in range(2))
        shape = self._sample_count, self._sampler.layout.state_channels, *size
        sampler = self._sampler
        correlation = (
            None if sampler.method.is_deterministic(sampler.call_count) else sampler.slice_correlation
        )
        self._noises = iter(()) if correlation is None else generate_slice_noise(shape, correlation, initial)

    def _sample(self, noises: Sequence[Tensor], condition: Tensor) -> Samples:
        initial = torch.stack([*noises], 1).unbind() if noises else [None] * self._sample_count
        samples = self._sampler.draw_samples(condition, initial, self._generator)
        self._checksum += samples.decision.sum()
        return samples
