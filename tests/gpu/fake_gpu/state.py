"""The fake GPU's state: which storages are on it, its counters, and its unfinished asynchronous copies."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


class FakeGpu:
    def reset(self, capability, has_kernels):
        self.capability, self.has_kernels = capability, has_kernels
        self.counts, self.pools = Counter(), set()
        self.graph = None  # that is being captured
        self.factory_index = None  # the device on which a factory function is creating its tensor
        self.default_generator = None
        self.is_collecting_garbage = False
        self.pending_copies = []  # a callback that completes each non-blocking copy

    def finish_copies(self, copies):
        for complete in [copy for copy in copies if copy in self.pending_copies]:
            self.pending_copies.remove(complete)
            with disable_modes():
                complete()

    def wait(self, copies=None):
        """The host blocks until the GPU has completed `copies`, or by default all of its work."""
        if self.graph:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.counts["waits"] += 1
        self.finish_copies(self.pending_copies if copies is None else copies)

    def count_transfer(self, byte_count, is_upload, is_blocking=True):
        if self.graph:
            raise RuntimeError("Cannot copy between CPU and CUDA tensors during CUDA graph capture")
        self.counts["host_to_device_bytes" if is_upload else "device_to_host_bytes"] += byte_count
        if is_blocking:
            self.wait()

    def record_copy(self, host_tensor, is_upload, non_blocking):
        """Account for a copy from or to `host_tensor`. Only pinned memory lets it be asynchronous.

        Until the next wait, an asynchronous download reads as NaN, and an upload's source must not change.
        """
        is_blocking = not (non_blocking and is_pinned(host_tensor))
        self.count_transfer(host_tensor.nbytes, is_upload, is_blocking)
        if is_blocking:
            return
        with disable_modes():
            host_tensor = host_tensor.data
            values = host_tensor.clone()
            if not is_upload:
                host_tensor.fill_(torch.nan if host_tensor.is_floating_point() else 113)

        def finalise_copy():
            if not is_upload:
                host_tensor.copy_(values)
            elif not torch.allclose(host_tensor, values, 0, 0, equal_nan=True):
                raise RuntimeError("pinned memory was overwritten before its non-blocking upload completed")

        self.pending_copies.append(finalise_copy)


gpu = FakeGpu()


@contextmanager
def disable_modes():
    with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.no_grad():
        yield


def list_tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [x for item in value for x in list_tensors(item)] if isinstance(value, list | tuple) else []


def get_device_index(x):
    """None for a tensor on the host."""
    return getattr(x.untyped_storage(), "_device_index", None)


def set_device_index(value, index):
    for x in list_tensors(value):
        x.untyped_storage()._device_index = index
    return value


def parse_device_index(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return (device.index or 0) if device.type == "cuda" else None


def is_pinned(x):
    return getattr(x.untyped_storage(), "_is_pinned", False)


def mark_pinned(x):
    x.untyped_storage()._is_pinned = True
    return x
