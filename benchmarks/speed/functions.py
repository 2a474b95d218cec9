"""Each public Python function's median time, on a small and a large volume, after a warm-up."""

import itertools
import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch

import fastdiff
from benchmarks.common.datasets import print_row
from benchmarks.speed import models
from fastdiff import evaluation, ops

# The volume's shape, and the size of the network that is loaded and saved.
CASES = {"4 × 64²": ((4, 64, 64), "tiny"), "32 × 512²": ((32, 512, 512), "paper")}


def build_calls(shape, size, directory):
    rng, names = np.random.default_rng(0), (directory / str(number) for number in itertools.count())
    a, b = rng.random((2, *shape), np.float32)
    radius = np.hypot(*(np.indices(shape[1:]) - shape[1] // 2)) + np.arange(shape[0])[:, None, None]
    inner, outer = radius < shape[1] / 4, radius < shape[1] / 3
    scan = fastdiff.Scan(2000 * a.T - 1000, np.diag([1, 1, 3, 1]))
    path = fastdiff.write(scan, directory / "scan.nii.gz")
    x, z, fractions = torch.from_numpy(a[:, None]), torch.from_numpy(b[:, None]), torch.rand(len(a))
    stored, model = (
        models.make_random_model(size, "cpu"),
        models.make_random_model("tiny", "cpu", steps=1),
    )
    stored.save(directory / "model")
    sampler = fastdiff.Sampler(lambda x, t: x[:, :1], fastdiff.Schedule.uniform(10))
    return {
        "read": lambda: fastdiff.read(path),
        "write": lambda: fastdiff.write(scan, f"{next(names)}.nii.gz"),
        "load": lambda: fastdiff.load(directory / "model", "cpu"),
        "Model.save": lambda: stored.save(next(names)),
        "Model.sampler": lambda: model.sampler(x, noise=z),
        "Model.predict": lambda: model.predict(scan),
        "Model.predict_with_uncertainty": lambda: model.predict_with_uncertainty(scan, samples=2),
        "Sampler": lambda: sampler(x, noise=z),
        "ops.ddim_step": lambda: ops.ddim_step(x, z, 0.3, 0.6),
        "ops.add_noise": lambda: ops.add_noise(x, z, fractions),
        "ops.heat": lambda: ops.heat(x, 8 * fractions),
        "evaluate": lambda: evaluation.evaluate(path, path),
        "to_unit_range": lambda: evaluation.to_unit_range(a, (0.1, 0.9)),
        "psnr": lambda: evaluation.psnr(a, b),
        "ssim": lambda: evaluation.ssim(a, b),
        "seam_ratio": lambda: evaluation.seam_ratio(a, b),
        "texture_distance": lambda: evaluation.texture_distance(a, b),
        "dice": lambda: evaluation.dice(inner, outer),
        "iou": lambda: evaluation.iou(inner, outer),
        "hd95": lambda: evaluation.hd95(inner, outer, (3, 1, 1)),
        "save_comparison": lambda: evaluation.save_comparison(
            next(names).with_suffix(".png"), a[0], a[1], b[0], (0, 1), "title"
        ),
    }


def main():
    with tempfile.TemporaryDirectory() as directory:
        columns = [build_calls(shape, size, Path(directory, size)) for shape, size in CASES.values()]
        print_row("function", *(f"{case}, ms" for case in CASES))
        for name in columns[0]:
            times = (timeit.repeat(column[name], number=1, repeat=4)[1:] for column in columns)
            print_row(f"`{name}`", *(f"{1000 * statistics.median(rounds):,.2f}" for rounds in times))


if __name__ == "__main__":
    main()
