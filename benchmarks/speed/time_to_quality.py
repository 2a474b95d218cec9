"""The default denoiser against networks in plain torch: test PSNR against CPU time, on one thread.

Every point is a whole run, whose rate falls to zero within its own budget. See docs/speed.md.
"""

import itertools
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from monai.networks.nets import UNet
from torch import Tensor, nn

from benchmarks.common.datasets import (
    compute_scores,
    make_parser,
    pair_paths,
    print_row,
    resolve_dataset,
    train_or_resume,
)
from fastdiff import scans
from fastdiff.checkpoints.serialisation import read_json, write_json
from fastdiff.evaluation import psnr, to_unit_range
from fastdiff.training import trainer

_BATCH, _CROP = 8, 48
_RATES = (1e-3, 3e-3, 1e-2)
_WINDOW = scans.Intensity.parse("ct").compute_window(np.zeros(1))


def _make_dncnn(norms: bool, depth: int = 8, width: int = 32) -> nn.Module:
    layers = [nn.Conv2d(3, width, 3, padding=1), nn.ReLU(True)]
    for _ in range(depth - 2):
        layers += [nn.Conv2d(width, width, 3, padding=1), *[nn.BatchNorm2d(width)] * norms, nn.ReLU(True)]
    return nn.Sequential(*layers, nn.Conv2d(width, 1, 3, padding=1))


BASELINES: dict[str, Callable[[], nn.Module]] = {
    "DnCNN": lambda: _make_dncnn(norms=True),
    "DnCNN without norms": lambda: _make_dncnn(norms=False),
    "MONAI UNet": lambda: UNet(2, 3, 1, (32, 64, 128), (2, 2), num_res_units=2, norm="batch"),
}


def _load_cases(data: Path, split: str) -> list[Tensor]:
    """Each is (S, 4, H, W) in [0, 1]: the three low-dose slices that fastdiff sees too, and the full dose."""
    (low,), full = resolve_dataset(data, "denoise", split)
    cases = []
    for paths in pair_paths(low, full).values():
        stacks = (scans.to_stack(scans.read(path), "axial")[0].astype(np.float32) for path in paths)
        noisy, clean = (torch.from_numpy(to_unit_range(stack, _WINDOW)).float() for stack in stacks)
        padded = torch.cat([noisy[:1], noisy, noisy[-1:]])
        cases.append(torch.cat([padded[:-2], noisy, padded[2:], clean], 1))
    return cases


class Baseline:
    """It predicts the noise, with input and output standardised. Adam's rate warms up, then falls to zero."""

    def __init__(self, name: str, slices: Tensor, bf16: bool) -> None:
        torch.manual_seed(0)
        self.net, self.slices, self.bf16 = (
            BASELINES[name]().to(memory_format=torch.channels_last),
            slices,
            bf16,
        )
        self.mean, self.std = slices[:, 1].mean(), slices[:, 1].std()
        self.noise = (slices[:, 1] - slices[:, 3]).std()

    def _denoise(self, slices: Tensor) -> Tensor:
        x = ((slices[:, :3] - self.mean) / self.std).contiguous(memory_format=torch.channels_last)
        return slices[:, 1] - self.noise * self.net(x)[:, 0].float()

    def _sample_batch(self, rng: np.random.Generator) -> Tensor:
        corners = rng.integers(
            np.subtract(self.slices[:, 0].shape, (0, _CROP - 1, _CROP - 1)), size=(_BATCH, 3)
        )
        crops = torch.stack([self.slices[s, :, y : y + _CROP, x : x + _CROP] for s, y, x in corners])
        return crops.rot90(int(rng.integers(4)), (2, 3)).flip([3] * int(rng.integers(2)))

    def train(self, rate: float, seconds: float) -> "Baseline":
        optimiser = torch.optim.Adam(self.net.parameters(), rate, (0.9, 0.99), fused=True)
        rng, start = np.random.default_rng(0), time.process_time()
        while (progress := (time.process_time() - start) / seconds) < 1:
            optimiser.param_groups[0]["lr"] = rate * min(progress / 0.05, 1) * (1 - progress)
            batch = self._sample_batch(rng)
            with torch.autocast("cpu", torch.bfloat16, self.bf16):
                denoised = self._denoise(batch)
            optimiser.zero_grad()
            (F.mse_loss(denoised, batch[:, 3]) / self.noise**2).backward()
            optimiser.step()
        return self

    @torch.no_grad()
    def compute_psnr(self, cases: Sequence[Tensor]) -> float:
        self.net.eval()
        return float(np.mean([psnr(self._denoise(x).clamp(0, 1).numpy(), x[:, 3].numpy()) for x in cases]))


