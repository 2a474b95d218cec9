"""CUDA graph capture, for sampling loops and training steps alike."""

import functools
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fastdiff.errors import get_first_line, is_out_of_memory
from fastdiff.ops.dispatch import get_backend_config, needs_weight_cache
from fastdiff.ops.weight_cache import WeightCache, is_capturing, use_weight_cache

_MAX_GRAPH_COUNT = 16  # graphs share a memory pool, so each costs little more than its inputs and output
_caches: "WeakSet[GraphCache]" = WeakSet()
_log = logging.getLogger(__name__)


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: tuple[Tensor, ...]
    output: Tensor


def _get_capture_settings() -> Hashable:
    """The settings that a capture fixes. Buffers made in inference mode cannot be written outside it."""
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    cudnn: Any = torch.backends.cudnn  # its settings are missing from torch's type stubs
    tf32 = torch.backends.cuda.matmul.fp32_precision, cudnn.conv.fp32_precision
    return get_backend_config(), autocast, tf32, torch.is_grad_enabled(), torch.is_inference_mode_enabled()


def _can_capture(inputs: tuple[Tensor, ...]) -> bool:
    return all(x.is_cuda and x.device == inputs[0].device for x in inputs)


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[None]:
    """Run on a side stream, as warm-up and capture must, in order with the caller's stream.

    Both use the same stream, so that libraries' workspaces and autograd's nodes already belong to it.
    Autocast frees its cached weights when its block ends, so its cache is disabled.
    """
    caller_stream, capture_stream = torch.cuda.current_stream(device), _get_capture_stream(device)
    was_cache_enabled = torch.is_autocast_cache_enabled()
    capture_stream.wait_stream(caller_stream)
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.cuda.device(device), torch.cuda.stream(capture_stream):
            yield
    finally:
        torch.set_autocast_cache_enabled(was_cache_enabled)
        caller_stream.wait_stream(capture_stream)


