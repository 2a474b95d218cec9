"""One call of a network as it is benchmarked, and its duration."""

import statistics
import time

import torch
from torch import Tensor, nn

from fastdiff.ops.autotune.spec import BenchmarkSpec
from fastdiff.ops.dispatch import use_backend
from fastdiff.ops.graph import GraphCache
from fastdiff.ops.weight_cache import call_at_level

_WARM_UP_COUNT = 2  # the eager run and the capture
_TIMING_COUNT = 7
_LEVEL = 499


def call_network(net: nn.Module, training: bool, x: Tensor, levels: Tensor | None = None) -> list[Tensor]:
    """The output, then in training each weight's gradient, which is a sum over the samples."""
    with torch.set_grad_enabled(training):
        output = call_at_level(net, x, _LEVEL) if levels is None else net(x, levels)
        gradients = torch.autograd.grad(output.square().sum(), [*net.parameters()]) if training else ()
    return [output.detach(), *gradients]


def time_network(spec: BenchmarkSpec, net: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[float, Tensor]:
    """The median seconds of a call, and its output. On a GPU, the calls are replayed from a graph."""
    graphs, durations = GraphCache(), []
    # A sampling loop is one graph of several calls, which share its launch and its input and output copies.
    call_count = 1 if spec.training or spec.device.type == "cpu" else 5

    def run_calls(*tensors: Tensor) -> Tensor:
        return [call_network(net, spec.training, *tensors)[0] for _ in range(call_count)][-1]

    with use_backend(spec.config), graphs.check_weights_once():
        for _ in range(_WARM_UP_COUNT + _TIMING_COUNT):
            start = time.perf_counter()
            output = graphs.run(run_calls, *inputs, watch=None if spec.training else net)
            output.flatten()[0].item()  # synchronises
            durations.append(time.perf_counter() - start)
    return statistics.median(durations[_WARM_UP_COUNT:]) / call_count, output
