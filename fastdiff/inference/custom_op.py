"""A sampler as one custom op, so that `torch.compile` calls the CPU engine and does not trace past it."""

import itertools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

Sample = Callable[[Tensor, Tensor | None], Tensor]

_samplers: weakref.WeakValueDictionary[int, Sample] = weakref.WeakValueDictionary()
_handles = itertools.count()


def register_sampler(sampler: Sample) -> Tensor:
    """A handle for `run_sampler`. As a tensor it is a graph input, so one graph serves every sampler."""
    _samplers[handle := next(_handles)] = sampler
    return torch.tensor(handle, device="cpu")


# The tag keeps two calls with the same inputs apart, since each may draw noise.
@torch.library.custom_op("fastdiff::sample", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def run_sampler(handle: Tensor, condition: Tensor, noise: Tensor | None, channels: int) -> Tensor:
    return _samplers[int(handle)](condition, noise).clone(memory_format=torch.contiguous_format)


@run_sampler.register_fake
def _(handle: Tensor, condition: Tensor, noise: Tensor | None, channels: int) -> Tensor:
    return condition.new_empty((condition.shape[0], channels, *condition.shape[2:]), dtype=torch.float32)
