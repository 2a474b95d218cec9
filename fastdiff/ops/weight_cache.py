"""Values computed from a network's weights: packed and reduced-precision copies, and level embeddings.

No state is global. A `GraphCache` owns a `WeightCache` and activates it while it runs a function. Outside
that, the ops recompute these values on every call.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Value = TypeVar("Value")
_PROBE_SIZE = 64  # values of each weight that are compared


def _get_view_key(x: Tensor) -> Hashable:
    return x.untyped_storage(), x.storage_offset(), x.shape, x.stride(), x.dtype


def _make_probe(x: Tensor) -> Tensor:
    """A view of evenly spaced values in x's memory. An odd stride cycles through the channels."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    step = extent // _PROBE_SIZE | 1
    return x.detach().as_strided([(extent - 1) // step + 1], [step])


def _list_modules(root: nn.Module) -> list[nn.Module]:
    """This runs before every call, and `root.modules()` spends most of its time building names."""
    modules = [root]
    for module in modules:
        modules += (child for child in module._modules.values() if child is not None)
    return modules


def _list_weights(modules: list[nn.Module]) -> list[Tensor]:
    tables = (table for module in modules for table in (module._parameters, module._buffers))
    return [x for table in tables for x in table.values() if x is not None]


def _get_module_state(root: nn.Module) -> object:
    modules = _list_modules(root)
    versions = [(_get_view_key(x), 0 if x.is_inference() else x._version) for x in _list_weights(modules)]
    return versions, [module.training for module in modules]


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


class WeightCache:
    """Valid for as long as `module` keeps its weights and their values."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        weights = _list_weights(_list_modules(module))
        self._module_state, self._entries = _get_module_state(module), dict[Hashable, Any]()
        self._constant_storages = {x.untyped_storage() for x in weights}
        # `_version` misses writes by a fused optimiser, a graph replay or `.data`, so values are probed too.
        self._probes = [
            _make_probe(x)
            for x in weights
            if x.device == device and x.numel() and x.is_floating_point() and not x.is_meta
        ]
        # NumPy concatenates many small views in a tenth of torch's time.
        self._probe_arrays = [x.numpy() for x in self._probes if x.is_cpu and x.dtype == torch.float32]
        self._probe_values = self._read_probes() if self._probes else None

    def _read_probes(self) -> Tensor:
        if len(self._probe_arrays) == len(self._probes):
            return torch.from_numpy(np.concatenate(self._probe_arrays))
        return torch.cat(self._probes)

    def is_valid_for(self, module: nn.Module) -> bool:
        """Comparing the probed values synchronises with their device."""
        if _get_module_state(module) != self._module_state:
            return False
        return self._probe_values is None or torch.equal(self._read_probes(), self._probe_values)

    def is_constant(self, x: Tensor) -> bool:
        needs_gradient = torch.is_grad_enabled() and x.requires_grad
        return x.untyped_storage() in self._constant_storages and not needs_gradient

    def get(self, key: Hashable, compute: Callable[[], Value], source: Tensor) -> Value:
        if key in self._entries:
            return self._entries[key]
        value = compute()
        if not is_capturing(source):  # a tensor made during capture is uninitialised until the replay
            self._entries[key] = value
            tensors = (x for x in tree_leaves(value) if isinstance(x, Tensor))
            self._constant_storages |= {x.untyped_storage() for x in tensors}
        return value


_active_cache: ContextVar[WeightCache | None] = ContextVar("fastdiff_weight_cache", default=None)
_uniform_level: ContextVar[tuple[Tensor, int] | None] = ContextVar("fastdiff_level", default=None)


@contextmanager
def use_weight_cache(cache: WeightCache | None) -> Iterator[None]:
    token = _active_cache.set(cache)
    try:
        yield
    finally:
        _active_cache.reset(token)


def _find_cache(weight: Tensor) -> WeightCache | None:
    cache = None if torch.compiler.is_compiling() else _active_cache.get()
    return cache if cache is not None and cache.is_constant(weight) else None


def derive_from_weight(compute: Callable[..., Value], weight: Tensor, *settings: Hashable) -> Value:
    """compute(weight, *settings), which is cached if `weight` belongs to the running plan."""
    if (cache := _find_cache(weight)) is None:
        return compute(weight, *settings)
    return cache.get((compute, _get_view_key(weight), settings), lambda: compute(weight, *settings), weight)


def call_at_level(net: Callable[[Tensor, Tensor], Tensor], x: Tensor, level: int) -> Tensor:
    """net(x, levels) with one level for the whole batch, which is the key of `get_cached_embedding`."""
    levels = torch.full((x.shape[0],), level, dtype=torch.float32, device=x.device)
    if torch.compiler.is_compiling():
        return net(x, levels)
    token = _uniform_level.set((levels, level))
    try:
        return net(x, levels)
    finally:
        _uniform_level.reset(token)


def get_cached_embedding(embed: Callable[[Tensor], Value], levels: Tensor, weight: Tensor) -> Value:
    """embed(levels), which must depend only on `levels` and on the network that owns `weight`.

    Under a plan and `call_at_level`, it is computed once for each level, as one row for all samples.
    """
    cache = _find_cache(weight)
    if cache is None or torch.is_grad_enabled():
        return embed(levels)
    if (uniform := _uniform_level.get()) is None or uniform[0] is not levels:
        return embed(levels)
    return cache.get((embed, uniform[1], torch.is_autocast_enabled()), lambda: embed(levels[:1]), weight)
