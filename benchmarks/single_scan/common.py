"""What the single-scan benchmarks share: cached results, the gain in dB and the command line."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

import fastdiff
from fastdiff import Scan

BASELINE_SECONDS = 60.0  # a learned baseline's training budget, which is the commands' default
SPLIT = "test"


class ResultCache:
    """Stores each result in `directory`, and computes only those that are missing."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        directory.mkdir(parents=True, exist_ok=True)

    def run_baseline(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        if not (path := self.directory / f"{name}.npy").exists():
            np.save(path, compute().astype(np.float32))
        return np.load(path)

    def run_command(self, name: str, scan: Scan, command: str, *options: object) -> Scan:
        """Run `fastdiff COMMAND` on `scan`, and keep its model as `NAME model`."""
        source, output, model = (self.directory / f"{name} {x}" for x in ("input.nii", "result.nii", "model"))
        log_path = self.directory / f"{name}.log"
        if not output.exists():
            fastdiff.write(scan, source, overwrite=True)
            arguments = map(str, [command, source, "--out", output, "--keep", model, *options])
            start = os.times()
            process = subprocess.run(
                [sys.executable, "-m", "fastdiff", *arguments], check=True, capture_output=True
            )
            *_, user, system, elapsed = np.subtract(os.times(), start)
            log_path.write_bytes(process.stdout + b"%.0f s, %.0f s of CPU\n" % (elapsed, user + system))
        print(f"{name}: {log_path.read_text().splitlines()[-1]}")
        return fastdiff.read(output)


def compute_gain_db(error_before: np.ndarray, error_after: np.ndarray) -> float:
    return float(10 * np.log10(np.mean(error_before**2) / np.mean(error_after**2)))


def iterate_brains(data_directory: Path, split: str) -> Iterator[tuple[str, Scan]]:
    for path in sorted(data_directory.glob(f"brains/{split}/*/flair.nii.gz")):
        scan = fastdiff.read(path)
        yield path.parent.name, Scan(scan.data.astype(np.float32), scan.affine)


def run_parts(description: str | None, parts: Mapping[str, Callable[[Path, ResultCache], None]]) -> None:
    """Parse `DATA RESULTS [PART...]`, and run the named parts or else all."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("parts", nargs="*", default=[*parts], help=", ".join(parts))
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.data, ResultCache(arguments.results))
