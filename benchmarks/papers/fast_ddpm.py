"""Fast-DDPM's experiments. As in its Table 4, DDPM's training is Fast-DDPM's with all 1,000 levels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from benchmarks.papers.image_data import load_test_slices, prepare_dataset, select_validation_cases
from benchmarks.papers.runs import Setup, sample_batches, train_model
from benchmarks.papers.scales import TASKS
from fastdiff import Model, Schedule, tasks
from fastdiff.config.methods import DdpmConfig
from fastdiff.diffusion.schedule import LEVELS
from fastdiff.evaluation import psnr, ssim

STEPS = (5, 10, 20, 50, 100)
SCHEDULES = ("uniform", "non-uniform")
DDPM_BUDGET = 5  # times Fast-DDPM's iterations
_TIMINGS = 5  # of ten steps, whose median counts, since the first pays for the set-up


def get_paper_schedule(task: str) -> str:
    return tasks.TASKS[task].get_recipe("paper").schedule or "uniform"


def format_job_name(task: str, steps: int = 10, schedule: str | None = None) -> str:
    return f"{task}-{steps}-{schedule or get_paper_schedule(task)}"


def _compute_scores(results: Sequence[Tensor], truths: Sequence[Tensor]) -> dict[str, float]:
    """Means over slices, background included, as in the official code."""
    pairs = [[(x.clamp(-1, 1).numpy() + 1) / 2 for x in pair] for pair in zip(results, truths, strict=True)]
    return {metric.__name__: float(np.mean([metric(*pair) for pair in pairs])) for metric in (psnr, ssim)}


def _train_task(setup: Setup, task: str, budget: int, **options: Any) -> tuple[Model, dict]:
    data, training = prepare_dataset(setup, task) / "train", setup.scale[task].training
    assert training.iterations
    options |= {"input": [*data.glob("input")], "target": data / "target", "intensity": "0:1"}
    options |= {"size": "tiny" if training.network else "paper", "iterations": budget * training.iterations}
    return train_model(
        setup,
        training,
        f"{task}-{options['steps']}",
        task,
        "paper",
        validate=select_validation_cases(setup, task),
        **options,
    )


def _evaluate_method(setup: Setup, task: str, model: Model, method: DdpmConfig, timings: int = 1) -> dict:
    """The model's weights under the sampler and levels of `method`."""
    conditions, truths = zip(*load_test_slices(setup, task), strict=True)
    sampler = Model(model.spec.replace(method=method, steps=len(method.levels)), model.net).sampler
    results, seconds = zip(*(sample_batches(setup, sampler, conditions) for _ in range(timings)), strict=True)
    return _compute_scores(results[0], truths) | {"sampling seconds": float(np.median(seconds))}


def score_inputs(task: str, setup: Setup) -> dict:
    """Super-resolution has two input slices: `input` is the better one, and `mean` is their mean."""
    conditions, truths = zip(*load_test_slices(setup, task), strict=True)
    channel_scores = [
        _compute_scores([x[i : i + 1] for x in conditions], truths) for i in range(len(conditions[0]))
    ]
    mean = _compute_scores([x.mean(0, keepdim=True) for x in conditions], truths)
    return {"input": max(channel_scores, key=lambda x: x["psnr"]), "mean": mean, "slices": len(truths)}


def run_fast_ddpm(task: str, steps: int, schedule: str, setup: Setup, seed: int = 0) -> dict:
    model, metadata = _train_task(setup, task, 1, steps=steps, schedule=schedule, seed=seed)
    return metadata | _evaluate_method(setup, task, model, model.spec.method)


def run_ddpm(task: str, budget: int, setup: Setup) -> dict:
    """The `control` is the same weights under Fast-DDPM's sampler.

    It is timed just before and just after the long sampler, so that both meet the same load on the machine.
    """
    model, metadata = _train_task(setup, task, budget, steps=LEVELS, schedule="uniform")
    few = DdpmConfig(name="noise", levels=tuple(Schedule.from_name(get_paper_schedule(task), 10).levels))
    before, many, after = (
        _evaluate_method(setup, task, model, method, timings)
        for method, timings in (
            (few, _TIMINGS),
            (DdpmConfig(name="ancestral", levels=model.spec.levels), 1),
            (few, _TIMINGS),
        )
    )
    seconds = (before["sampling seconds"] + after["sampling seconds"]) / 2
    return metadata | many | {"control": before | {"sampling seconds": seconds}}


def list_jobs() -> dict[str, Callable[[Setup], dict]]:
    """The longest come first, so that the cores finish together."""
    jobs = {f"{task}-ddpm": partial(run_ddpm, task, DDPM_BUDGET) for task in TASKS}
    jobs |= {f"{task}-ddpm-short": partial(run_ddpm, task, 1) for task in TASKS}
    for task in TASKS:
        variants = [(n, get_paper_schedule(task)) for n in STEPS] + [(10, name) for name in SCHEDULES]
        jobs |= {format_job_name(task, *one): partial(run_fast_ddpm, task, *one) for one in variants}
        jobs[f"{task}-reseeded"] = partial(run_fast_ddpm, task, 10, get_paper_schedule(task), seed=1)
        jobs[f"{task}-input"] = partial(score_inputs, task)
    return jobs
