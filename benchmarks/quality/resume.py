"""SIGKILL training runs at random moments, resume them, and compare their bits with a whole run's."""

import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch

from benchmarks.common.datasets import make_parser, resolve_dataset


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()
    (source,), target = resolve_dataset(args.data, "denoise", "train")
    options = "--input", source, "--target", target, "--iterations=100", "--batch-size=2", "--device=cpu"

    def start_training(run: Path) -> subprocess.Popen:
        command = [sys.executable, "-m", "fastdiff", "train", "denoise", *options, "--resume", "--out", run]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        while not run.exists() and process.poll() is None:
            time.sleep(0.001)
        return process

    def read_tensors(run: Path) -> dict[str, torch.Tensor]:
        files = "model.safetensors", "training/state.safetensors"
        return {name: t for file in files for name, t in safetensors.torch.load_file(run / file).items()}

    with tempfile.TemporaryDirectory() as directory:
        uninterrupted, rng, identical_count = Path(directory, "whole"), random.Random(0), 0
        process, start_time = start_training(uninterrupted), time.monotonic()
        process.wait()
        duration, expected = time.monotonic() - start_time, read_tensors(uninterrupted)
        for index in range(args.runs):
            run = Path(directory, str(index))
            while True:
                process = start_training(run)
                time.sleep(rng.uniform(0, 0.8 * duration))  # the rest is the interpreter's exit
                process.kill()
                if process.wait() < 0:
                    break
                shutil.rmtree(run)  # it had finished, which proves nothing
            resumed = start_training(run).wait() == 0 and read_tensors(run)
            identical_count += bool(
                resumed and all(torch.equal(resumed[name], expected[name]) for name in expected)
            )
            print(f"{identical_count} of {index + 1} killed runs resumed to the same bits", flush=True)


if __name__ == "__main__":
    main()
