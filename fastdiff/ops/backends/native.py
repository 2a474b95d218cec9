"""The CPU engine in `fastdiff._C`, behind autograd."""

from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastdiff.ops import extension, reference
from fastdiff.ops.backends.native_chain import Chain, as_array, get_rounded_weight
from fastdiff.ops.dispatch import BackendConfig, get_backend_config
from fastdiff.ops.feature import Biases, Feature, Layers, Norm, Resample, Shortcut
from fastdiff.ops.weight_cache import derive_from_weight

_C: Any = extension.MODULE
_HAS_SCIPY = find_spec("scipy") is not None


def gains_by_int16(choice: BackendConfig) -> bool:
    """Whether int16 is faster than `choice`. Portable vectors have no instruction for 16-bit products."""
    return choice == BackendConfig("native", "fp32") and extension.instruction_set() != "portable"


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(weight, *inputs)
        arrays = [*map(as_array, inputs)], as_array(weight), get_rounded_weight(weight)
        return torch.from_numpy(_C.pointwise(*arrays, torch.get_num_threads()))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        weight, *inputs = map(as_array, ctx.saved_tensors)
        gradients = _C.pointwise_gradients(inputs, weight, as_array(dy), torch.get_num_threads())
        return tuple(map(torch.from_numpy, gradients))


class _Planes(torch.autograd.Function):
    """To planes or from them. Each is a permutation, whose gradient is the other."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, patch: int, to_planes: bool) -> Tensor:
        ctx.inverse = patch, not to_planes
        permute = _C.to_planes if to_planes else _C.from_planes
        return torch.from_numpy(permute(as_array(x), patch, torch.get_num_threads()))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Planes.apply(gradient, *ctx.inverse), None, None


def from_planes(planes: Tensor, patch: int, dtype: torch.dtype) -> Tensor:
    return _Planes.apply(planes, patch, False).to(dtype)


def to_planes(image: Tensor, patch: int) -> Tensor:
    return _Planes.apply(image, patch, True)


class _Heat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, sigma: Tensor) -> Tensor:
        from scipy import fft

        ctx.save_for_backward(sigma)
        # Waking SciPy's own threads only pays for a large batch.
        options = {
            "axes": (2, 3),
            "norm": "ortho",
            "workers": torch.get_num_threads() if u.numel() > 2**20 else 1,
        }
        spectrum = fft.dctn(as_array(u), **options)
        time = as_array(sigma.float())[:, None, None, None] ** 2 / 2
        fy, fx = (np.arange(size, dtype=np.float32) * np.float32(np.pi / size) for size in u.shape[2:])
        for frequency in (fy[:, None], fx):
            spectrum *= np.exp(-np.minimum(frequency**2 * time, reference.MAX_DECAY_EXPONENT))
        return torch.from_numpy(fft.idctn(spectrum, overwrite_x=True, **options))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Heat.apply(gradient, *ctx.saved_tensors), None  # the operator is symmetric


def heat(u: Tensor, sigma: Tensor) -> Tensor:
    # The tensor API promises to need torch and NumPy alone.
    return _Heat.apply(u, sigma) if _HAS_SCIPY and not sigma.requires_grad else reference.heat(u, sigma)


heat_pair = partial(reference.heat_pair, blur=heat)


def apply_muon_step(
    weights: Sequence[Tensor], momenta: Sequence[Tensor], rate: Tensor, decay: float, momentum: float
) -> None:
    arrays = ([x.detach().numpy() for x in tensors] for tensors in (weights, momenta))
    gradients = [as_array(weight.grad) for weight in weights if weight.grad is not None]
    _C.muon_step(*arrays, gradients, float(rate), decay, momentum, torch.get_num_threads())


def convolve_pointwise(inputs: Sequence[Feature], weight: Tensor) -> Tensor:
    return _Pointwise.apply(weight, *(part.data for part in inputs))


def norm_conv(
    inputs: Sequence[Feature],
    norm: Norm | None,
    weight: Tensor,
    bias: Tensor,
    residual: Tensor | Shortcut | None,
    resample: Resample,
) -> Feature:
    chain = Chain()
    chain.norm_conv(inputs, norm, weight, bias, residual, resample)
    return chain.run()


def _record_chain(_: Tensor, layers: Layers, blocks: int, precision: str | None) -> Chain:
    """A plan keeps one for each precision, since it holds the rounded weights."""
    chain = Chain()
    layers(
        Feature(chain.add_argument()), [(chain.add_argument(), chain.add_argument()) for _ in range(blocks)]
    )
    return chain


def run_chain(layers: Layers, feature: Feature, biases: Biases, weight: Tensor) -> Feature:
    settings = weight, layers, len(biases), get_backend_config().precision
    chain = (
        _record_chain(*settings) if torch.is_grad_enabled() else derive_from_weight(_record_chain, *settings)
    )
    return chain.run(feature.data, *(bias for pair in biases for bias in pair))
