"""Writes the current format's stored runs, which then never change: python -m tests.stored.make"""

import contextlib
import signal
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np

import fastdiff
from fastdiff.checkpoints.migration import FORMAT
from fastdiff.nets import UNetShape
from fastdiff.tasks import TASKS
from tests.hooks import call_after_iteration

TARGETS = {"denoise": "clean", "translate": "clean", "refine": "masks"}
ITERATIONS = 60


def train_stored_task(directory, task, run, **options):
    datasets = {"input": directory / "noisy", "target": directory / TARGETS[task], "out": run}
    return fastdiff.train(task, **datasets, iterations=ITERATIONS, batch_size=2, device="cpu", **options)


def predict_stored_case(directory, task):
    """The mean of two draws over all the levels, and its uncertainty."""
    coarse = fastdiff.read(directory / "masks/0.nii.gz") if task == "refine" else None
    model, scan = fastdiff.load(directory / task, "cpu"), fastdiff.read(directory / "noisy/0.nii.gz")
    return np.stack([part.data for part in model.predict_with_uncertainty(scan, coarse=coarse, samples=2)])


def write_unfinished_run(directory, task):
    """Its network is far smaller than `tiny`."""
    recipes = TASKS[task].recipes
    small = replace(recipes["fast"], tiny=UNetShape((4, 4), blocks=1, groups=2, attention=(1,)))
    with (
        mock.patch.dict(recipes, fast=small),
        call_after_iteration(ITERATIONS - 10, lambda: signal.raise_signal(signal.SIGINT)),
        contextlib.suppress(KeyboardInterrupt),
    ):
        train_stored_task(directory, task, directory / task)
    for path in (directory / task / "training").iterdir():
        if path.suffix not in (".json", ".safetensors"):
            path.unlink()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    directory, rng = Path(__file__).parent / f"format{FORMAT}", np.random.default_rng(0)
    directory.mkdir()
    for case in range(2):
        clean = np.kron(rng.integers(20, 200, (3, 3, 1)), np.ones((4, 4, 4), np.int16))
        volumes = {"clean": clean, "noisy": clean + rng.integers(-15, 16, clean.shape), "masks": clean > 100}
        for name, volume in volumes.items():
            fastdiff.write(
                fastdiff.Scan(volume.astype(np.int16), np.eye(4)), directory / name / f"{case}.nii.gz"
            )
    for task in TARGETS:
        write_unfinished_run(directory, task)
        np.save(directory / f"{task}.npy", predict_stored_case(directory, task))
