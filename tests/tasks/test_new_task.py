"""A whole single-scan task with an option of its own: this file, and one entry in the registry."""

import numpy as np
import pytest
from pydantic import PositiveFloat

import fastdiff
from fastdiff.config.layout import SliceContext
from fastdiff.config.methods import ResidualConfig
from fastdiff.config.tasks import ImageConfig, TaskOptions
from fastdiff.scans import from_stack
from fastdiff.tasks import TASKS, Task, TaskDefinition
from fastdiff.tasks.parts.examples import Example, get_loss_weight
from fastdiff.tasks.parts.images import ImageDecoder, ImageExamples, ImageValidator
from fastdiff.tasks.parts.loader import CaseLoader
from fastdiff.tasks.parts.slicewise import SlicewiseReconstructor
from fastdiff.tasks.recipe import MUON, create_single_scan_recipe


class NegativeOptions(TaskOptions):
    gain: PositiveFloat = 1.0


class NegativeExamples(ImageExamples):
    def select_example(self, batch, simulated):
        return Example(batch, batch.to_condition(), -batch.images[:, 0], get_loss_weight(batch))

    def augment_example(self, example, augmentation, draws):
        return example


class ScalingReconstructor(SlicewiseReconstructor):
    def __init__(self, config, options):
        super().__init__(config, ImageDecoder(config), options.samples)
        self.gain = options.gain

    def assemble_result(self, source, result):
        return from_stack(self.gain * result, source, self.config.axis)


def build_task(config, options):
    examples = NegativeExamples(config)
    return Task(examples, ImageValidator(examples), ScalingReconstructor(config, options))


NEGATIVE = TaskDefinition(
    name="negative",
    command="negative",
    has_target=False,
    config_type=ImageConfig,
    options_type=NegativeOptions,
    recipes={"fast": create_single_scan_recipe(ResidualConfig(name="residual"), 16, SliceContext(), MUON)},
    create_loader=lambda options: CaseLoader(),
    build=build_task,
)


def test_a_new_task_trains_and_predicts_with_its_own_option(phantoms, tmp_path, monkeypatch, cli):
    monkeypatch.setitem(TASKS, "negative", NEGATIVE)
    source, run = phantoms / "clean/patient1.nii.gz", tmp_path / "run"
    model = fastdiff.train(
        "negative", input=source, out=run, intensity="0:1000", iterations=120, crop=16, device="cpu"
    )
    scan, result = fastdiff.read(source).data, model.predict(source).data
    assert abs(result - (1000 - scan)).mean() < 0.15 * abs(scan - (1000 - scan)).mean()

    assert cli("predict", run, source, "--out", tmp_path / "out.nii", "--task-option", "gain=2")[0] == 0
    np.testing.assert_allclose(fastdiff.read(tmp_path / "out.nii").data, 2 * result, rtol=1e-6)
    with pytest.raises(fastdiff.InputError, match="gain: expected greater than 0, got -1"):
        model.predict(source, task_options={"gain": -1})
    with pytest.raises(fastdiff.InputError, match="gain: only negative takes it"):
        fastdiff.train("denoise", input=source, out=tmp_path / "other", task_options={"gain": 2})
