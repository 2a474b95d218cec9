import io
import itertools
import logging
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import fastdiff
from fastdiff import InputError, scans
from fastdiff.nets import UNet
from fastdiff.ops.reference import compute_orthogonalisers
from fastdiff.tasks import TASKS
from fastdiff.training import trainer
from fastdiff.training.step import TrainingStep
from tests.phantoms import AFFINE, SHAPE, get_datasets


def train_task(task, directory, out, **options):
    return fastdiff.train(
        task, **get_datasets(task, directory) | {"out": out, "iterations": 2, "device": "cpu"} | options
    )


@pytest.mark.parametrize(
    ("task", "recipe"),
    [(task, recipe) for task in TASKS for recipe in TASKS[task].recipes if "paper" in TASKS[task].recipes],
)
def test_training_visits_exactly_the_levels_that_sampling_does(phantoms, tmp_path, monkeypatch, task, recipe):
    visited, forward = {True: set(), False: set()}, UNet.forward

    def record_levels(net, x, level):
        visited[net.training].update(level.tolist())
        return forward(net, x, level)

    monkeypatch.setattr(UNet, "forward", record_levels)
    steps = min(3, TASKS[task].recipes[recipe].level_count)
    model = train_task(
        task, phantoms, tmp_path / "run", recipe=recipe, size="tiny", steps=steps, iterations=6, crop=16
    )
    visited[False].clear()
    options = (
        {"coarse": fastdiff.read(phantoms / "coarse/patient0.nii.gz"), "strength": 1}
        if task == "refine"
        else {}
    )
    result = model.predict(fastdiff.read(phantoms / "noisy/patient0.nii.gz"), samples=2, **options)
    assert visited[True] == visited[False] == set(model.spec.levels)
    assert result.data.shape[:2] == SHAPE[:2]


def test_it_says_when_the_model_is_behind_its_input(phantoms, tmp_path, capsys):
    train_task("denoise", phantoms, tmp_path / "run", recipe="paper")
    output = capsys.readouterr().out
    assert (
        "still behind its input" in output
        and "intensity relative" in output
        and "2 of 5 cases: patient1, patient3" in output
    )


