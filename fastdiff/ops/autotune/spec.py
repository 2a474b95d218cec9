"""The inputs and the result of one candidate's benchmark. All are picklable, for a child process."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from fastdiff.ops.dispatch import BackendConfig

Size = tuple[int, int, int]  # batch, height, width
# (net, dtype, training) to another implementation of the same network
Baseline = Callable[[nn.Module, torch.dtype, bool], nn.Module]


class NetworkSpec(NamedTuple):
    """How another process constructs a network of this architecture. Its repr is part of the cache key."""

    network_class: Callable[..., nn.Module]
    arguments: tuple[object, ...]
    channel_count: int  # of its input


def get_network_spec(net: object) -> NetworkSpec | None:
    """Of a network that is written over the ops and has no other state. A subclass may be neither."""
    spec = getattr(net, "network_spec", None)
    return spec if isinstance(spec, NetworkSpec) and spec.network_class is type(net) else None


class BenchmarkSpec(NamedTuple):
    network: NetworkSpec
    device: torch.device
    size: Size
    training: bool
    config: BackendConfig = BackendConfig()
    baseline: Baseline | None = None  # is timed in the precision of `config`, without validation


class BenchmarkResult(NamedTuple):
    seconds: float | None = None  # of a call, or of a forward and backward pass
    error: float | None = None  # the output's root mean square error, relative to that of float32's output
    failure_reason: str | None = None
    is_permanent: bool = True  # False: another job may have caused the failure, as by filling GPU memory
    has_run: bool = False  # far enough for its values to be compared
