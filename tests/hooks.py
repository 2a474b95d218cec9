"""Observing and interrupting a training run."""

from contextlib import contextmanager
from unittest import mock

from fastdiff.training.step import TrainingStep


@contextmanager
def call_after_iteration(count, action):
    """Call `action` when the training step has run for the `count`th time, counting any resumed ones."""
    run_step = TrainingStep.__call__

    def run_step_then_act(self, inputs, iteration, progress):
        loss = run_step(self, inputs, iteration, progress)
        if iteration + 1 == count:
            action()
        return loss

    with mock.patch.object(TrainingStep, "__call__", run_step_then_act):
        yield
