"""The back ends that can run a network on a device."""

import torch

from fastdiff.ops import devices, extension
from fastdiff.ops.autotune.spec import Size
from fastdiff.ops.dispatch import BackendConfig, supports_precision


def get_benchmark_size(device: torch.device) -> Size:
    """The input size at which sampling is validated and timed."""
    if device.type != "cuda":
        return 1, 256, 256
    return 16 if torch.cuda.get_device_properties(device).total_memory > 10e9 else 4, 256, 256


def list_candidates(device: torch.device, precision: str, training: bool, fp8: bool) -> list[BackendConfig]:
    """The first needs no validation. If it is the only one, as on a CPU, nothing is timed or cached."""
    if device.type == "cpu" and (
        precision == "int16" or (precision == "fp32" and extension.can_use_cpu_engine())
    ):
        return [BackendConfig("native", precision)]
    # In float32 the kernels use no tensor cores.
    if precision == "fp32" or not devices.supports_triton(device):
        return [BackendConfig("torch", precision)]
    backends, capability = ["torch", "cudnn", "triton"], devices.get_capability(device)
    if capability == 90 and hasattr(extension.MODULE, "cuda_conv"):
        backends.append("cuda")
    candidates = [BackendConfig(backend, precision) for backend in backends]
    if fp8 and not training and capability >= devices.MIN_FP8_CAPABILITY:
        candidates += [BackendConfig(name, "fp8") for name in backends if supports_precision(name, "fp8")]
    return candidates
