"""The samplers' base class, which decides on gradient recording and CUDA graph capture."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdiff import ops

Net = Callable[..., Any]  # net(x, level)


class BaseSampler(nn.Module):
    """A loop of calls net(cat([condition, x], 1), level)."""

    def __init__(self, net: Net, graph: bool | None = None) -> None:
        super().__init__()
        self.net = net
        # A graph of anything else could fail to capture, or miss a change of its attributes.
        self.graph = ops.get_network_spec(net) is not None if graph is None else graph
        self.plan: ops.Plan | None = None  # without one, the caller's `ops.using` holds
        self.min_fp8_level = 0  # in precision fp8, the calls below it are made in fp16
        self._graphs = ops.GraphCache()

    def join(self, condition: Tensor, x: Tensor) -> Tensor:
        return torch.cat([condition, x.to(condition.dtype)], 1)

    def compute_output(self, keywords: Mapping[str, Any], x: Tensor, level: Tensor) -> Tensor:
        return self.net(x, level, **keywords)

    def call_net(
        self, condition: Tensor, x: Tensor, level: int, keywords: Mapping[str, Any] | None = None
    ) -> Tensor:
        net, joined = partial(self.compute_output, keywords or {}), self.join(condition, x)
        if level >= self.min_fp8_level or torch.compiler.is_compiling():
            return ops.call_at_level(net, joined, level)
        with ops.disable_fp8():
            return ops.call_at_level(net, joined, level)

    def run(self, loop: Callable[..., Tensor], *inputs: Tensor, key: Hashable, graph: bool = True) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and any(x.requires_grad for x in inputs)):
            if torch.compiler.is_compiling() or not (self.plan or self.graph):
                return loop(*inputs)
            key, capture = (key, self.net, self.min_fp8_level), graph and self.graph
            if self.plan:
                return self.plan.run(loop, *inputs, key=key, capture=capture)
            return self._graphs.run(loop, *inputs, watch=self, key=key, capture=capture)


def draw_noise(shape: tuple[int, ...], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """A generator on any device may serve a tensor on any other."""
    if generator is None:
        return torch.randn(shape, device=like.device)
    return torch.randn(shape, generator=generator, device=generator.device).to(like.device)
