"""Selection of the back end that runs the ops, and of the precision that networks compute in."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from fastdiff.errors import InputError
from fastdiff.ops import extension, reference
from fastdiff.ops.backends.registry import Op, get_backend, load_op_module

BACKEND_NAMES = "auto", "torch", "native", "cudnn", "triton", "cuda"  # those that a user can request
# The dtype of the activations. In "int16" and "fp8", only the operands of convolutions have fewer bits.
PRECISIONS = {
    "fp32": torch.float32,
    "int16": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float16,
}
_GPU_DEVICE_TYPES = "cuda", "meta"  # elsewhere, back end "torch" is the reference


class BackendConfig(NamedTuple):
    backend: str = "auto"  # "auto", or a name that `registry.get_backend` accepts
    precision: str | None = None  # None: the dtype of the input

    def __str__(self) -> str:
        return f"{self.backend} {self.precision}"


_DEFAULT_CONFIG = BackendConfig()
_config: ContextVar[BackendConfig] = ContextVar("fastdiff_backend", default=_DEFAULT_CONFIG)


@contextmanager
def disable_tf32() -> Iterator[None]:
    """TF32 keeps ten bits of an operand. It is cuDNN's default, and cuBLAS's in NVIDIA's containers."""
    backends: Any = torch.backends  # these settings are missing from torch's type stubs
    matmul, level = backends.cuda.matmul, "highest"
    with suppress(RuntimeError):  # raised if only `fp32_precision` was set
        level = torch.get_float32_matmul_precision()
    with ExitStack() as restore:
        for library in (backends.cudnn.conv, matmul):
            restore.callback(setattr, library, "fp32_precision", library.fp32_precision)
            library.fp32_precision = "ieee"
        # Parts of torch read `allow_tf32`, and raise an error if it disagrees with `fp32_precision`.
        if level == "medium":
            restore.callback(torch.set_float32_matmul_precision, level)
        if level != "highest":
            restore.callback(setattr, matmul, "allow_tf32", True)
            matmul.allow_tf32 = False
        yield


def check_names(backend: str, precision: str | None) -> None:
    if backend not in BACKEND_NAMES:
        raise InputError(f"backend: expected one of {', '.join(BACKEND_NAMES)}, got {backend!r}")
    if precision is not None and precision not in PRECISIONS:
        raise InputError(f"precision: expected one of {', '.join(PRECISIONS)}, got {precision!r}")


def supports_precision(backend: str, precision: str) -> bool:
    names = ("native", "torch") if backend == "auto" else (backend,)
    return any(precision in get_backend(name).precisions for name in names)


def using(backend: str = "auto", precision: str | None = None) -> AbstractContextManager[None]:
    """Run the ops in this block on `backend`, and networks in `precision`."""
    check_names(backend, precision)
    if precision is not None and not supports_precision(backend, precision):
        supported = [name for name in BACKEND_NAMES[1:] if supports_precision(name, precision)]
        raise InputError(f"precision {precision}: expected backend {' or '.join(supported)}, got {backend}")
    return use_backend(BackendConfig(backend, precision))


@contextmanager
def use_backend(config: BackendConfig) -> Iterator[None]:
    """`using` without its argument checks, so it also accepts the internal back ends."""
    token = _config.set(config)
    try:
        with disable_tf32() if config.precision == "fp32" and torch.cuda.is_initialized() else nullcontext():
            yield
    finally:
        _config.reset(token)


def disable_fp8() -> AbstractContextManager[None]:
    backend, precision = get_backend_config()
    return use_backend(BackendConfig(backend, "fp16" if precision == "fp8" else precision))


def get_backend_config() -> BackendConfig:
    # A compiler traces the plain-torch reference, and cannot read a context variable.
    return BackendConfig("torch") if torch.compiler.is_compiling() else _config.get()


def needs_weight_cache(device: torch.device) -> bool:
    """Whether the current back end computes from packed or cast copies of the weights."""
    backend, precision = get_backend_config()
    is_gpu = device.type in _GPU_DEVICE_TYPES
    return is_gpu or precision == "int16" or backend not in ("auto", "torch", "native")


def select_op(op: Op, operand: torch.Tensor) -> Callable[..., Any]:
    """The current back end's implementation of `op` for the device and dtype of `operand`."""
    if torch.compiler.is_compiling():
        return getattr(reference, op)
    name, device_type = _config.get().backend, operand.device.type
    supports_native = device_type == "cpu" and operand.dtype == torch.float32
    if name == "auto":  # the convolution kernels are selected only by a plan that has validated them
        use_native = supports_native and (
            _config.get().precision == "int16" or extension.can_use_cpu_engine()
        )
        name = "native" if use_native else "validated" if device_type == "cuda" else "torch"
    if name == "native" and extension.MODULE is None:
        raise InputError(f"backend native and precision int16 are unavailable: {extension.FAILURE_REASON}")
    if name == "native" and not supports_native:
        raise InputError(
            f"backend native: expected float32 on the CPU, got {operand.dtype} on {operand.device}"
        )
    # The other back ends compute in float32, which would silently round a float64 tensor.
    if operand.dtype == torch.float64 or (name == "torch" and device_type not in _GPU_DEVICE_TYPES):
        name = "reference"
    device_types = get_backend(name).device_types
    if device_types is not None and device_type not in device_types:
        raise InputError(f"backend {name}: expected tensors on {device_types[0]}, got {operand.device}")
    return getattr(load_op_module(name, op), op)
