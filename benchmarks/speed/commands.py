"""Each command's time and peak memory, start-up included, on a small and a large input. Needs GNU time."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common.datasets import print_row
from benchmarks.common.dicom_series import write_series
from benchmarks.speed import models
from fastdiff import scans

COMMANDS = """
--help
info
info cases4/0.nii.gz
info series600
train denoise --input cases4 --target cases4 --iterations 20 --intensity ct --out tiny
train denoise --input cases40 --target cases40 --iterations 20 --intensity ct --out tiny40
predict tiny cases4 --steps 1 --out out4
predict tiny cases40 --steps 1 --out out40
predict tiny series60 --steps 1 --out out60
predict tiny series600 --steps 1 --out out600
predict paper slices2.nii.gz --out native.nii.gz
predict paper slices2.nii.gz --backend torch --out eager.nii.gz
evaluate out4 cases4
evaluate out40 cases40 --report cases.html
evaluate out600 series600
evaluate masks4 masks4 --masks
evaluate masks40 masks40 --masks
export tiny --steps 10 --out tiny.onnx
export paper --steps 10 --out paper.onnx
demo --out demo
"""
IMPORT = "import {} --task denoise --schedule uniform --intensity ct --out imported{}"


def write_inputs(directory: Path) -> None:
    """`casesN` and `masksN` hold N volumes of 192×192×8, and `seriesN` N slices of 512×512."""
    rng = np.random.default_rng(0)
    for count in (4, 40):
        for case in range(count):
            volume = rng.integers(-1000, 1000, (192, 192, 8), np.int16)
            scans.write(scans.Scan(volume, np.eye(4)), directory / f"cases{count}/{case}.nii.gz")
            scans.write(
                scans.Scan(np.uint8(volume > 900), np.eye(4)), directory / f"masks{count}/{case}.nii.gz"
            )
        write_series(directory / f"series{15 * count}", 512, 15 * count)
    volume = rng.integers(-1000, 1000, (256, 256, 2), np.int16)
    scans.write(scans.Scan(volume, np.eye(4)), directory / "slices2.nii.gz")
    models.make_random_model("paper", "cpu").save(directory / "paper")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--skip", nargs="*", default=[], help="commands that hold any of these texts")
    parser.add_argument(
        "--checkpoints", nargs="*", type=Path, default=[], help="official denoisers to import"
    )
    args = parser.parse_args()
    imports = [IMPORT.format(shlex.quote(str(path.resolve())), i) for i, path in enumerate(args.checkpoints)]
    print_row("command", "seconds", "peak MiB")
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory))
        for command in COMMANDS.strip().splitlines() + imports:
            if any(text in command for text in args.skip):
                continue
            timed = ["time", "--format=%e %M", sys.executable, "-m", "fastdiff", *shlex.split(command)]
            process = subprocess.run(timed, cwd=directory, capture_output=True, text=True)
            if process.returncode:
                sys.exit(process.stderr)
            seconds, kibibytes = process.stderr.split()[-2:]
            print_row(f"`{command}`", seconds, int(kibibytes) // 1024)


if __name__ == "__main__":
    main()
