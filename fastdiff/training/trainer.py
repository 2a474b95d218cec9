"""The training loop: steps, validation and saving, until the budget is spent."""

import copy
import logging
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, nullcontext

import torch
from torch import Tensor

from fastdiff import ops
from fastdiff.checkpoints import store
from fastdiff.config.spec import ModelSpec
from fastdiff.config.training import Budget
from fastdiff.errors import InputError
from fastdiff.inference.model import Model
from fastdiff.methods import create_method
from fastdiff.methods.texture import TextureDiffusion
from fastdiff.progress import show_progress
from fastdiff.tasks import TASKS
from fastdiff.training import monitor
from fastdiff.training.calibration import calibrate_error, calibrate_slice_correlation, select_steps
from fastdiff.training.cleanup_selection import select_cleanup
from fastdiff.training.data.batches import BatchSource
from fastdiff.training.data.prefetch import count_workers, prefetch_batches
from fastdiff.training.precision_check import check_precisions
from fastdiff.training.preparation import PreparedRun
from fastdiff.training.processes import Processes, defer_signals
from fastdiff.training.run import RunDirectory, TrainingState
from fastdiff.training.step import TrainingStep
from fastdiff.training.validation import Validation

_SAVE_COUNT = 50  # in a run: a kill then costs 2% of it
_MAX_SAVE_INTERVAL = 300.0  # seconds
# Each of these is skipped until training has run for this multiple of the time that it last took.
_SAVE_TIME_RATIO, _VALIDATION_TIME_RATIO, _PREVIEW_TIME_RATIO = 20, 5, 50
_GPU_STEPS_PER_WAIT = 20
_logger = logging.getLogger(__name__)


