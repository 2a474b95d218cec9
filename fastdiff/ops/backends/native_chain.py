"""Fused convolutions on the CPU engine, recorded first and then run as one node of autograd.

Each convolution evicts the interpreter from the cache. Python between two of them is therefore much
slower than the same Python before the first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastdiff.ops import extension
from fastdiff.ops.dispatch import get_backend_config
from fastdiff.ops.feature import NORM_EPS, Feature, Norm, Pending, Resample, Shortcut
from fastdiff.ops.weight_cache import derive_from_weight

_C: Any = extension.MODULE
Arrays = dict[int, np.ndarray]  # by node index
Sums = dict[int, np.ndarray | None]


def as_array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


def _round_weight(weight: Tensor, resample: Resample) -> Any:
    return _C.round_weights(as_array(weight), resample, torch.get_num_threads())


def get_rounded_weight(weight: Tensor, resample: Resample = "none") -> Any:
    return (
        derive_from_weight(_round_weight, weight, resample)
        if get_backend_config().precision == "int16"
        else None
    )


class _Layer(NamedTuple):
    """The arguments of `norm_conv`, each as a node index. A list is empty where there is no such argument."""

    inputs: list[int]
    norm: list[int]  # weight and bias
    weight: int
    bias: int
    residual: list[int]  # one image, or a shortcut's inputs
    shortcut: list[int]  # its weight
    output: int
    groups: int
    resample: Resample

    @property
    def sources(self) -> list[int]:
        return [*self.inputs, *self.norm, self.weight, self.bias, *self.residual, *self.shortcut]


class Chain:
    def __init__(self) -> None:
        self._layers: list[_Layer] = []
        self._argument_count = 0  # the arguments have the first indices
        self._tensors: dict[int, Tensor] = {}
        self._arrays: Arrays = {}
        self._sums: Sums = {}
        self._rounded: dict[int, Any] = {}
        self._last_readers: dict[int, _Layer] = {}
        self._with_sums = True
        self._static_affines: dict[int, list[np.ndarray | None]] = {}  # for the last batch size

    def _get_next_index(self) -> int:
        return self._argument_count + len(self._tensors) + len(self._layers)

    def _add_tensor(self, tensor: Tensor | Pending, sums: Tensor | None = None) -> int:
        if isinstance(tensor, Pending):
            return tensor.node_index
        self._tensors[index := self._get_next_index()] = tensor
        self._arrays[index] = as_array(tensor)
        if sums is not None:
            self._sums[index] = as_array(sums)
        return index

    def _add_weight(self, weight: Tensor, resample: Resample) -> int:
        self._rounded[index := self._add_tensor(weight)] = get_rounded_weight(weight, resample)
        return index

    def add_argument(self) -> Tensor:
        """A placeholder for the next argument of `run`. All must be added before the first layer."""
        self._argument_count += 1
        return cast(Tensor, Pending(self, self._argument_count - 1))

    def norm_conv(
        self,
        inputs: Sequence[Feature],
        norm: Norm | None,
        weight: Tensor,
        bias: Tensor,
        residual: Tensor | Shortcut | None,
        resample: Resample,
    ) -> Feature:
        if isinstance(residual, Shortcut):
            residuals = [self._add_tensor(part.data) for part in residual.inputs]
            shortcut = [self._add_weight(residual.weight, "none")]
        else:
            residuals, shortcut = [] if residual is None else [self._add_tensor(residual)], []
        layer = _Layer(
            [self._add_tensor(part.data, part.sums) for part in inputs],
            [self._add_tensor(norm.weight), self._add_tensor(norm.bias)] if norm else [],
            self._add_weight(weight, resample),
            self._add_tensor(bias),
            residuals,
            shortcut,
            self._get_next_index(),
            norm.groups if norm else 0,
            resample,
        )
        self._layers.append(layer)
        self._last_readers |= dict.fromkeys(layer.inputs + layer.residual, layer)
        if norm and not norm.groups:  # a network with one norm of no groups has only such norms
            self._with_sums = False
        return Feature(cast(Tensor, Pending(self, layer.output)))

    def _get_static_affines(self, sample_count: int, values: Arrays) -> list[np.ndarray | None]:
        """For each layer, its norm's scale and shift if they do not depend on the image."""
        if (affines := self._static_affines.get(sample_count)) is None:
            affines = [
                _compute_static_affine(layer, values, sample_count)
                if layer.norm and not layer.groups
                else None
                for layer in self._layers
            ]
            self._static_affines = {sample_count: affines}
        return affines

    def run(self, *arguments: Tensor) -> Feature:
        """The last layer's result."""
        layers, threads, all_sums = self._layers, torch.get_num_threads(), dict(self._sums)
        tensors = dict(enumerate(arguments)) | self._tensors
        values = dict(enumerate(map(as_array, arguments))) | self._arrays
        needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors.values())
        sample_count = len(values[layers[0].inputs[0]])
        affines = self._get_static_affines(sample_count, values).copy()
        for position, layer in enumerate(layers):
            if layer.groups:
                affines[position] = _compute_group_affine(layer, values, all_sums, threads)
            residuals = [values[index] for index in layer.residual]
            shortcuts = [(residuals, values[index], self._rounded[index]) for index in layer.shortcut]
            values[layer.output], all_sums[layer.output] = _C.conv(
                [values[index] for index in layer.inputs],
                affines[position],
                values[layer.weight],
                values[layer.bias],
                residuals[0] if residuals and not shortcuts else None,
                layer.resample,
                threads,
                self._rounded[layer.weight],
                shortcuts[0] if shortcuts else None,
                self._with_sums,
            )
            for index in () if needs_gradient else layer.inputs + layer.residual:
                if self._last_readers[index] is layer:
                    values.pop(index, None)
        output, sums = values[layers[-1].output], all_sums[layers[-1].output]
        data = (
            _Node.apply(layers, affines, values, [*tensors], *tensors.values()) if needs_gradient else output
        )
        return Feature(torch.as_tensor(data), None if sums is None else torch.from_numpy(sums))


