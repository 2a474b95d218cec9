"""Each op on our back end, in plain torch, and under torch.compile."""

import math

import pytest
import torch

from benchmarks.speed.workloads import wrap_synchronised
from fastdiff import ops

IMPLEMENTATIONS = pytest.mark.parametrize("implementation", ["fastdiff", "torch", "compile"])


def measure_op(benchmark, device, implementation, function, *arguments, tolerance=1e-4):
    """No time is reported for a wrong result."""
    with torch.no_grad():
        with ops.using("torch"):
            expected = function(*arguments)
        timed = (
            torch.compile(function, fullgraph=True, dynamic=False)
            if implementation == "compile"
            else function
        )
        with ops.using(
            {"cpu": "native", "cuda": "triton"}[device] if implementation == "fastdiff" else "torch"
        ):
            assert (timed(*arguments) - expected).float().norm() < tolerance * expected.float().norm()
            benchmark(wrap_synchronised(lambda: timed(*arguments), device))


@IMPLEMENTATIONS
@pytest.mark.parametrize(("side", "inputs", "outputs"), [(256, 128, 128), (64, 512, 256), (16, 512, 512)])
def test_norm_conv(benchmark, device, implementation, side, inputs, outputs):
    benchmark.group = f"norm_conv {side}², {inputs}→{outputs}, {device}"
    batch, dtype, tolerance = (1, torch.float32, 1e-4) if device == "cpu" else (16, torch.float16, 3e-3)
    with torch.device(device):
        x, norm = torch.randn(batch, side, side, inputs, dtype=dtype), ops.Norm(*torch.randn(2, inputs), 32)
        weight, bias = torch.randn(3, 3, inputs, outputs) / 50, torch.randn(1, outputs)

    def run_layer(x):
        return ops.norm_conv([ops.Feature(x)], norm, weight, bias).data

    measure_op(benchmark, device, implementation, run_layer, x, tolerance=tolerance)


@IMPLEMENTATIONS
def test_ddim_step(benchmark, device, implementation):
    benchmark.group = f"ddim_step, {device}"
    x, output = torch.randn(2, 16, 1, 256, 256, device=device)
    measure_op(
        benchmark,
        device,
        implementation,
        lambda x, output: ops.ddim_step(x, output, 0.3, 0.6, "v"),
        x,
        output,
    )


@IMPLEMENTATIONS
def test_add_noise(benchmark, device, implementation):
    benchmark.group = f"add_noise, {device}"
    arguments = *torch.randn(2, 16, 1, 256, 256, device=device), torch.rand(16, device=device)
    measure_op(
        benchmark,
        device,
        implementation,
        lambda *tensors: torch.stack(ops.add_noise(*tensors, "v")),
        *arguments,
    )


def compute_heat_by_fft(u, sigma):
    """Makhoul's DCT along each axis, by one real FFT of the same length. The sides must be even."""
    for _ in range(2):
        n = u.shape[-1]
        k = torch.arange(n // 2 + 1, device=u.device)
        twiddle = torch.exp(-0.5j * math.pi * k / n)
        spectrum = torch.fft.rfft(torch.cat([u[..., ::2], u[..., 1::2].flip(-1)], -1)) * twiddle
        low, high = (
            torch.exp(-((math.pi * f / n * sigma[:, None, None, None]) ** 2) / 2) for f in (k, n - k)
        )
        even, odd = torch.fft.irfft(
            torch.complex(spectrum.real * low, spectrum.imag * high) / twiddle, n
        ).chunk(2, -1)
        u = torch.stack([even, odd.flip(-1)], -1).flatten(-2).mT
    return u


@pytest.mark.parametrize("implementation", ["fastdiff", "torch", "compile", "fft"])
@pytest.mark.parametrize("side", [128, 512])
def test_heat(benchmark, device, implementation, side):
    if (device, implementation) == ("cuda", "compile"):
        pytest.skip("compiled for a GPU, the reference computes in float64, so it is no fair baseline")
    benchmark.group = f"heat 64 × {side}², {device}"
    u = torch.rand(64, 1, side, side, device=device)
    sigma = torch.logspace(math.log10(0.5), math.log10(side / 2), 64, device=device)
    torch.testing.assert_close(compute_heat_by_fft(u, sigma), ops.heat(u, sigma), atol=1e-5, rtol=0)
    measure_op(
        benchmark,
        device,
        implementation,
        compute_heat_by_fft if implementation == "fft" else ops.heat,
        u,
        sigma,
    )
