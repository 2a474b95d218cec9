"""What the data path copies between the host and a GPU, and how often it waits."""

import numpy as np
import pytest

import fastdiff
from fastdiff.tasks.parts import slicewise
from fastdiff.training.step import TrainingStep
from tests.gpu.test_product import data, train  # noqa: F401 - fixtures
from tests.phantoms import AFFINE


@pytest.mark.parametrize("task", ["denoise", "translate", "superres", "segment", "refine"])
def test_prediction_moves_its_input_and_result_and_waits_once_a_slab(fake_gpu, train, task, monkeypatch):  # noqa: F811
    model, shape = train(task, "run", iterations=1), (17, 12, 120)
    scan = fastdiff.Scan(np.random.default_rng(0).normal(500, 200, shape), AFFINE)
    coarse = scan.with_data((scan.data > 500).astype(np.uint8), mask=True) if task == "refine" else None
    options = {"coarse": coarse, "unchecked": True, "batch_size": 20, "strength": coarse and 0.9}
    monkeypatch.setitem(slicewise._SLAB_PIXELS, "cuda", 17 * 12 * 60)
    model.predict(scan, **options)
    fake_gpu.counts.clear()
    result, counts = model.predict(scan, **options), fake_gpu.counts
    new_fraction = 0.5 if task == "superres" else 1
    expected = scan.data.nbytes + new_fraction * result.data.nbytes + (coarse.data.nbytes if coarse else 0)
    assert expected * 0.99 < counts["host_to_device_bytes"] + counts["device_to_host_bytes"] < 1.2 * expected
    assert counts["waits"] == 2 + 1  # each slab, and the check that the weights have not changed


@pytest.mark.parametrize("task", ["denoise", "translate", "superres", "segment", "paired-superres"])
def test_a_step_on_resident_volumes_uploads_no_image_and_does_not_wait(fake_gpu, train, task, monkeypatch):  # noqa: F811
    run_step, totals = TrainingStep.__call__, []

    def count_transfers(self, *arguments):
        totals.append(fake_gpu.counts.copy())
        return run_step(self, *arguments)

    monkeypatch.setattr(TrainingStep, "__call__", count_transfers)
    train(task, "run", iterations=6)
    counts = totals[-1] - totals[-2]  # a whole iteration of the loop
    assert (counts["waits"], counts["device_to_host_bytes"], counts["replays"]) == (0, 0, 1)
    assert counts["host_to_device_bytes"] < 2 * 256  # for each example, where one slice has 816 bytes