def _measure_baseline_curve(data: Path, budgets: Sequence[float], bf16: bool) -> dict:
    """Network and rate are chosen on each training scan's last two slices, at the smallest budget."""
    cases, tests = _load_cases(data, "train"), _load_cases(data, "test")
    slices, validation_cases = torch.cat([x[:-2] for x in cases]), [x[-2:] for x in cases]
    validation_psnr = {}
    for name, rate in itertools.product(BASELINES, _RATES):
        validation_psnr[name, rate] = (
            Baseline(name, slices, bf16).train(rate, budgets[0]).compute_psnr(validation_cases)
        )
        print(f"{name}, rate {rate:g}: validation PSNR {validation_psnr[name, rate]:.2f}", flush=True)
    name, rate = max(validation_psnr, key=validation_psnr.__getitem__)
    psnr_values = [
        Baseline(name, slices, bf16).train(rate, seconds).compute_psnr(tests) for seconds in budgets
    ]
    return {"name": f"{name}, rate {rate:g}", "seconds": budgets, "psnr": psnr_values}


def _measure_fastdiff_curve(data: Path, budgets: Sequence[float]) -> dict:
    """`total_seconds` also counts what `train` does before and after its loop."""
    total_seconds, psnr_values = [], []
    for seconds in (0.1, *budgets):  # the first pays for the imports, which the baselines' times exclude
        clock, start = SimpleNamespace(monotonic=time.process_time), time.process_time()
        with tempfile.TemporaryDirectory() as directory, mock.patch.object(trainer, "time", clock):
            options = {"minutes": seconds / 60, "device": "cpu"}
            model = train_or_resume(
                Path(directory, "run"), "denoise", *resolve_dataset(data, "denoise", "train"), **options
            )
            total_seconds.append(time.process_time() - start)
            psnr_values.append(compute_scores(data, "denoise", model)["psnr"])
    return {"seconds": budgets, "total_seconds": total_seconds[1:], "psnr": psnr_values[1:]}


def interpolate_time_to_score(
    expected: float, seconds: Sequence[float], psnr_values: Sequence[float]
) -> float:
    """Interpolated in the logarithm of time, after the last run that fell short. NaN outside the curve."""
    monotonic_scores = np.minimum.accumulate(psnr_values[::-1])[::-1]
    return float(np.exp(np.interp(expected, monotonic_scores, np.log(seconds), left=np.nan, right=np.nan)))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--baseline-seconds", type=float, nargs="+", default=[10, 20, 40, 80])
    parser.add_argument("--seconds", type=float, nargs="+", default=[2.8, 4, 5.6, 8, 11, 16, 23, 32, 45, 64])
    parser.add_argument("--bf16", action="store_true", help="for baselines, where the processor has it")
    args = parser.parse_args()
    torch.set_num_threads(1)
    directory = args.out / "time-to-quality"

    def load_or_measure(name: str, measure: Callable[..., dict], *settings: object) -> dict:
        path, key = directory / f"{name}.json", repr((args.data.resolve(), *settings))
        if not path.exists() or read_json(path)["key"] != key:
            write_json(path, measure(args.data, *settings) | {"key": key})
        return read_json(path)

    baseline_curve = load_or_measure(
        "baseline-bf16" if args.bf16 else "baseline",
        _measure_baseline_curve,
        sorted(args.baseline_seconds),
        args.bf16,
    )
    fastdiff_curve = load_or_measure("fastdiff", _measure_fastdiff_curve, sorted(args.seconds))
    print_row("test PSNR", baseline_curve["name"], "fastdiff's loop", "all of `train`")
    for seconds, expected in zip(baseline_curve["seconds"], baseline_curve["psnr"], strict=True):
        times = (
            interpolate_time_to_score(expected, fastdiff_curve[key], fastdiff_curve["psnr"])
            for key in ("seconds", "total_seconds")
        )
        cells = ("off its curve" if np.isnan(x) else f"{x:.1f} s ({seconds / x:.1f}×)" for x in times)
        print_row(f"{expected:.2f}", f"{seconds:g} s", *cells)

    figure = Figure(figsize=(5, 3), layout="constrained")
    axes = figure.subplots()
    for label, curve in {"fastdiff": fastdiff_curve, baseline_curve["name"]: baseline_curve}.items():
        axes.semilogx(curve["seconds"], curve["psnr"], ".-", label=label)
    axes.set(xlabel="training, CPU seconds", ylabel="test PSNR, dB")
    axes.legend()
    figure.savefig(directory / "curves.png", dpi=100)


if __name__ == "__main__":
    main()
