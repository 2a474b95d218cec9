"""The timed workloads: a network call, a sampling loop and a training step, for fastdiff or a baseline."""

import copy
from collections.abc import Callable
from importlib import metadata

import numpy as np
import torch
from cpuinfo import get_cpu_info  # comes with pytest-benchmark

from benchmarks.speed import baselines
from benchmarks.speed.models import get_hyperparameters
from fastdiff import Model, Sampler, Schedule, ops
from fastdiff.config.training import Hyperparameters
from fastdiff.methods import Method, create_method
from fastdiff.methods.base import TrainingBatch
from fastdiff.ops import reference
from fastdiff.training.optimiser import MOMENTUM
from fastdiff.training.step import TrainingStep

Call = Callable[[], torch.Tensor]
FASTDIFF_CONFIGS = {
    "cpu": {"fastdiff": ("auto", "int16"), "fastdiff-fp32": ("auto", "fp32")},
    "cuda": {
        "fastdiff": ("auto", "fp16"),
        "fastdiff-torch": ("torch", "fp16"),
        "fastdiff-cudnn": ("cudnn", "fp16"),
        "fastdiff-triton": ("triton", "fp16"),
        "fastdiff-cuda": ("cuda", "fp16"),
        "fastdiff-triton-fp8": ("triton", "fp8"),
        "fastdiff-cuda-fp8": ("cuda", "fp8"),
    },
}
BASELINES = {"cpu": baselines.CPU_BASELINES, "cuda": baselines.GPU_BASELINES}
TRAINERS = {
    "cpu": ["fastdiff", "eager", "eager-channels-last", "compile"],
    "cuda": [
        "fastdiff",
        "fastdiff-torch",
        "fastdiff-cudnn",
        "fastdiff-cuda",
        "compile",
        "compile-max-autotune",
    ],
}


def describe_machine() -> dict[str, str]:
    installed = {distribution.name: distribution.version for distribution in metadata.distributions()}
    return {
        "processor": f"{get_cpu_info()['brand_raw']}, {ops.instruction_set()}",
        "threads": str(torch.get_num_threads()),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
    } | {
        name: installed[name] for name in ("torch", "triton", "openvino", "onnxruntime") if name in installed
    }


def wrap_synchronised(call: Call, device: str) -> Call:
    """The same call, returning only after the GPU has synchronised."""

    def call_and_wait() -> torch.Tensor:
        result = call()
        torch.cuda.synchronize()
        return result

    return call_and_wait if device == "cuda" else call


def build_network_call(name: str, model: Model, x: torch.Tensor) -> Call:
    """One call of the network."""
    device = model.plan.device.type
    x, level = x.to(device), model.spec.levels[-1]
    if name in FASTDIFF_CONFIGS[device]:
        plan = Model(model.spec, model.net, *FASTDIFF_CONFIGS[device][name]).plan
        call = torch.no_grad()(lambda x: ops.call_at_level(model.net, x, level))
        return wrap_synchronised(lambda: plan.run(call, x), device)
    net = BASELINES[device][name](model.net, x)
    return wrap_synchronised(lambda: ops.call_at_level(net, x, level), device)


def build_sampling_call(name: str, model: Model, shape: tuple[int, int, int]) -> Call:
    """One whole sampling loop on a (batch, height, width). On a GPU, every loop is one CUDA graph."""
    device = next(model.net.parameters()).device.type
    generator = torch.Generator().manual_seed(0)
    condition, noise = torch.randn(2, shape[0], 1, *shape[1:], generator=generator).to(device)
    sampler: torch.nn.Module
    if name in FASTDIFF_CONFIGS[device]:
        sampler = Model(model.spec, model.net, *FASTDIFF_CONFIGS[device][name]).sampler
    else:
        net = BASELINES[device][name](model.net, torch.cat([condition, noise], 1))
        sampler = Sampler(net, Schedule(model.spec.levels), graph=name != "eager-fp32")
    return wrap_synchronised(lambda: sampler(condition, noise), device)


def _make_batch(method: Method, shape: tuple[int, int, int], device: str) -> TrainingBatch:
    layout = method.layout
    channels = layout.image_channels if method.config.name == "recorrupted" else layout.state_channels
    condition = torch.randn(shape[0], layout.context_channels + layout.coarse_channels, *shape[1:])
    target, noise = torch.randn(2, shape[0], channels, *shape[1:])
    target = (target > 0).float() if layout.labels else target
    level_indices = torch.from_numpy(method.draw_level_indices(shape[0], 1, np.random.default_rng(0)))
    tensors = condition, target, noise, level_indices, torch.ones_like(noise[:, :1])
    return TrainingBatch(*(tensor.to(device) for tensor in tensors))


def _make_muon_step(weights: list[torch.Tensor], hyperparameters: Hyperparameters) -> Callable[[], None]:
    """The same update as ours in torch's ops, on views of a Conv2d's weights."""
    order = (1, 2, 3, 0) if weights[0].is_contiguous() else (2, 3, 1, 0)
    views = [weight.detach().permute(order) for weight in weights]
    momenta, rate = (
        [torch.zeros_like(view) for view in views],
        weights[0].new_tensor(hyperparameters.muon_rate),
    )

    def apply_muon() -> None:
        for view, weight in zip(views, weights, strict=True):
            view.grad = weight.grad.permute(order)
        reference.apply_muon_step(views, momenta, rate, hyperparameters.weight_decay, MOMENTUM)

    return apply_muon


def build_training_call(name: str, model: Model, shape: tuple[int, int, int]) -> Call:
    """Noise, forward, loss, backward, the recipe's optimiser and the running average; in bf16 on a GPU."""
    device = model.plan.device.type
    method = create_method(model.spec.method, model.spec.layout)
    batch, hyperparameters = _make_batch(method, shape, device), get_hyperparameters(model.spec, device)
    if name in FASTDIFF_CONFIGS[device]:
        plan = ops.prepare(
            copy.deepcopy(model.net), backend=FASTDIFF_CONFIGS[device][name][0], training=shape
        )
        step = TrainingStep(method, plan, hyperparameters)
        return wrap_synchronised(lambda: step(batch, 0, 0.0), device)

    plain = baselines.PlainUNet(model.net).to(device)
    plain = plain if name == "eager" else plain.to_channels_last()
    modes = {
        "compile": "reduce-overhead" if device == "cuda" else None,
        "compile-max-autotune": "max-autotune",
    }
    objective = method.create_objective(method.precondition(plain)).to(device)
    if name in modes:
        torch.compiler.reset()  # or it counts each case as a recompilation of the one before
        objective = torch.compile(objective, mode=modes[name], dynamic=False)
    weights = list(plain.parameters())
    inner = (
        torch.nn.ModuleList([plain.down, plain.middle, plain.up]).parameters()
        if hyperparameters.muon_rate
        else ()
    )
    kernels = dict.fromkeys(weight for weight in inner if weight.shape[2:] == (3, 3))
    adam = torch.optim.Adam([weight for weight in weights if weight not in kernels], 2e-5, fused=True)
    optimisers = [adam.step, _make_muon_step([*kernels], hyperparameters)] if kernels else [adam.step]
    average = [weight.detach().clone() for weight in weights]

    def run_training_step() -> torch.Tensor:
        plain.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = objective(batch)
        loss.backward()
        with torch.no_grad():
            for optimiser in optimisers:
                optimiser()
            torch._foreach_lerp_(average, weights, 1e-3)
        return loss

    return wrap_synchronised(run_training_step, device)


BUILDERS = {"network": build_network_call, "sampling": build_sampling_call, "training": build_training_call}
