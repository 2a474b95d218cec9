"""The CPU time of `predict` around the network, which is replaced by a no-op.

python -m benchmarks.speed.data_path DATA
"""

import argparse
import functools
import logging
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from scipy import ndimage

import fastdiff
from fastdiff.nets import UNet

SLICE_COUNT, REPEAT_COUNT = 64, 5


def create_volume(data: Path) -> fastdiff.Scan:
    """A chest CT at 512×512, with fresh noise, stored as a scanner would store it."""
    scan = fastdiff.read(next((data / "ct/train/full").iterdir()))
    values = ndimage.zoom(scan.data, (2, 2, SLICE_COUNT / scan.shape[2]), order=1)
    values = values + np.random.default_rng(0).normal(0, 20, values.shape)
    return fastdiff.Scan(np.asfortranarray(values, np.int16), scan.affine, modality="CT")


def measure_slice_seconds(model: fastdiff.Model, scan: fastdiff.Scan) -> float:
    channel_count, create_zeros = model.sampler.method.channel_counts[1], functools.cache(torch.zeros)
    times = []
    with mock.patch.object(
        UNet, "forward", lambda _, x, t: create_zeros(len(x), channel_count, *x.shape[2:])
    ):
        for _ in range(REPEAT_COUNT):
            start = time.process_time()
            model.predict(scan, steps=1)
            times.append(time.process_time() - start)
    return statistics.median(times) / SLICE_COUNT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    logging.getLogger("fastdiff").setLevel(logging.WARNING)
    torch.set_num_threads(1)  # idle threads spin, which would count as CPU time
    scan = create_volume(data)
    for name, target in {"paired": data / "ct/train/full", "single-scan": None}.items():
        with tempfile.TemporaryDirectory() as directory:
            options = {"out": directory, "iterations": 2, "device": "cpu"}
            model = fastdiff.train("denoise", input=data / "ct/train/low", target=target, **options)
        print(
            f"{name} denoiser: {1000 * measure_slice_seconds(model, scan):.1f} ms of CPU for a 512×512 slice"
        )


if __name__ == "__main__":
    main()