def _copy_inputs(inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Kernels are specialised for strides and alignment, so warm-up and capture get identical layouts."""
    return tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in inputs)


def _capture_graph(
    function: Callable[..., Tensor],
    inputs: tuple[Tensor, ...],
    pool: Any,
    generators: Sequence[torch.Generator],
) -> _CapturedGraph:
    device, graph, buffers = inputs[0].device, torch.cuda.CUDAGraph(), _copy_inputs(inputs)
    for generator in generators:
        graph.register_generator_state(generator)
    try:
        # "thread_local" lets other threads, which read and write scans, keep using the GPU.
        with (
            _use_capture_stream(device),
            torch.cuda.graph(
                graph, pool=pool, stream=_get_capture_stream(device), capture_error_mode="thread_local"
            ),
        ):
            output = function(*buffers)
    except Exception:
        # An aborted capture leaves each generator's state marked as capturing, and later draws would fail.
        for generator in (*torch.cuda.default_generators[device.index : device.index + 1], *generators):
            generator.graphsafe_set_state(generator.clone_state())
        raise
    return _CapturedGraph(graph, buffers, output.detach())


class GraphCache:
    """Runs a function of tensors: replayed from a graph on a GPU, and called directly elsewhere.

    If a capture fails, it logs a warning and continues without graphs, unless it is `strict`.
    """

    def __init__(self, strict: bool = False) -> None:
        self._graphs: OrderedDict[Hashable, _CapturedGraph] = OrderedDict()
        self._warmed_up: set[Hashable] = set()
        self._weight_cache: WeightCache | None = None
        self._checked_modules: set[nn.Module] | None = None  # a set only inside `check_weights_once`
        self._strict, self._has_failed = strict, False
        self._pool: Any = None
        _caches.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return GraphCache, ()  # a copy has other weights, so it starts empty

    def clear(self) -> None:
        self._graphs.clear()
        self._warmed_up.clear()
        self._weight_cache = None

    @contextmanager
    def check_weights_once(self) -> Iterator[None]:
        """Only the first `run` in this block compares the weights, which must not change before its end."""
        outer = self._checked_modules
        self._checked_modules = set() if outer is None else outer
        try:
            yield
        finally:
            self._checked_modules = outer

    def _update_weight_cache(self, module: nn.Module, device: torch.device) -> WeightCache:
        cache, checked = self._weight_cache, self._checked_modules
        if cache is None or not (module in (checked or ()) or cache.is_valid_for(module)):
            self.clear()
            cache = self._weight_cache = WeightCache(module, device)
        if checked is not None:
            checked.clear()
            checked.add(module)
        return cache

    def run(
        self,
        function: Callable[..., Tensor],
        *inputs: Tensor,
        watch: nn.Module | None,
        key: Hashable = None,
        capture: bool = True,
        generators: Sequence[torch.Generator] = (),
    ) -> Tensor:
        """function(*inputs). A new shape runs eagerly, is captured at its second call, and is then replayed.

        `function` must not write to `inputs` or synchronise, and a replayed result carries no gradient.

        Args:
            watch: graphs and packed weights are discarded when one of its weights changes. Comparing them
                synchronises; see `check_weights_once`. With None, `function` may write to weights, and
                nothing derived from them is cached.
            key: identifies everything else that `function` depends on.
            capture: False runs `function` eagerly.
            generators: those that `function` draws from on the GPU, apart from the default generator.
        """
        device = inputs[0].device
        if torch.compiler.is_compiling() or not needs_weight_cache(device) or is_capturing(inputs[0]):
            return function(*inputs)
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            return function(*inputs)
        with use_weight_cache(None if watch is None else self._update_weight_cache(watch, device)):
            is_eager = not capture or self._has_failed or not _can_capture(inputs)
            signature = tuple((x.shape, x.dtype, x.device) for x in inputs)
            key = key, watch is None, _get_capture_settings(), signature, tuple(generators)
            if not is_eager and key in self._graphs:
                return self._replay(key, inputs)
            try:
                if is_eager:
                    return function(*inputs)
                return self._run_uncached(key, function, inputs, generators)
            except Exception as error:
                # An eager run's error is the caller's, unless graphs hold the memory that it needs.
                holders = [cache for cache in _caches if cache._graphs] if is_out_of_memory(error) else []
                if self._strict or not (holders or (not is_eager and key in self._warmed_up)):
                    raise
                if not self._has_failed:
                    _log.warning(f"Continuing without CUDA graphs: {get_first_line(error)}")
            # Outside the handler, whose traceback references the failed attempt's tensors.
            for cache in (self, *holders):
                cache._graphs.clear()
            self._has_failed = True
            torch.cuda.empty_cache()
            return function(*inputs)

    def _run_uncached(
        self,
        key: Hashable,
        function: Callable[..., Tensor],
        inputs: tuple[Tensor, ...],
        generators: Sequence[torch.Generator],
    ) -> Tensor:
        if key not in self._warmed_up:
            with _use_capture_stream(inputs[0].device):
                result = function(*_copy_inputs(inputs))
            self._warmed_up.add(key)
            return result
        # Sharing a pool is safe in any replay order, since each output is copied before the next replay.
        if not self._graphs:
            self._pool = torch.cuda.graph_pool_handle()  # a pool is freed with its last graph
        self._graphs[key] = _capture_graph(function, inputs, self._pool, generators)
        if len(self._graphs) > _MAX_GRAPH_COUNT:
            self._graphs.popitem(last=False)
        return self._replay(key, inputs)

    def _replay(self, key: Hashable, inputs: tuple[Tensor, ...]) -> Tensor:
        self._graphs.move_to_end(key)
        graph, buffers, output = self._graphs[key]
        for buffer, x in zip(buffers, inputs, strict=True):
            buffer.copy_(x)
        graph.replay()
        return output.clone()
