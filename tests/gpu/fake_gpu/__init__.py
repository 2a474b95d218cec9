"""A fake CUDA GPU: real values on the CPU, with CUDA's rules about devices, transfers and graph capture.

    with use_fake_gpu() as gpu:
        fastdiff.train(...)          # chooses cuda:0, and runs its GPU code
        gpu.counts["waits"]

It raises as torch would on mixed devices, .numpy() of a GPU tensor, a generator of the wrong device, and a
wait, a host copy or an unregistered generator during capture. `gpu.counts` has:

    host_to_device_bytes, device_to_host_bytes
    waits                    synchronisations: blocking copies, .item(), data-dependent shapes, synchronize()
    ops, captures, replays   each capture also synchronises, which is not in `waits`

It applies to the thread that enters it, and models no concurrency of streams, cuDNN, NCCL or speed.
"""

import gc
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch._dynamo  # its import must not see the patched torch.cuda
from torch.optim import Optimizer

from fastdiff.ops import graph
from fastdiff.ops.backends import validated_ops
from tests.gpu.fake_gpu.modes import DeviceMode, OpMode
from tests.gpu.fake_gpu.runtime import FakeEvent, FakeGenerator, FakeGraph, FakeStream, capture_graph
from tests.gpu.fake_gpu.state import gpu

__all__ = ["gpu", "use_fake_gpu"]
MEMORY_BYTES = 80 * 10**9


def _group_by_device(lists, with_indices=False, group=Optimizer._group_tensors_by_device_and_dtype):
    return {(parts[0][0][0].device, dtype): parts for (_, dtype), parts in group(lists, with_indices).items()}


def _check_capturable(optimizer):
    capturable = all(group["capturable"] for group in optimizer.param_groups)
    if gpu.graph and not capturable:
        raise RuntimeError("Attempting CUDA graph capture of step(), but capturable is False.")
    if capturable and not gpu.graph:
        warnings.warn("This instance was constructed with capturable=True, but is not captured", stacklevel=2)


def _make_cuda_functions(capability, memory_bytes):
    major, minor = capability
    properties = SimpleNamespace(
        name="Fake", major=major, minor=minor, multi_processor_count=132, total_memory=memory_bytes
    )
    return {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: gpu.graph is not None,
        "get_device_properties": lambda *_: properties,
        "get_device_capability": lambda *_: capability,
        "mem_get_info": lambda *_: (memory_bytes, memory_bytes),
        "is_bf16_supported": lambda including_emulation=True: including_emulation or capability >= (8, 0),
        "default_generators": [gpu.default_generator],
        "get_rng_state": lambda *_, **__: gpu.default_generator.get_state(),
        "set_rng_state": lambda state, *_, **__: gpu.default_generator.set_state(state),
        "graph_pool_handle": object,
        "CUDAGraph": FakeGraph,
        "graph": capture_graph,
        "Event": FakeEvent,
        "synchronize": lambda *_: gpu.wait(),
        **dict.fromkeys(["manual_seed", "manual_seed_all"], gpu.default_generator.manual_seed),
        **dict.fromkeys(["Stream", "current_stream"], FakeStream),
        **dict.fromkeys(["stream", "device", "device_of"], lambda _: nullcontext()),
        **dict.fromkeys(["set_device", "empty_cache"], lambda *_: None),
    }


@contextmanager
def use_fake_gpu(capability=(9, 0), has_kernels=True, memory_bytes=MEMORY_BYTES):
    """Without `has_kernels`, it is a GPU that this torch was not built for."""
    gpu.reset(capability, has_kernels)
    gpu.default_generator = FakeGenerator("cuda").manual_seed(torch.initial_seed())

    def record_collection(phase, _info):
        gpu.is_collecting_garbage = phase == "start"

    with ExitStack() as stack:
        gc.callbacks.append(record_collection)
        stack.callback(gc.callbacks.remove, record_collection)
        stack.enter_context(patch.multiple(torch.cuda, **_make_cuda_functions(capability, memory_bytes)))
        stack.enter_context(patch.object(torch, "Generator", FakeGenerator))
        stack.enter_context(
            patch.multiple(
                Optimizer,
                _group_tensors_by_device_and_dtype=staticmethod(_group_by_device),
                _accelerator_graph_capture_health_check=_check_capturable,
            )
        )
        # Triton's interpreter is slow, so the diffusion ops of back end `auto` run on the reference.
        stack.enter_context(patch.multiple(validated_ops, _is_valid={}, _validate_kernel=lambda *_: False))
        stack.callback(graph._get_capture_stream.cache_clear)
        graph._get_capture_stream.cache_clear()
        stack.enter_context(OpMode())
        stack.enter_context(DeviceMode())
        yield gpu
