"""An op computed on the CPU, with a GPU's rounding and its default generator."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tests.gpu.fake_gpu.state import gpu, list_tensors

aten = torch.ops.aten
_MATRIX_OPS = {
    aten.convolution,
    aten.convolution_backward,
    aten.mm,
    aten.bmm,
    aten.addmm,
    aten.addmm_,
    aten.baddbmm,
}


def _round_to_tf32(x):
    return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _compute_matrix_op(op, args, kwargs):
    """As tensor cores do: operands in reduced precision, accumulated in float32."""
    dtype = args[0].dtype
    if len({x.dtype for x in list_tensors(args)}) > 1:
        raise RuntimeError(f"{op}: mixed dtypes")
    if dtype == torch.bfloat16 and gpu.capability < (8, 0):
        raise RuntimeError("cuDNN has no bfloat16 on this GPU")
    if dtype in (torch.float16, torch.bfloat16):
        result = op(*tree_map_only(Tensor, Tensor.float, args), **kwargs)
        if op.overloadpacket is aten.addmm_:
            return args[0].copy_(result)
        return tree_map_only(Tensor, lambda x: x.to(dtype), result)
    uses_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    if uses_tf32 and dtype == torch.float32 and "conv" not in op.__name__:
        args = *args[:-2], *map(_round_to_tf32, args[-2:])
    return op(*args, **kwargs)


def _swap_default_generators():
    host_state = torch.default_generator.get_state()
    torch.default_generator.set_state(gpu.default_generator.get_state())
    gpu.default_generator.set_state(host_state)


def compute_op(op, args, kwargs):
    if op.overloadpacket in _MATRIX_OPS:
        return _compute_matrix_op(op, args, kwargs)
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op(*args, **kwargs)
    _swap_default_generators()
    try:
        return op(*args, **kwargs)
    finally:
        _swap_default_generators()
