"""Training and sampling for the experiments, on the product's trainer and samplers, with their times."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor

import fastdiff
from benchmarks.papers.scales import Scale, Training
from fastdiff import Model
from fastdiff.checkpoints.serialisation import read_json, read_tensors, write_json
from fastdiff.inference.sampler import ModelSampler
from fastdiff.methods import METHODS
from fastdiff.progress import log_to_console
from fastdiff.tasks import TASKS
from fastdiff.training.run import STATE_DIRECTORY, STATE_FILE
from fastdiff.training.trainer import Trainer

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Setup:
    data: Path
    out: Path
    scale: Scale
    device: str

    def get_cache_path(self, category: str, name: str, *settings: object) -> Path:
        """The path of a cached artefact, keyed by a hash of `settings`."""
        digest = hashlib.sha256(repr((self.data, self.device, *settings)).encode()).hexdigest()
        return self.out / category / f"{name}-{digest[:8]}"

    @property
    def clock(self) -> Callable[[], float]:
        """On a CPU a job has one thread, and its own CPU time leaves out whatever runs beside it."""
        return time.process_time if self.device == "cpu" else time.perf_counter


@contextmanager
def _time_training_steps(clock: Callable[[], float], path: Path) -> Iterator[None]:
    """Write the time of a run's steps to `path`, without validation, saving or the first step's set-up."""
    run_steps, seconds_per_step = Trainer._run_steps, []

    def run_timed_steps(trainer: Trainer, *arguments: Any) -> list[float]:
        start, losses = clock(), run_steps(trainer, *arguments)
        seconds_per_step.append((clock() - start) / len(losses))
        # Written before the run is marked as finished, so that no finished run lacks its time.
        if (total := trainer.state.iteration + len(losses)) == trainer.budget.iterations:
            write_json(path, {"training seconds": total * fmean(seconds_per_step[1:] or seconds_per_step)})
        return losses

    with mock.patch.object(Trainer, "_run_steps", run_timed_steps):
        yield


def train_model(
    setup: Setup, training: Training, name: str, task: str, recipe: str, **options: Any
) -> tuple[Model, dict[str, Any]]:
    """The model, with its training time and its curve of (iteration, validation score).

    It has the last weights, as in the papers, where the trainer would choose the best on validation.
    """
    directory = setup.get_cache_path("models", name, training, task, recipe, sorted(options.items()))
    scaled_recipe = training.apply_to_recipe(TASKS[task].get_recipe(recipe))
    method_class, timing_path = METHODS[scaled_recipe.method.name], directory / STATE_DIRECTORY / "time.json"
    fraction = min(method_class.validation_fraction, training.validation_fraction)
    with (
        mock.patch.dict(TASKS[task].recipes, {recipe: scaled_recipe}),
        mock.patch.object(method_class, "validation_fraction", fraction),
        _time_training_steps(setup.clock, timing_path),
        log_to_console(is_silent=True),
    ):
        model = fastdiff.train(
            task, recipe=recipe, device=setup.device, out=directory, resume=True, **options
        )
    state, metadata = read_tensors(directory / STATE_DIRECTORY / STATE_FILE)
    model.net.load_state_dict({name: state[f"average/{name}"] for name in model.net.state_dict()})
    spec = model.spec.with_calibration(int16=False, min_fp8_level=None)  # one precision for all models
    curve = [(x["iteration"], x["score"]) for x in json.loads(metadata["record"])["history"]]
    return Model(spec, model.net), read_json(timing_path) | {"curve": curve}


def subsample_evenly(items: Sequence[_Item], pixels_each: int, pixels: int | None) -> list[_Item]:
    count = min(len(items), math.ceil(pixels / pixels_each)) if pixels else len(items)
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def sample_batches(
    setup: Setup, sampler: ModelSampler, conditions: Sequence[Tensor], samples: int = 1
) -> tuple[list[Tensor], float]:
    """A result for each (C, H, W) condition, and the seconds that they took. Every call has the same seed."""
    batches: list[list[Tensor]] = []
    max_batch_pixels = 1 << (16 if setup.device == "cpu" else 20)  # pixels in a batch, as in `predict`
    for one in conditions:
        if (
            not batches
            or one.shape != batches[-1][0].shape
            or len(batches[-1]) * one[0].numel() >= max_batch_pixels
        ):
            batches.append([])
        batches[-1].append(one)
    generator, start = torch.Generator().manual_seed(0), setup.clock()
    results = [
        sampler.draw_samples(torch.stack(batch).to(sampler.device), [None] * samples, generator)[0].cpu()
        for batch in batches
    ]
    return [result for batch in results for result in batch], setup.clock() - start
