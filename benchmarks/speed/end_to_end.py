"""End-to-end latency: python -m benchmarks.speed.end_to_end DATA [--old CHECKOUT] [PART...]

Every figure is a whole command's wall-clock time, start-up included, but for `compiled`. Run it alone.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

from benchmarks.common.dicom_series import write_series

CHECKOUT = Path(__file__).resolve().parents[2]


def time_commands(*commands: list[object], checkout: Path = CHECKOUT) -> float:
    """Start `commands` concurrently, and return the seconds until the last one exits."""
    start, environment = time.monotonic(), os.environ | {"PYTHONPATH": str(checkout)}
    jobs = [
        subprocess.Popen(
            [sys.executable, "-m", "fastdiff", *map(str, command)],
            cwd=checkout,
            env=environment,
            stdout=subprocess.DEVNULL,
        )
        for command in commands
    ]
    if any([job.wait() for job in jobs]):  # noqa: C419 - every job is waited for
        sys.exit(f"failed: {commands}")
    return time.monotonic() - start


class Benchmarks:
    def __init__(self, data: Path, directory: Path, old: Path | None) -> None:
        self.directory, self.old, self.model = directory, old, directory / "model"
        self.train = [
            "train",
            "denoise",
            "--input",
            data / "ct/train/low",
            "--target",
            data / "ct/train/full",
        ]
        seconds = time_commands([*self.train, "--minutes", 0.25, "--out", self.model])
        print(f"train --minutes 0.25: {seconds:.1f} s")

    def _make_predict_command(self, model: Path, series: Path, out: str) -> list[object]:
        return ["predict", model, series, "--steps", 1, "--out", self.directory / out]

    def time_concurrent(self) -> None:
        series = write_series(self.directory / "series200", 512, 200)
        for name, command in {
            "train": lambda out: [*self.train, "--iterations", 300, "--out", self.directory / f"train {out}"],
            "predict": lambda out: self._make_predict_command(self.model, series, f"predict {out}"),
        }.items():
            alone, together = (
                time_commands(command("alone")),
                time_commands(command("first"), command("second")),
            )
            print(f"{name}: {alone:.1f} s alone, {together:.1f} s for two at once: {together / alone:.2f}×")

    def time_series(self) -> None:
        series = write_series(self.directory / "series600", 512, 600)
        new = time_commands(self._make_predict_command(self.model, series, "new"))
        print(f"the default denoiser on 600 DICOM slices of 512×512: {new:.1f} s")
        if self.old:
            model = self.directory / "old model"
            time_commands([*self.train, "--iterations", 20, "--out", model], checkout=self.old)
            old = time_commands(self._make_predict_command(model, series, "old"), checkout=self.old)
            print(f"  the old checkout's: {old:.1f} s, or {old / new:.2f}×")

    def time_compiled(self) -> None:
        import torch

        import fastdiff

        sampler, condition = fastdiff.load(self.model, "cpu").sampler, torch.rand(1, 1, 256, 256)
        for name, call in {
            "model.sampler": sampler,
            "compiled": torch.compile(sampler, fullgraph=True),
        }.items():
            times = sorted(timeit.repeat(partial(call, condition), number=1, repeat=41))
            print(f"{name} at 256×256: {1000 * times[20]:.1f} ms")


def main() -> None:
    names = ["concurrent", "series", "compiled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=names, help=", ".join(names))
    parser.add_argument("--old", type=lambda text: Path(text).resolve(), help="a built checkout to compare")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        parts = Benchmarks(arguments.data.resolve(), Path(directory), arguments.old)
        for name in arguments.parts:
            getattr(parts, f"time_{name}")()


if __name__ == "__main__":
    main()
