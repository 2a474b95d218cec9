"""Writing a model's whole sampler as one ONNX file.

Tracing a network takes many seconds. So it is traced once, the loop is traced around a placeholder, and
each of the placeholder's calls is then replaced by the network's nodes, which share their weights.
"""

import copy
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fastdiff import ops
from fastdiff.errors import InputError, import_extra
from fastdiff.files import reject_existing, stage_output
from fastdiff.inference.model import Model
from fastdiff.inference.sampler import ModelSampler

if TYPE_CHECKING:
    import onnx_ir

_MAX_CALLS = 50  # the loop is unrolled
_DOMAIN, _NAME = "fastdiff", "network"
_AXES = {0: "batch", 2: "height", 3: "width"}


class _PlaceholderNetwork(nn.Module):
    """Substitutes for the sampler's network, whose channels it finds by one small run."""

    def __init__(self, sampler: ModelSampler, examples: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.inputs = self.outputs = 0  # a refiner that only cleans up makes no call

        def record_channels(_: nn.Module, arguments: tuple[Tensor, ...], result: Tensor) -> None:
            self.inputs, self.outputs = arguments[0].shape[1], result.shape[1]

        assert isinstance(sampler.loop.net, nn.Module)
        with sampler.loop.net.register_forward_hook(record_channels):
            sampler(**{name: x[:1, :, :8, :8] for name, x in examples.items()})

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        shape = x.shape[0], self.outputs, *x.shape[2:]
        return torch.onnx.ops.symbolic(
            f"{_DOMAIN}::{_NAME}", (x, level), dtype=x.dtype, shape=shape, version=1
        )


def _make_example(channels: int) -> Tensor:
    """Sizes that are neither equal nor multiples of the stride, so that the tracer assumes nothing."""
    return torch.zeros(2, channels, 67, 101)


def _trace_module(module: nn.Module, **examples: Tensor) -> "onnx_ir.Model":
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with ops.using("torch"), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=["result"],
            dynamic_shapes=[{i: name for i, name in _AXES.items() if i < x.ndim} for x in examples.values()],
            verbose=False,
        )
    assert program
    return program.model


def _inline_network(loop: "onnx_ir.Model", network: "onnx_ir.Graph") -> None:
    import onnx_ir
    from onnx_ir.passes.common import InlinePass, NameFixPass

    # A function owns no weights, so they become its further inputs.
    weights = []
    for name in list(network.initializers):
        inner = network.initializers.pop(name)
        weights.append(onnx_ir.val(f"{_NAME}.{name}", const_value=inner.const_value))
        loop.graph.register_initializer(weights[-1])
        inner.const_value = None
        network.inputs.append(inner)
    for node in loop.graph:
        if node.domain == _DOMAIN:
            node.resize_inputs(len(network.inputs))
            for index, weight in enumerate(weights, len(network.inputs) - len(weights)):
                node.replace_input_with(index, weight)
    function = onnx_ir.Function(_DOMAIN, _NAME, graph=network, attributes=())
    loop.functions[function.identifier()] = function
    InlinePass()(loop)
    NameFixPass()(loop)
    loop.opset_imports.pop(_DOMAIN, None)


def export_onnx(model: Model, path: str | Path, steps: int | None = None) -> None:
    """Inputs `condition` and, unless the model is one pass, `noise`; output `result`; any batch and size."""
    onnx_ir = import_extra("onnxscript", "onnx", "Exporting").ir
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    path = Path(path).expanduser()
    reject_existing(path)
    net = model.net if next(model.net.parameters()).is_cpu else copy.deepcopy(model.net)
    spec = model.spec
    sampler = ModelSampler(spec, ops.prepare(net, "cpu", "fp32", backend="torch"), steps)
    if sampler.method.is_ancestral or sampler.call_count > _MAX_CALLS:
        raise InputError(
            f"export: expected at most {_MAX_CALLS} calls with no fresh noise between them; "
            f"this {spec.recipe} model makes {sampler.call_count}"
        )
    channel_count = spec.layout.image_channels + spec.layout.context.noise_level + spec.layout.coarse_channels
    examples = {"condition": _make_example(channel_count)}
    if noise_channels := sampler.method.count_noise_channels(sampler.call_count):
        examples["noise"] = _make_example(noise_channels)
    placeholder = _PlaceholderNetwork(sampler, examples)
    network, sampler.loop.net = sampler.loop.net, placeholder
    assert isinstance(network, nn.Module)
    with stage_output(path) as staging_path:
        loop = _trace_module(sampler, **examples)
        if sampler.call_count:
            _inline_network(
                loop, _trace_module(network, x=_make_example(placeholder.inputs), level=torch.zeros(2)).graph
            )
        ClearMetadataAndDocStringPass()(loop)  # the tracer's metadata holds the user's paths
        onnx_ir.save(loop, staging_path, format="protobuf")
