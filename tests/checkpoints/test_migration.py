"""Models and unfinished runs of every format still open, and models give what they gave."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fastdiff
from fastdiff.checkpoints.migration import FORMAT, migrate_model
from fastdiff.checkpoints.serialisation import read_tensors
from fastdiff.nets import UNetShape
from fastdiff.training.step import TrainingStep
from tests.stored.make import ITERATIONS, TARGETS, predict_stored_case, train_stored_task

STORED = Path(__file__).parents[1] / "stored"
EVERY_MODEL = pytest.mark.parametrize(
    ("version", "task"), [(version + 1, task) for version in range(FORMAT) for task in TARGETS]
)


@EVERY_MODEL
def test_a_stored_model_predicts_the_same(version, task):
    directory = STORED / f"format{version}"
    actual, expected = predict_stored_case(directory, task), np.load(directory / f"{task}.npy")
    if task == "refine" and version < 3:
        # Those releases wrote the decision scores as the map, where later ones write the probability. A
        # score lies between the coarse mask and the probability, by a factor that the strength sets.
        coarse = fastdiff.read(directory / "masks/0.nii.gz").data
        exponent = fastdiff.load(directory / task, "cpu").spec.method.region_exponent
        bounds = [coarse + (actual[1] - coarse) / (2 - strength) for strength in (0.9, 0.9**exponent)]
        actual[1] = expected[1].clip(np.minimum(*bounds), np.maximum(*bounds))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


@EVERY_MODEL
def test_a_stored_run_resumes_from_its_weights_and_optimiser_state(
    version, task, tmp_path, monkeypatch, caplog
):
    directory, states, run_step = STORED / f"format{version}", {}, TrainingStep.__call__

    def record_state(self, inputs, iteration, progress):
        states[iteration] = {name: tensor.clone() for name, tensor in self.optimiser.get_state().items()}
        return run_step(self, inputs, iteration, progress)

    monkeypatch.setattr(TrainingStep, "__call__", record_state)
    model = train_stored_task(
        directory, task, shutil.copytree(directory / task, tmp_path / "run"), resume=True
    )
    stored, metadata = read_tensors(directory / task / "training/state.safetensors")
    start = json.loads(metadata["record"])["iteration"]
    assert [*states] == [*range(start, ITERATIONS)] and start > 0 and "Check that" not in caplog.text
    torch.testing.assert_close({name: states[min(states)][name] for name in stored}, stored, rtol=0, atol=0)
    before = fastdiff.load(directory / task, "cpu").spec.layout
    assert [(x.mean, x.std) for x in model.spec.layout.channels] == [(x.mean, x.std) for x in before.channels]
    assert fastdiff.load(tmp_path / "run", "cpu").spec == model.spec


@pytest.mark.parametrize("version", [1, 3])
def test_an_earlier_run_does_not_resume_on_other_scans(version, tmp_path):
    directory, run = (
        shutil.copytree(STORED / f"format{version}", tmp_path / "data"),
        tmp_path / "data/denoise",
    )
    if version < 3:  # it has no fingerprints, so its digest counts from its first resumption
        train_stored_task(directory, "denoise", run, resume=True)
    for path in (directory / "noisy").iterdir():
        scan = fastdiff.read(path)
        fastdiff.write(scan.with_data(2 * scan.data), path, overwrite=True)
    with pytest.raises(fastdiff.InputError, match="started with other scans"):
        train_stored_task(directory, "denoise", run, resume=True)


def test_a_format_1_refiners_narrower_network_is_still_named_tiny(tmp_path):
    directory, narrow = STORED / "format1", UNetShape((16, 32), blocks=1, groups=0)
    (tmp_path / "run/training").mkdir(parents=True)  # as if it was killed before its first validation
    shutil.copy(directory / "refine/training/run.json", tmp_path / "run/training")
    for name, options in {"run": {"resume": True}, "tuned": {"init": tmp_path / "run"}}.items():
        assert (
            train_stored_task(directory, "refine", tmp_path / name, size="tiny", **options).spec.network
            == narrow
        )
    fields = json.loads((directory / "refine/model.json").read_text())
    fields["network"] = {"widths": [16, 32], "blocks": 1, "groups": 0, "attention": [], "patch": 1}
    assert migrate_model(fields)["size"] == "tiny"
