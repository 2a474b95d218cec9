"""The demo: denoising a phantom from its noisy scan alone, then learning from pairs of real anatomy."""

import gzip
from pathlib import Path

import numpy as np
from matplotlib import cbook

from fastdiff import scans
from fastdiff.api import train
from fastdiff.cli.jobs import predict_files, run_single_scan
from fastdiff.cli.phantom import create_head_phantom
from fastdiff.cli.tables import print_scores
from fastdiff.config.base import validate_options
from fastdiff.config.training import Budget
from fastdiff.evaluation import evaluate, save_comparison
from fastdiff.files import reject_existing

_NOISE = 15.0  # standard deviation, on a scale of 0 to 255
_PHANTOM_NOISE = 20.0
_TRAINING_DRAWS = 16


def _read_mri_slice() -> np.ndarray:
    packed = Path(cbook.get_sample_data("s1045.ima.gz", asfileobj=False)).read_bytes()
    return np.frombuffer(gzip.decompress(packed), ">u2").reshape(256, 256).astype(np.float32)


def _show_result(noisy: Path, result: Path, truth: Path, preview: Path, title: str) -> None:
    """The scores, and a preview of the middle slice."""
    print_scores(evaluate(result, truth, baseline=noisy, intensity="0:255"))
    volumes = (
        np.atleast_3d(scans.read(directory / "head.nii.gz").data) for directory in (noisy, result, truth)
    )
    first, second, third = (volume[:, :, volume.shape[2] // 2] for volume in volumes)
    save_comparison(preview, first, second, third, (0, 255), title)
    print(f"Wrote {preview}")


def _run_single_scan_demo(out: Path, minutes: float) -> None:
    print(
        "1. With no ground truth, as `fastdiff denoise` does it.\n"
        "The model sees one noisy scan of a synthetic head. The clean one is used only for the scores."
    )
    noisy, result, truth = (out / "phantom" / role for role in ("noisy", "result", "clean"))
    for directory, values in zip((truth, noisy), create_head_phantom(_PHANTOM_NOISE), strict=True):
        scans.write(scans.Scan(values), directory / "head.nii.gz")
    run_single_scan("denoise", [str(noisy)], {"out": result, "minutes": minutes})
    _show_result(
        noisy, result, truth, out / "phantom.png", "A synthetic head, denoised from its noisy scan alone"
    )


def _run_paired_demo(out: Path, minutes: float) -> None:
    print(
        "\n2. From pairs, as `fastdiff train` and `fastdiff predict` do it.\n"
        "The data is the head MRI slice that Matplotlib ships as a sample, with simulated noise.\n"
        "The model learns from its left half and is scored on its right half."
    )
    rng, (left, right) = np.random.default_rng(0), np.hsplit(_read_mri_slice(), 2)
    cases = [("train", f"draw{i:02}", left) for i in range(_TRAINING_DRAWS)] + [("test", "head", right)]
    for split, name, clean in cases:
        for role, image in {"clean": clean, "noisy": clean + rng.normal(0, _NOISE, clean.shape)}.items():
            scans.write(scans.Scan(image), out / split / role / f"{name}.nii.gz")

    model = train(
        "denoise",
        input=out / "train/noisy",
        target=out / "train/clean",
        out=out / "run",
        intensity="0:255",
        minutes=minutes,
    )
    noisy, result, truth = (out / "test" / role for role in ("noisy", "result", "clean"))
    predict_files(model, [str(noisy)], None, result, {})
    _show_result(noisy, result, truth, out / "demo.png", "Real MRI, simulated noise")


def run_demo(out: Path, minutes: float) -> None:
    validate_options(Budget, {"minutes": minutes})  # before anything is written
    reject_existing(out)
    _run_single_scan_demo(out, minutes)
    _run_paired_demo(out, minutes)
