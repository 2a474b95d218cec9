"""The diffusion ops of back end `auto` on a GPU: each uses its Triton kernel from its first call.

That call first validates the kernel in this process, on a small input. These kernels have no barriers and
mask every access, so unlike the convolutions they need no child process to contain a hang or a crash.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fastdiff.errors import get_first_line, is_out_of_memory
from fastdiff.ops import devices, reference
from fastdiff.ops.backends.registry import DIFFUSION_OPS, Op, load_op_module
from fastdiff.ops.weight_cache import is_capturing

TOLERANCE = 1e-5  # absolute, against float64, on values of about 1
_VALIDATION_SHAPE = 3, 1, 37, 70  # several tiles, the last of them partial
_log = logging.getLogger(__name__)
_is_valid: dict[tuple[Op, torch.device], bool] = {}


def measure_error(
    op: Op, function: Callable[..., Any], shape: tuple[int, ...], device: torch.device
) -> float:
    """The largest error of `function`, an implementation of `op` on `device`, against float64 on the CPU."""
    with torch.device("cpu"):
        generator = torch.Generator().manual_seed(0)
        x, noise = torch.rand(2, *shape, generator=generator, dtype=torch.float32)
        fractions = torch.linspace(0.01, 0.9, shape[0], dtype=torch.float32)
    sigmas = 0.5 * max(shape) ** fractions
    arguments = {
        "ddim_step": (x, noise, 0.9, -0.3),
        "add_noise": (x, noise, fractions, "v"),
        "heat": (x, sigmas),
        "heat_pair": (x, sigmas, sigmas / 2, noise, 0.1),
    }[op]
    expected = getattr(reference, op)(*tree_map_only(Tensor, Tensor.double, arguments))
    actual = function(*tree_map_only(Tensor, lambda tensor: tensor.to(device), arguments))
    return float((torch.stack(tree_leaves(actual)).cpu() - torch.stack(tree_leaves(expected))).abs().max())


def _validate_kernel(op: Op, device: torch.device) -> bool:
    if not devices.supports_triton(device):
        return False
    try:
        error = measure_error(op, getattr(load_op_module("triton", op), op), _VALIDATION_SHAPE, device)
    except Exception as exception:  # Triton needs a C compiler and Python's headers, for example
        if is_out_of_memory(exception):
            raise
        _log.info(f"The {op} kernel cannot run, so torch's ops are used: {get_first_line(exception)}")
        return False
    if not error <= TOLERANCE:
        _log.warning(f"The {op} kernel has error {error:.1e}, above {TOLERANCE:g}, so torch's ops are used")
    return error <= TOLERANCE


def _run_op(op: Op, x: Tensor, *arguments: Any) -> Any:
    key = op, x.device
    if key not in _is_valid and not is_capturing(x):  # validation synchronises
        _is_valid[key] = _validate_kernel(op, x.device)
    # The reference keeps torch's rules for other dtypes, and for operands on the CPU.
    is_supported = x.dtype == torch.float32 and all(
        tensor.device == x.device and tensor.dtype != torch.float64
        for tensor in arguments
        if isinstance(tensor, Tensor)
    )
    module = load_op_module("triton", op) if is_supported and _is_valid.get(key) else reference
    return getattr(module, op)(x, *arguments)


ddim_step, add_noise, heat, heat_pair = (functools.partial(_run_op, op) for op in DIFFUSION_OPS)
