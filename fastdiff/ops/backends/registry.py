"""What each back end supports. The declarations are data, so reading them imports no kernel."""

import functools
from importlib import import_module
from types import ModuleType
from typing import Literal, NamedTuple, get_args

Op = Literal[
    "from_planes",
    "to_planes",
    "norm_conv",
    "run_chain",
    "group_norm",
    "convolve_pointwise",
    "apply_muon_step",
    "ddim_step",
    "add_noise",
    "heat",
    "heat_pair",
]
OPS: tuple[Op, ...] = get_args(Op)
DIFFUSION_OPS: tuple[Op, ...] = "ddim_step", "add_noise", "heat", "heat_pair"


class Backend(NamedTuple):
    module: str  # defines each of `ops`, with the signature that it has in `reference`
    ops: tuple[Op, ...]
    precisions: tuple[str, ...]
    device_types: tuple[str, ...] | None = None  # None: every device
    base: str = "reference"  # the back end that runs the other ops


_PACKAGE = "fastdiff.ops.backends"
_FLOATS = "fp32", "fp16", "bf16"
# Meta tensors serve to count memory traffic. The kernels accept CPU tensors under Triton's interpreter only.
_KERNEL_DEVICES = "cuda", "meta", "cpu"

BACKENDS = {
    "reference": Backend("fastdiff.ops.reference", OPS, _FLOATS),
    "fp8_reference": Backend(f"{_PACKAGE}.fp8_reference", ("norm_conv",), ("fp8",)),
    "native": Backend(
        f"{_PACKAGE}.native",
        (
            "from_planes",
            "to_planes",
            "norm_conv",
            "run_chain",
            "convolve_pointwise",
            "apply_muon_step",
            "heat",
            "heat_pair",
        ),
        ("fp32", "int16"),
        ("cpu",),
    ),
    "torch": Backend(f"{_PACKAGE}.torch_ops", ("norm_conv", "group_norm", "convolve_pointwise"), _FLOATS),
    "validated": Backend(f"{_PACKAGE}.validated_ops", DIFFUSION_OPS, _FLOATS, ("cuda",), "torch"),
    "triton": Backend(
        f"{_PACKAGE}.triton_ops",
        ("norm_conv", "group_norm", *DIFFUSION_OPS),
        (*_FLOATS, "fp8"),
        _KERNEL_DEVICES,
        "torch",
    ),
    "cudnn": Backend(f"{_PACKAGE}.cudnn_ops", ("norm_conv",), _FLOATS, _KERNEL_DEVICES, "triton"),
    "cuda": Backend(f"{_PACKAGE}.cuda_ops", ("norm_conv",), (*_FLOATS, "fp8"), _KERNEL_DEVICES, "triton"),
}


def get_backend(name: str) -> Backend:
    """`name` is a key of BACKENDS, or the dotted name of a module that declares itself as `BACKEND`."""
    return import_module(name).BACKEND if "." in name else BACKENDS[name]


@functools.cache
def load_op_module(name: str, op: Op) -> ModuleType:
    """The module that implements `op` for back end `name`: its own if it declares `op`, else its base's."""
    if op not in OPS:
        raise ValueError(f"op: expected one of {', '.join(OPS)}, got {op!r}")
    backend = get_backend(name)
    module = import_module(backend.module)
    if mismatches := set(backend.ops) ^ {defined for defined in OPS if hasattr(module, defined)}:
        raise TypeError(
            f"backend {name}: the declared ops and those that {backend.module} defines "
            f"differ in {', '.join(sorted(mismatches))}"
        )
    return module if op in backend.ops else load_op_module(backend.base, op)
