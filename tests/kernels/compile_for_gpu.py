"""Compile the kernels for a GPU that need not be here, and print what each one takes, as JSON.

    python -m tests.kernels.compile_for_gpu 90 [--networks]

The ops run as usual, on empty CPU tensors, but each launch stops after compiling. So what is compiled is
what the GPU would run, with the same tiles, alignment hints and constants.
"""

import argparse
import json
import re
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from fastdiff import ops
from fastdiff.kernels import device
from fastdiff.nets import SIZES, UNet
from tests.kernels.sass import dump_cubin, find_register_operands


def emulate_device(capability):
    """Returns the dictionary that collects the compiled kernels."""
    compiled, run = {}, JITFunction.run

    def compile_only(kernel, *arguments, **settings):
        binary = run(kernel, *arguments, **{**settings, "warmup": True})
        types = [str(x.dtype) for x in arguments if isinstance(x, torch.Tensor)]
        compiled[binary.hash] = binary, {**settings, "types": types}

    JITFunction.run = compile_only
    device.get_properties = lambda _: (device.H100 if capability == 90 else device.A100)._replace(
        capability=capability
    )
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    return compiled


def launch_conv(batch, side, inputs, outputs, dtype, groups=None, shortcut=(), resample="none"):
    def make_feature(channels):
        return ops.Feature(torch.empty(batch, side, side, channels, dtype=dtype))

    norm = None if groups is None else ops.Norm(torch.empty(inputs), torch.empty(inputs), groups)
    residual = (
        ops.Shortcut([*map(make_feature, shortcut)], torch.empty(sum(shortcut), outputs))
        if shortcut
        else None
    )
    weight, bias = torch.zeros(3, 3, inputs, outputs), torch.empty(batch, outputs)
    ops.norm_conv([make_feature(inputs)], norm, weight, bias, residual, resample)


def launch_each_kernel(capability):
    """Every kernel, and every tile of the table with its heaviest epilogue."""
    x, levels = torch.empty(2, 1, 181, 217), torch.empty(2)
    ops.ddim_step(x, x.half(), 0.1, 0.2)
    ops.add_noise(x, x, levels, "v")
    ops.heat_pair(x, levels, levels, x, 0.01)

    parts = [ops.Feature(torch.empty(2, 8, 8, 128, dtype=torch.bfloat16, requires_grad=True)) for _ in "ab"]
    norm = ops.Norm(torch.empty(256), torch.empty(256), 32)
    y = ops.norm_conv(parts, norm, torch.zeros(3, 3, 256, 1), torch.zeros(1, 1)).data
    y.backward(torch.zeros_like(y))

    launch_conv(16, 64, 128, 128, torch.float16, shortcut=(128, 128))
    launch_conv(
        2, 128, 128, 128, torch.float16, shortcut=(128, 128)
    )  # wide enough for rows of the large tile
    launch_conv(1, 64, 256, 256, torch.float16)  # and of the small one
    launch_conv(1, 16, 512, 512, torch.bfloat16, shortcut=(512, 256))  # split
    launch_conv(16, 32, 128, 128, torch.float16, resample="up")
    launch_conv(1, 128, 2, 128, torch.float16)  # a stem, too narrow for descriptors
    launch_conv(16, 32, 64, 64, torch.float32, resample="down")
    if capability >= 89:
        with ops.using("triton", "fp8"):
            launch_conv(16, 64, 128, 128, torch.float16, 32, (128, 128))
            launch_conv(2, 128, 128, 128, torch.float16, 32, (128, 128))


def launch_networks(capability):
    """Every launch of each size of UNet when it samples. This takes minutes."""
    for size, batch, image in [
        ("paper", 16, (256, 256)),
        ("paper", 1, (256, 256)),
        ("base", 3, (181, 217)),
        ("tiny", 3, (240, 240)),
    ]:
        net = UNet(2, 1, SIZES[size]).requires_grad_(False)
        for precision in ("fp16", "fp8") if capability >= 89 else ("fp16",):
            with ops.using("triton", precision):
                net(torch.zeros(batch, 2, *image), torch.zeros(batch))


def describe_kernel(binary, settings):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = dump_cubin("resource-usage", file.name)
        ptx = binary.asm["ptx"]
        sass = dump_cubin("sass", file.name) if "wgmma" in ptx else ""
    return {
        "name": binary.name,
        "settings": settings,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),  # where spilled registers go
        "shared": binary.metadata.shared,
        "register_operands": find_register_operands(sass),
        "uses": [name for name in ("wgmma", "mma.sync", "cp.async.bulk", "e4m3", "atom.") if name in ptx],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capability", type=int)
    parser.add_argument("--networks", action="store_true", help=launch_networks.__doc__)
    options = parser.parse_args()
    kernels = emulate_device(options.capability)
    with ops.using("triton"):
        (launch_networks if options.networks else launch_each_kernel)(options.capability)
    for kernel in kernels.values():
        print(json.dumps(describe_kernel(*kernel)))