def _compute_static_affine(layer: _Layer, values: Arrays, sample_count: int) -> np.ndarray:
    weight, bias = (values[index] for index in layer.norm)
    return _C.norm_affine(np.empty((sample_count, len(weight), 2)), 1, weight, bias, 0, NORM_EPS)


def _compute_group_affine(layer: _Layer, values: Arrays, all_sums: Sums, threads: int) -> np.ndarray:
    _, height, width, _ = values[layer.inputs[0]].shape
    weight, bias = (values[index] for index in layer.norm)
    parts = [(values[index], all_sums.get(index)) for index in layer.inputs]
    sums = np.concatenate([_C.channel_sums(x, threads) if known is None else known for x, known in parts], 1)
    return _C.norm_affine(sums, height * width, weight, bias, layer.groups, NORM_EPS)


def _backpropagate_layer(
    layer: _Layer, affine: np.ndarray | None, values: Arrays, required: set[int], gradients: Arrays
) -> None:
    """Pop the gradient of the layer's output from `gradients`, and add those of its sources."""
    dy, threads = gradients.pop(layer.output), torch.get_num_threads()
    inputs = [values[index] for index in layer.inputs]

    def add_gradients(indices: list[int], arrays: Sequence[np.ndarray]) -> None:
        for index, array in zip(indices, arrays, strict=True):
            gradients[index] = gradients[index] + array if index in gradients else array

    if layer.weight in required:  # the activation was not kept: the input transform recomputes it
        gradients[layer.weight] = _C.conv_weight_gradient(inputs, affine, dy, layer.resample, threads)
    if layer.bias in required:
        gradients[layer.bias] = _C.bias_gradient(dy, len(values[layer.bias]) == 1, threads)
    if not required.isdisjoint(layer.inputs + layer.norm):
        d_activation = _C.conv_input_gradient(dy, values[layer.weight], layer.resample, threads)
        if affine is None:
            parts = np.split(d_activation, [inputs[0].shape[3]], 3)[: len(inputs)]
            add_gradients(layer.inputs, [*map(np.ascontiguousarray, parts)])
        else:
            accumulated = [gradients.pop(index, None) for index in layer.inputs]
            parts, *d_norm = _C.norm_silu_gradient(
                inputs, affine, layer.groups, d_activation, accumulated, threads
            )
            add_gradients(layer.inputs + layer.norm, parts + d_norm)
    if layer.shortcut:
        parts, weight = [values[index] for index in layer.residual], values[layer.shortcut[0]]
        add_gradients(layer.shortcut + layer.residual, _C.pointwise_gradients(parts, weight, dy, threads))
    elif layer.residual:
        add_gradients(layer.residual, [dy])


class _Node(torch.autograd.Function):
    """Connects an executed chain to its input `tensors`, whose node indices are `indices`."""

    @staticmethod
    def forward(
        ctx: Any,
        layers: list[_Layer],
        affines: list[Any],
        values: Arrays,
        indices: list[int],
        *tensors: Tensor,
    ) -> Tensor:
        *inner, output = (torch.from_numpy(values[layer.output]) for layer in layers)
        ctx.save_for_backward(*tensors, *inner)
        ctx.chain = layers, affines, indices
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        layers, affines, indices = ctx.chain
        saved = [*indices, *(layer.output for layer in layers[:-1])]
        values = dict(zip(saved, map(as_array, ctx.saved_tensors), strict=True))
        required = {index for index, needs in zip(indices, ctx.needs_input_grad[4:], strict=True) if needs}
        for layer in layers:
            if not required.isdisjoint(layer.sources):
                required.add(layer.output)
        gradients = {layers[-1].output: as_array(output_gradient)}
        for layer, affine in zip(layers[::-1], affines[::-1], strict=True):
            if layer.output in required:
                _backpropagate_layer(layer, affine, values, required, gradients)
        results = (torch.from_numpy(gradients[index]) if index in required else None for index in indices)
        return None, None, None, None, *results
