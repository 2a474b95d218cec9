"""Where the benchmarks find their data, and how they score a model on its test cases.

DATA holds ct/, brats/ and stare/, each with train/ and test/, and lidc_64.npz. See docs/results.md.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import fastdiff
from fastdiff import Model, scans
from fastdiff.errors import raise_all
from fastdiff.evaluation import psnr, seam_ratio, ssim, texture_distance, to_unit_range
from fastdiff.progress import log_to_console
from fastdiff.scans.pairing import pair_cases

IMAGE_DATASETS = {
    "denoise": (["ct/{}/low"], "ct/{}/full"),
    "translate": (["brats/{}/*/t1.nii.gz"], "brats/{}/*/t2.nii.gz"),
    "superres": ([], "brats/{}/*/t1.nii.gz"),
}


def pair_paths(*datasets: Path, stacks: bool = False) -> dict[str, tuple[Path, ...]]:
    cases, unpaired = pair_cases({str(dataset): dataset for dataset in datasets}, stacks)
    raise_all(unpaired)
    return {name: tuple(sources.values()) for name, sources in cases.items()}


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("results"), help="finished runs here are reused")
    return parser


def resolve_dataset(data: Path, task: str, split: str) -> tuple[list[str], str]:
    inputs, target = IMAGE_DATASETS[task]
    return [str(data / pattern.format(split)) for pattern in inputs], str(data / target.format(split))


def train_or_resume(out: Path, task: str, inputs: Any, target: Any, **options: Any) -> Model:
    with log_to_console(is_silent=True):
        return fastdiff.train(task, input=inputs, target=target, out=out, resume=True, **options)


def iterate_scored_stacks(
    data: Path, task: str, model: Model | None, **options: Any
) -> Iterator[tuple[np.ndarray, ...]]:
    """Each test case's result, truth and uncertainty as (S, H, W), scaled as `fastdiff evaluate` scales them.

    With no model, the result is the input. Super-resolution gets every other slice and is scored on the rest.
    """
    inputs, target = resolve_dataset(data, task, "test")
    rule = scans.Intensity.parse("ct" if task == "denoise" else "relative")
    for paths in pair_paths(*inputs, target).values():
        source, truth = (scans.read(paths[i]) for i in (0, -1))
        if task == "superres":
            source = scans.Scan(truth.data[..., ::2], truth.affine @ np.diag([1, 1, 2, 1]))
        result, std = (
            model.predict_with_uncertainty(source, **{"samples": 1} | options) if model else (source, None)
        )
        values, expected, deviation = (
            scans.to_stack(scan or result, "axial")[0, :, 0].astype(np.float32)
            for scan in (result, truth, std)
        )
        window = rule.compute_window(expected)
        if task == "superres":
            values = values[1::2] if model else (values[1:] + values[:-1]) / 2
            cropped = scans.to_stack(
                scans.Scan(truth.data[..., : 2 * len(values) + 1], truth.affine), "axial"
            )
            expected, deviation = cropped[0, 1::2, 0], deviation[1::2]
        result_window = rule.compute_window(values) if task == "translate" else window
        yield to_unit_range(values, result_window), to_unit_range(expected, window), deviation


def compute_scores(data: Path, task: str, model: Model | None, **options: Any) -> dict[str, float]:
    metrics = {"psnr": psnr, "ssim": ssim, "texture": texture_distance, "seams": seam_ratio}
    cases = list(iterate_scored_stacks(data, task, model, **options))
    return {name: float(np.mean([metric(*case[:2]) for case in cases])) for name, metric in metrics.items()}


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
