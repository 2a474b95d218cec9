"""What a device supports, and a description of it."""

import platform
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import torch

from fastdiff.ops import extension

MIN_BF16_CAPABILITY = 80  # which the Triton kernels need too
MIN_FP8_CAPABILITY = 89


def get_capability(device: torch.device) -> int:
    """90 for sm_90, and 0 for anything but an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def supports_triton(device: torch.device) -> bool:
    return get_capability(device) >= MIN_BF16_CAPABILITY and find_spec("triton") is not None


def get_default_precision(device: torch.device, training: bool) -> str:
    """Gradients underflow in fp16, so a GPU without bf16 trains in fp32."""
    if device.type != "cuda":
        return "fp32"
    if not training:
        return "fp16"
    return "bf16" if torch.version.hip or get_capability(device) >= MIN_BF16_CAPABILITY else "fp32"


def describe_machine(device: torch.device) -> dict[str, str]:
    """The hardware and libraries that a validation result depends on. It names no user, host or path."""
    description = {"device": f"{platform.machine()} {device.type}", "torch": str(torch.__version__)}
    with suppress(metadata.PackageNotFoundError):
        description["triton"] = metadata.version("triton")
    if device.type == "cpu":
        return description | {
            "device": extension.instruction_set(),
            "threads": str(torch.get_num_threads()),
        }
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        sm_count = properties.multi_processor_count
        description["device"] = f"{properties.name}, sm_{get_capability(device)}, {sm_count} multiprocessors"
        with suppress(RuntimeError):  # another cuDNN than torch was built with
            description["cudnn"] = str(torch.backends.cudnn.version())
        with suppress(OSError):
            description["driver"] = Path("/sys/module/nvidia/version").read_text().strip()
    return description
