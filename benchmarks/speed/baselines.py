"""Baselines: the same weights in other inference runtimes, each with its best settings.

Each factory in CPU_BASELINES and GPU_BASELINES takes a UNet and an input, and returns net(x, level) for
inputs of that shape, float32 in and out. It uses torch's thread count at the time, and is already compiled.
"""

import logging
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastdiff.nets import UNet
from fastdiff.nets.plain import PlainAttention, PlainBlock, PlainUNet, TorchBaseline, make_linear
from fastdiff.ops.feature import NORM_EPS

Net = Callable[[Tensor, Tensor], Tensor]
Factory = Callable[[UNet, Tensor], Net]


def make_diffusers_unet(net: UNet) -> nn.Module:
    """diffusers' UNet2DModel with the weights of `net`. Call it as model(x, level).sample."""
    from diffusers import UNet2DModel

    shape, plain = net.shape, PlainUNet(net)
    if shape.patch != 1 or not shape.groups:
        raise ValueError(f"expected a UNet with group norms and no patches, as at size paper; got {shape}")
    prefixes = ["Attn" if depth in shape.attention else "" for depth in range(len(shape.widths))]
    model = UNet2DModel(
        in_channels=plain.stem[-1].in_channels,
        out_channels=plain.head[-1].out_channels,
        block_out_channels=shape.widths,
        layers_per_block=shape.blocks,
        down_block_types=[f"{prefix}DownBlock2D" for prefix in prefixes],
        up_block_types=[f"{prefix}UpBlock2D" for prefix in reversed(prefixes)],
        add_attention=bool(shape.attention),
        attention_head_dim=None,  # one head
        norm_num_groups=shape.groups,
        norm_eps=NORM_EPS,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
    )
    model.load_state_dict(_convert_to_diffusers_weights(plain))
    return model.to(net.stem.weight.device).eval()


def _convert_to_diffusers_weights(plain: PlainUNet) -> dict[str, Tensor]:
    modules = {
        "time_embedding.linear_1": plain.embed[0],
        "time_embedding.linear_2": plain.embed[2],
        "conv_in": plain.stem[-1],
        "conv_norm_out": plain.head[0],
        "conv_out": plain.head[-1],
    }

    def add_block(stage: str, index: int, block: PlainBlock) -> None:
        parts = {"norm1": block.first[0], "conv1": block.first[-1], "time_emb_proj": block.level}
        parts |= {"norm2": block.second[0], "conv2": block.second[-1], "conv_shortcut": block.shortcut}
        modules.update({f"{stage}.resnets.{index}.{name}": part for name, part in parts.items()})
        if isinstance(attention := block.attention, PlainAttention):
            projections = map(make_linear, attention.qkv.weight.chunk(3), attention.qkv.bias.chunk(3))
            parts = dict(zip(["to_q", "to_k", "to_v"], projections, strict=True))
            parts |= {"group_norm": attention.norm, "to_out.0": attention.out}
            modules.update({f"{stage}.attentions.{index}.{name}": part for name, part in parts.items()})

    for index, block in enumerate(plain.middle):
        add_block("mid_block", index, block)
    for direction, path, blocks in [
        ("down", plain.down, plain.shape.blocks),
        ("up", plain.up, plain.shape.blocks + 1),
    ]:
        for position, layer in enumerate(path):
            depth, index = divmod(position, blocks + 1)
            if isinstance(layer, PlainBlock):
                add_block(f"{direction}_blocks.{depth}", index, layer)
            else:
                modules[f"{direction}_blocks.{depth}.{direction}samplers.0.conv"] = layer[-1]
    return {
        f"{name}.{parameter_name}": values
        for name, part in modules.items()
        for parameter_name, values in part.state_dict().items()
    }


class InferenceBaseline(nn.Module):
    """Inference with cuDNN's autotuning. It never synchronises the GPU, so a loop of it can be captured."""

    def __init__(self, net: Net) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor, level: Tensor) -> Tensor:
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, benchmark=True):
            return self.net(x, level)


def _make_example_arguments(x: Tensor) -> tuple[Tensor, Tensor]:
    return x, torch.full((len(x),), 499.0, device=x.device)


