"""The papers' experiments, far too briefly to learn anything."""

import shutil
from dataclasses import replace

import pytest

from benchmarks.papers import report
from benchmarks.papers.jobs import get_result_path, run_job
from benchmarks.papers.runs import Setup
from benchmarks.papers.scales import SCALES, with_iterations
from benchmarks.speed.time_to_quality import interpolate_time_to_score
from fastdiff.checkpoints.serialisation import read_json
from fastdiff.training import monitor, step


def test_an_untrained_model_is_not_printed_and_is_not_trained_twice(phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "draw_previews", lambda *_: None)
    for case, split in enumerate(("train", "train", "test")):
        (directory := tmp_path / f"brats/{split}/{case}").mkdir(parents=True)
        for name, source in {"t1": "noisy", "t2": "clean", "seg": "masks"}.items():
            shutil.copy(phantoms / source / f"patient{case}.nii.gz", directory / f"{name}.nii.gz")
    scale = {name: replace(one, pixels=1) for name, one in with_iterations(SCALES["miniature"], 2).items()}
    setup = Setup(tmp_path, tmp_path / "out", scale, "cpu")
    names = [run_job(setup, name) for name in ("translate-input", "translate-10-uniform", "brats-heat")]
    results = {name: read_json(get_result_path(setup, name)) for name in names}
    report.write_report(results, setup)
    rows = [line.split(" | ") for line in (setup.out / "tables.md").read_text().splitlines()]
    last = {cells[0]: cells[-1] for cells in rows}
    assert last["| The input"][0].isdigit() and last["| Uniform"].startswith(report.BEHIND)
    assert last["| Non-uniform"].startswith(report.NOT_RUN)

    other = replace(setup, scale={name: replace(one, pixels=1000) for name, one in scale.items()})
    assert not get_result_path(other, names[1]).exists()
    monkeypatch.setattr(step.TrainingStep, "__call__", None)
    again = read_json(get_result_path(other, run_job(other, names[1])))
    assert again["training seconds"] == results[names[1]]["training seconds"]


def test_a_lucky_short_run_does_not_count_as_reaching_a_score():
    assert interpolate_time_to_score(4, [1, 2, 8], [5, 3, 5]) == pytest.approx(4)
