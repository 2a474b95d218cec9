"""The torch modes that give tagged CPU tensors CUDA's rules about devices, transfers and capture."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.fake_gpu.arithmetic import compute_op
from tests.gpu.fake_gpu.state import (
    disable_modes,
    get_device_index,
    gpu,
    is_pinned,
    list_tensors,
    mark_pinned,
    parse_device_index,
    set_device_index,
)

aten = torch.ops.aten
_SYNCHRONISING_OPS = {
    aten._local_scalar_dense,
    aten.nonzero,
    aten.equal,
    aten.masked_select,
    aten._unique2,
    aten.allclose,
    aten.bincount,
}
_INDEXING_OPS = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def _check_generator(generator, index):
    expected = "cpu" if index is None else "cuda"
    if generator.device.type != expected:
        raise RuntimeError(
            f"Expected a '{expected}' device type for generator but found '{generator.device.type}'"
        )
    if index is not None and (
        generator.is_capturing or (gpu.graph and generator not in gpu.graph.generators)
    ):
        raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")


def _move_tensor(method, x, args, kwargs):
    """`x.to`, `x.cuda` or `x.cpu`."""
    source = destination = get_device_index(x)
    non_blocking = kwargs.get("non_blocking", False)
    if method != "to":
        destination = None if method == "cpu" else parse_device_index((args or [0])[0] or 0)
        args, kwargs = [], {}
    elif args and isinstance(args[0], Tensor):
        destination, args[0] = get_device_index(args[0]), args[0].dtype
    elif args and isinstance(args[0], str | torch.device | int):
        destination, args[0] = parse_device_index(args[0]), "cpu"
    elif kwargs.get("device") is not None:
        destination, kwargs["device"] = parse_device_index(kwargs["device"]), "cpu"
    if destination == source:
        return x.to(*args, **kwargs)
    result = set_device_index(x.to(*args, **kwargs).clone(), destination)
    if destination is None and non_blocking:
        mark_pinned(result)  # torch allocates such a result in pinned memory
    gpu.record_copy(x if source is None else result, source is None, non_blocking)
    return result


class DeviceMode(TorchFunctionMode):
    """Handles the functions that name a device or report one."""

    def __torch_function__(self, func, _types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        index = get_device_index(args[0]) if args and isinstance(args[0], Tensor) else None
        if name == "__get__":
            attributes = {"device": torch.device("cuda", index or 0), "is_cuda": True, "is_cpu": False}
            attribute = getattr(func.__self__, "__name__", "")
            return attributes[attribute] if index is not None and attribute in attributes else func(*args)
        if index is not None and name in ("numpy", "__array__", "pin_memory"):
            raise TypeError(f"{name}: expected a CPU tensor, got one on cuda:{index}")
        if index is not None and name == "tolist":
            gpu.count_transfer(args[0].nbytes, is_upload=False)
        if name == "pin_memory":
            return args[0] if is_pinned(args[0]) else mark_pinned(args[0].clone())
        if name == "is_pinned":
            return is_pinned(args[0])
        if name == "record_stream":
            return None
        if name == "__deepcopy__":
            return set_device_index(func(*args, **kwargs), index)
        if name in ("to", "cuda", "cpu"):
            return _move_tensor(name, args[0], list(args[1:]), kwargs)
        if kwargs.pop("pin_memory", False):
            return mark_pinned(func(*args, **kwargs))
        return self._call_on_device(func, name, args, kwargs)

    @staticmethod
    def _call_on_device(func, name, args, kwargs):
        names_device = kwargs.get("device") is not None and name != "_parse_to"
        input_index = next((i for x in list_tensors(args) if (i := get_device_index(x)) is not None), None)
        index = parse_device_index(kwargs["device"]) if names_device else input_index
        if names_device and index is not None:
            kwargs["device"] = "cpu"
        if kwargs.get("generator") is not None:
            _check_generator(kwargs["generator"], index)
        previous_index, gpu.factory_index = gpu.factory_index, index
        try:
            result = func(*args, **kwargs)
        finally:
            gpu.factory_index = previous_index
        if index is not None and name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            if input_index is not None and name != "new_tensor":
                return result
            with disable_modes():
                gpu.count_transfer(result.nbytes, is_upload=True)
            return set_device_index(result.clone(), index)
        return set_device_index(result, index) if names_device else result


class OpMode(TorchDispatchMode):
    """Checks, counts and runs each op that has an operand on the GPU."""

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run_op(op, args, kwargs or {})

    @staticmethod
    def _run_op(op, args, kwargs):
        inputs, packet = list_tensors((args, kwargs)), op.overloadpacket
        indices = {get_device_index(x) for x in inputs} - {None}
        index = next(iter(indices), None) if inputs else gpu.factory_index
        if index is None or op.is_view or packet is aten.set_:
            return op(*args, **kwargs)
        host_tensors = [x for x in inputs if get_device_index(x) is None]
        if packet is aten.copy_:
            if host_tensors:
                result = op(*args, **kwargs)
                gpu.record_copy(host_tensors[0], host_tensors[0] is args[1], any(args[2:]))
                return result
        elif packet in _INDEXING_OPS and get_device_index(args[0]) is not None:
            for x in host_tensors:
                if x.ndim:
                    gpu.count_transfer(x.nbytes, is_upload=True)
            if any(x.dtype == torch.bool for x in list_tensors(args[1])):
                gpu.wait()
        elif len(indices) > 1 or any(x.ndim for x in host_tensors):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found cuda and cpu ({op})"
            )
        if packet in _SYNCHRONISING_OPS:
            gpu.wait()
        if torch.Tag.nondeterministic_seeded in op.tags and gpu.default_generator.is_capturing:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        if not gpu.has_kernels and packet not in (aten.empty, aten.zeros, *_SYNCHRONISING_OPS):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        gpu.counts["ops"] += 1
        run = gpu.graph.record if gpu.graph else compute_op
        return set_device_index(run(op, args, kwargs), index)