def _make_inference_net(net: UNet, x: Tensor, dtype: torch.dtype = torch.float32) -> PlainUNet:
    return PlainUNet(net).to(x.device, dtype).eval().requires_grad_(False)


def build_eager(
    net: UNet, x: Tensor, *, channels_last: bool = False, dtype: torch.dtype = torch.float32
) -> Net:
    plain = _make_inference_net(net, x, dtype)
    return InferenceBaseline(plain.to_channels_last() if channels_last else plain)


def build_compiled(net: UNet, x: Tensor, *, mode: str = "default", dtype: torch.dtype = torch.float32) -> Net:
    """Channels last and static shapes, with the weights frozen into the graph and so packed only once."""
    baseline = TorchBaseline(net, dtype, training=False, mode=mode).to(x.device)
    baseline(*_make_example_arguments(x))
    return baseline


def _export_onnx(net: UNet, x: Tensor) -> bytes:
    plain = _make_inference_net(net, x)
    program = torch.onnx.export(plain, _make_example_arguments(x), input_names=["x", "level"], verbose=False)
    return program.model_proto.SerializeToString()


def build_onnx_runtime(net: UNet, x: Tensor) -> Net:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise spin on after a call, and slow whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_export_onnx(net, x), options, providers=["CPUExecutionProvider"])
    return lambda x, level: torch.from_numpy(session.run(None, {"x": x.numpy(), "level": level.numpy()})[0])


def _import_openvino() -> Any:
    """OpenVINO reports usage as soon as it is imported. Denied its telemetry package, it takes a stub."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    return openvino


def has_openvino_bf16() -> bool:
    return "BF16" in _import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _quantise_model(model: Any, example: tuple[Tensor, Tensor]) -> Any:
    """NNCF's post-training int8, with its preset for speed. It is calibrated on the input that is timed."""
    import nncf

    nncf.set_log_level(logging.ERROR)
    calibration = nncf.Dataset([[values.numpy() for values in example]])
    return nncf.quantize(model, calibration, preset=nncf.QuantizationPreset.PERFORMANCE, subset_size=1)


def build_openvino(
    net: UNet, x: Tensor, *, precision: str = "f32", int8: bool = False, through_onnx: bool = False
) -> Net:
    """The precision is always stated: left alone, OpenVINO takes bf16 wherever the processor has it."""
    ov = _import_openvino()
    if precision == "bf16" and not has_openvino_bf16():
        raise NotImplementedError("this processor has no bf16 instructions")
    example = _make_example_arguments(x)
    if through_onnx:
        model = ov.Core().read_model(_export_onnx(net, x))
    else:
        model = ov.convert_model(torch.export.export(_make_inference_net(net, x), example))
    model.reshape({index: list(values.shape) for index, values in enumerate(example)})
    if int8:
        model = _quantise_model(model, example)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "ENABLE_HYPER_THREADING": True,  # the latency hint alone may give it fewer threads than torch has
    }
    request = ov.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda x, level: torch.from_numpy(request.infer([x.numpy(), level.numpy()], share_inputs=True)[0])


# The best layout, compiler mode and conversion depend on the machine, so all are timed: report the fastest.
CPU_BASELINES: dict[str, Factory] = {
    "eager": build_eager,
    "eager-channels-last": partial(build_eager, channels_last=True),
    "compile": build_compiled,
    "compile-max-autotune": partial(build_compiled, mode="max-autotune"),
    "onnxruntime": build_onnx_runtime,
    "openvino": build_openvino,
    "openvino-onnx": partial(build_openvino, through_onnx=True),
    "openvino-bf16": partial(build_openvino, precision="bf16"),
    "openvino-int8": partial(build_openvino, int8=True),
    "openvino-int8-bf16": partial(build_openvino, int8=True, precision="bf16"),  # between the convolutions
}
GPU_BASELINES: dict[str, Factory] = {
    "eager-fp32": build_eager,
    "eager-fp16": partial(build_eager, channels_last=True, dtype=torch.float16),
    "compile-fp16": partial(build_compiled, dtype=torch.float16),
    "compile-fp16-max-autotune": partial(
        build_compiled, mode="max-autotune-no-cudagraphs", dtype=torch.float16
    ),
}