def _count_validations(budget: Budget) -> int:
    """Ten; fewer in a very short run, and one every few minutes in a long one."""
    if iterations := budget.iterations:
        return max(min(max(10, iterations // 5000), iterations // 20), 1)
    minutes = budget.minutes or 0
    return max(round(min(max(10, minutes / 3), 8 * minutes)), 1)


class Trainer:
    """Without a `directory`, nothing is written, and an interruption ends the run at once."""

    def __init__(
        self,
        run: PreparedRun,
        plan: ops.Plan,
        directory: RunDirectory | None,
        processes: Processes,
        backend: str,
    ) -> None:
        config = run.config
        self.spec, self.budget, self.dataset = run.spec, config.budget, run.dataset
        self.directory, self.processes = directory, processes
        method, shard = (
            create_method(run.spec.method, run.spec.layout),
            slice(processes.rank, None, processes.size),
        )
        self.model = Model(run.spec, copy.deepcopy(plan.net), backend)  # holds the weights under validation
        self.validation = Validation(run.dataset, run.task.validator, method)
        self.batches = BatchSource(
            run.dataset, method, config.hyperparameters, config.seed, shard, plan.device
        )
        self.step = TrainingStep(method, plan, config.hyperparameters, self.batches.assemble_batch, processes)
        self.state = directory.restore_state(self.step.optimiser) if directory else TrainingState()
        self.best_weights: dict[str, Tensor] = {}
        self._validation_count = _count_validations(config.budget)
        self._next_validation, self._last_save, self._save_seconds = 0.0, self.state.seconds, 0.0
        self._next_preview = float(_PREVIEW_TIME_RATIO)  # the first takes about a second

    @property
    def progress(self) -> float:
        if self.budget.iterations:
            return self.state.iteration / self.budget.iterations
        assert self.budget.minutes
        return min(self.state.seconds / (60 * self.budget.minutes), 1.0) if self.state.iteration else 0.0

    def train(self) -> tuple[ModelSpec, dict[str, Tensor]]:
        """The calibrated specification, and the best weights."""
        state = self.state
        if state.iteration:
            _logger.info(f"Resuming at iteration {state.iteration}.")
            self.processes.run_on_rank_zero(self._restore_best)
        worker_count = count_workers(self.step.device) if self.batches.resident_voxels is None else 0
        with (
            defer_signals() if self.directory else nullcontext(list[int]()) as signals,
            closing(prefetch_batches(self.batches.draw_inputs, state.iteration, worker_count)) as batches,
        ):
            self._run_until_stopped(batches, signals)
            if self.progress == 1 and not state.finished:
                self.processes.run_on_rank_zero(self._finish)
        if signals or self.progress < 1:
            _logger.info(f"Saved at iteration {state.iteration}; add --resume to continue.")
            signal.raise_signal(signals[0] if signals else signal.SIGTERM)
        return self.processes.broadcast_object((self.spec, self.best_weights))

    def _run_until_stopped(self, batches: Iterator[Sequence[Tensor]], signals: list[int]) -> None:
        state, start = self.state, time.monotonic() - self.state.seconds
        with show_progress("Training") as advance:
            advance(self.progress)
            while (previous := self.progress) < 1:
                losses = self._run_steps(batches, signals)
                *losses, state.seconds, is_stopped = self.processes.average_values(
                    *losses, time.monotonic() - start, len(signals)
                )
                for loss in losses:
                    self._require_finite(loss)
                    state.iteration += 1
                    state.recent_loss += (loss - state.recent_loss) / min(state.iteration, 50)
                advance(self.progress - previous)
                self._validate_if_due()
                interval = min(state.seconds / self.progress / _SAVE_COUNT, _MAX_SAVE_INTERVAL)
                if is_stopped or state.seconds - self._last_save > max(
                    interval, _SAVE_TIME_RATIO * self._save_seconds
                ):
                    self._last_save, self._save_seconds = (
                        state.seconds,
                        self._time_on_rank_zero(self._save_state),
                    )
                if is_stopped:
                    break

    def _run_steps(self, batches: Iterator[Sequence[Tensor]], signals: list[int]) -> list[float]:
        """The losses of several steps on a GPU, which is waited for once; or of one step on a CPU."""
        first, total, losses = self.state.iteration, self.budget.iterations, []
        count = _GPU_STEPS_PER_WAIT if self.step.device.type == "cuda" else 1
        for iteration in range(first, min(first + count, total or first + count)):
            losses.append(self.step(next(batches), iteration, iteration / total if total else self.progress))
            if signals and self.processes.size == 1:
                break
        return torch.stack(losses).tolist()

    def _validate_if_due(self) -> None:
        state = self.state
        if (due := int(self.progress * self._validation_count)) > state.validated:
            state.validated = due
            if self.budget.iterations or self.progress == 1 or state.seconds >= self._next_validation:
                self._next_validation = state.seconds + _VALIDATION_TIME_RATIO * self._time_on_rank_zero(
                    self._validate
                )

    def _time_on_rank_zero(self, function: Callable[[], None]) -> float:
        """Every process gets the same seconds, so that all decide alike."""
        start = time.monotonic()
        self.processes.run_on_rank_zero(function)
        return self.processes.average_values(time.monotonic() - start)[0]

    def _require_finite(self, value: float) -> None:
        if not math.isfinite(value):
            is_saved = self.directory and self.state.best is not None
            outcome = "the best weights so far are kept" if is_saved else "no model was saved"
            raise InputError(f"the loss is not finite at iteration {self.state.iteration + 1}; {outcome}")

    def _check_weights(self) -> None:
        """A bad gradient spoils the weights one step before the loss shows it."""
        self._require_finite(float(sum(tensor.sum() for tensor in self.step.optimiser.average.values())))

    def _restore_best(self) -> None:
        """The stored weights may be newer than the state, or have been scored by another release."""
        assert self.directory
        if self.state.best is None:
            return
        self.best_weights = store.read_weights(self.directory.path)
        if self.state.finished:
            self.spec = store.read_spec(self.directory.path)
        else:
            self.model.net.load_state_dict(self.best_weights)
            self.state.best = self.validation.score(self.model)[0]

    def _save_state(self) -> None:
        if self.directory:
            self._check_weights()
            self.directory.save_state(self.step.optimiser, self.state)

    def _save_model(self) -> None:
        if self.directory:
            store.write_model(self.directory.path, self.spec, self.best_weights)

    def _validate(self) -> None:
        self._check_weights()
        state, weights = self.state, self.step.optimiser.average
        self.model.net.load_state_dict(weights)
        score, results = self.validation.score(self.model)
        state.history.append(
            {
                "iteration": state.iteration,
                "seconds": state.seconds,
                "loss": state.recent_loss,
                "score": score,
            }
        )
        if state.best is None or score >= state.best or self.validation.is_blank:
            self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
            self._save_model()
            state.best = score
        _logger.info(f"Iteration {state.iteration}: {self.validation.format_score(score)}")
        if not self.directory:
            return
        monitor.log_to_tensorboard(self.directory.state_directory, state, self.validation.validator.metric)
        if self.progress == 1 or state.seconds >= self._next_preview:
            start = time.monotonic()
            monitor.draw_previews(self.directory.state_directory, state, self.validation, results)
            self._next_preview = state.seconds + _PREVIEW_TIME_RATIO * (time.monotonic() - start)

    def _finish(self) -> None:
        """Calibrate the best weights, and store them."""
        net, validation = self.model.net, self.validation
        net.load_state_dict(self.best_weights)

        def with_spec(spec: ModelSpec) -> Model:
            return Model(spec, net, self.model.backend)

        spec, score = select_steps(self.model, validation)
        if validation.method.predicts_error:
            spec = calibrate_error(with_spec(spec), validation)
        if isinstance(validation.method, TextureDiffusion):
            spec = calibrate_slice_correlation(with_spec(spec), self.dataset)
        if TASKS[spec.task].get_recipe(spec.recipe).selects_cleanup:
            spec = select_cleanup(with_spec(spec), self.dataset, validation.validator)
        self.spec = check_precisions(with_spec(spec), validation)
        self._save_model()
        self.state.finished = True
        self._save_state()
        assert self.state.best is not None
        location = f" in {self.directory.path}" if self.directory else ""
        summary = validation.format_score(self.state.best if score is None else score)
        _logger.info(f"Kept the best weights{location}, with steps {spec.steps}: {summary}")
