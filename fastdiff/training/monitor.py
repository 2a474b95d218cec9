"""The files that show a run's progress: a TensorBoard log, the curves and a preview."""

import tempfile
import time
from pathlib import Path

from fastdiff.evaluation.drawing import save_panels
from fastdiff.files import stage_output, wrap_write_errors
from fastdiff.tasks.parts.validator import Cases
from fastdiff.training.run import TrainingState
from fastdiff.training.validation import Validation


def log_to_tensorboard(directory: Path, state: TrainingState, metric: str) -> None:
    """The whole history as one file, so that a resumed run has no repeats and no host name is stored."""
    from torch.utils.tensorboard import SummaryWriter

    start = time.time() - state.seconds
    with wrap_write_errors(directory), tempfile.TemporaryDirectory() as temporary_directory:
        with SummaryWriter(temporary_directory) as writer:
            for entry in state.history:
                for tag, key in (("training/loss", "loss"), (f"validation/{metric}", "score")):
                    writer.add_scalar(tag, entry[key], int(entry["iteration"]), start + entry["seconds"])
        with stage_output(directory / "events.out.tfevents.0") as staging_path:
            staging_path.write_bytes(next(Path(temporary_directory).iterdir()).read_bytes())


def draw_previews(directory: Path, state: TrainingState, validation: Validation, results: Cases) -> None:
    from matplotlib.figure import Figure

    figure, validator = Figure(figsize=(9, 3.2), layout="constrained"), validation.validator
    losses, scores = figure.subplots(1, 2)
    iterations = [entry["iteration"] for entry in state.history]
    losses.plot(iterations, [entry["loss"] for entry in state.history], ".-")
    losses.set(xlabel="iteration", ylabel="training loss")
    scores.plot(iterations, [entry["score"] for entry in state.history], ".-", label="model")
    if validation.baseline is not None:
        scores.axhline(validation.baseline, color="grey", linestyle="--", label=validator.baseline_name)
    scores.set(xlabel="iteration", ylabel=f"validation {validator.metric}")
    scores.legend()
    with stage_output(directory / "curves.png") as staging_path:
        figure.savefig(staging_path)
    save_panels(
        directory / "sample.png", validation.make_preview(results), f"Validation, iteration {state.iteration}"
    )