def test_every_error_is_listed_at_once_and_nothing_is_made(phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    (data / "clean/patient0.nii.gz").rename(data / "clean/patient9.nii.gz")
    (data / "noisy/patient1.nii.gz").write_bytes(b"not a scan")
    spoiled = {
        2: (np.ones((9, 9, 7)), AFFINE),
        3: (np.ones(SHAPE), np.eye(4)),
        4: (np.full(SHAPE, np.nan), AFFINE),
    }
    for case, scan in spoiled.items():
        scans.write(scans.Scan(*scan), data / f"clean/patient{case}.nii.gz", overwrite=True)
    with pytest.raises(InputError, match="6 problems") as raised:
        train_task("denoise", data, tmp_path / "run", align="exact")
    assert all(f"patient{case}" in str(raised.value) for case in (0, 1, 2, 3, 4, 9))
    assert [path.name for path in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize(
    ("task", "options", "cause"),
    [
        ("denoise", {"recipe": "slow"}, "recipe"),
        ("denoise", {"steps": 0}, "steps"),
        ("denoise", {"minutes": 1}, "both"),
        ("denoise", {"intensity": "9:1"}, "intensity"),
        ("denoise", {"input": []}, "expects one; got 0"),
        ("superres", {"input": [["x"], ["y"]]}, "expects one; got 2"),
        ("refine", {"recipe": "ddpm"}, "recipe"),
    ],
)
def test_bad_options_are_rejected(phantoms, tmp_path, task, options, cause):
    with pytest.raises(InputError, match=cause):
        train_task(task, phantoms, tmp_path / "run", **options)
    assert not list(tmp_path.iterdir())


def test_translation_takes_several_inputs_and_returns_the_targets_units(phantoms, tmp_path):
    inputs = [phantoms / "noisy", phantoms / "clean"]
    model = train_task("translate", phantoms, tmp_path / "run", input=inputs)
    result = model.predict(*(fastdiff.read(directory / "patient0.nii.gz") for directory in inputs))
    assert result.data.mean() == pytest.approx(40, abs=5)


def test_the_official_directory_layouts_train_as_they_are(tmp_path):
    rng = np.random.default_rng(0)
    for case in range(2):
        for directory in (f"ct/C{case}", f"mr/{case}", "A", "B"):
            (tmp_path / directory).mkdir(parents=True, exist_ok=True)
        names = [f"ct/C{case}/s{case}_{dose}" for dose in ("ld", "fd")] + [
            f"mr/{case}/T2-{case}_{i}" for i in range(6)
        ]
        for name in names:
            Image.fromarray(rng.integers(0, 255, (16, 16), np.uint8)).save(tmp_path / f"{name}.png")
        for side in "AB":
            np.save(tmp_path / side / f"{case}.npy", rng.uniform(-1, 1, (16, 16)))
    layouts = {
        "denoise": ([tmp_path / "ct/**/*_ld.png"], tmp_path / "ct/**/*_fd.png", "0:255"),
        "translate": ([tmp_path / "A"], tmp_path / "B", "-1:1"),
        "superres": ([], tmp_path / "mr", "0:255"),
    }
    for task, (inputs, target, intensity) in layouts.items():
        model = train_task(task, tmp_path, tmp_path / task, input=inputs, target=target)
        assert model.spec.layout.inputs[0].intensity == intensity


def test_fine_tuning_starts_from_the_models_weights(trained, phantoms, tmp_path):
    start = fastdiff.load(trained("denoise"), "cpu")
    tuned = train_task("denoise", phantoms, tmp_path / "run", init=trained("denoise"), iterations=1)
    torch.testing.assert_close(tuned.net.state_dict(), start.net.state_dict(), atol=1e-3, rtol=0)
    with pytest.raises(InputError, match="is for denoise"):
        train_task("translate", phantoms, tmp_path / "other", init=trained("denoise"))


@pytest.mark.parametrize(("task", "network"), [("segment", "deeplabv3+"), ("refine", "unet++")])
def test_library_networks_train_and_load(phantoms, tmp_path, monkeypatch, task, network):
    import segmentation_models_pytorch as library

    create = library.create_model
    monkeypatch.setattr(library, "create_model", lambda *a, **k: create(*a, **k | {"encoder_weights": None}))
    steps = 3 if task == "refine" else None
    model = train_task(
        task, phantoms, tmp_path / "run", recipe="paper", network=network, steps=steps, batch_size=2
    )
    channels = 1 + 2 * (task == "refine")
    probabilities = model.sampler(torch.rand(1, channels, 37, 20))
    torch.testing.assert_close(probabilities.sum(1), torch.ones(1, 37, 20))


def test_a_run_keeps_its_previews_and_a_log_that_tensorboard_reads(trained):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    directory = trained("denoise") / "training"
    scores = EventAccumulator(str(directory)).Reload().Scalars("validation/PSNR")
    assert scores[-1].step == 150 and scores[-1].value > scores[0].value
    assert all(Image.open(directory / name).width > 500 for name in ("curves.png", "sample.png"))


def test_muon_brings_every_singular_value_near_one():
    torch.manual_seed(0)
    matrices = torch.randn(3, 90, 12) * torch.logspace(-4, -2.5, 12)
    values = torch.linalg.svdvals(matrices @ compute_orthogonalisers(matrices.mT @ matrices))
    assert values.min() > 0.6 and values.max() < 1.25


def test_slow_validation_leaves_most_of_the_minutes_to_training(phantoms, tmp_path, monkeypatch):
    steps, validated_after = [], []
    validate, run_step = trainer.Trainer._validate, TrainingStep.__call__
    monkeypatch.setattr(TrainingStep, "__call__", lambda *arguments: steps.append(0) or run_step(*arguments))

    # On this clock a step takes 2 s and a validation 10, so all ten would take 100 of the 120.
    readings = itertools.count(step=1e-3)
    clock = SimpleNamespace(monotonic=lambda: next(readings) + 2 * len(steps) + 10 * len(validated_after))
    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(
        trainer.Trainer, "_validate", lambda self: (validate(self), validated_after.append(len(steps)))
    )
    train_task("denoise", phantoms, tmp_path / "run", iterations=None, minutes=2, batch_size=1)
    assert len(steps) >= 45
    assert len(validated_after) > 2 and validated_after[-1] == len(steps)


def test_a_program_can_silence_or_redirect_the_notes(phantoms, tmp_path, capsys, caplog, monkeypatch):
    with caplog.at_level(logging.WARNING, "fastdiff"):
        train_task("denoise", phantoms, tmp_path / "silent")
    stream = io.StringIO()
    monkeypatch.setattr(logging.getLogger("fastdiff"), "handlers", [logging.StreamHandler(stream)])
    train_task("denoise", phantoms, tmp_path / "redirected")
    assert not capsys.readouterr().out and stream.getvalue().count("Kept the best weights") == 1
