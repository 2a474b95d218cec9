"""Training without a target and then predicting, on the same scans."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from fastdiff.config.base import validate_options
from fastdiff.config.layout import Channel, Layout
from fastdiff.config.training import TrainingOptions
from fastdiff.evaluation.comparison import ComparisonReport
from fastdiff.evaluation.report import check_report_path
from fastdiff.inference.device import choose_device
from fastdiff.inference.jobs import plan_jobs, run_jobs
from fastdiff.inference.model import Model, Output, format_outputs
from fastdiff.inference.predictor import ResultCallback, split_options
from fastdiff.scans.case import Case
from fastdiff.scans.pairing import ScanCollection
from fastdiff.tasks import resolve_task
from fastdiff.tasks.parts.reconstructor import Reconstruction
from fastdiff.training.launch import train_model

_logger = logging.getLogger(__name__)


class SingleScanRequest:
    """Training takes a while, so every error that needs no trained network is raised before it."""

    def __init__(
        self,
        command: str,
        inputs: Sequence[ScanCollection],
        keywords: Mapping[str, object],
        *,
        keep: Path | None = None,
        report: str | Path | None = None,
        resume: bool = False,
        initial: Model | None = None,
        device: str | torch.device | None = None,
        backend: str = "auto",
    ) -> None:
        """`keywords` holds the options of training and those of the task."""
        self.definition, self.inputs = resolve_task(command, has_input=True, has_target=False), inputs
        self.keep, self.resume, self.initial = keep and keep.expanduser(), resume, initial
        self.device, self.backend, self.settings = (
            choose_device(device),
            backend,
            {**keywords, "command": command},
        )
        self.command, self.report = command, report
        names = TrainingOptions.model_fields
        self.options = validate_options(
            TrainingOptions, {name: x for name, x in keywords.items() if name in names}
        )
        # These are the scans that the model was trained on, so they need no check against them.
        self.prediction_keywords = {name: x for name, x in keywords.items() if name not in names} | {
            "unchecked": True
        }
        self.task_options = split_options(self.definition, self.prediction_keywords)[1]
        channel = Channel(intensity="relative")
        untrained = self.definition.config_type(
            layout=Layout(inputs=(channel,), target=channel), axis=self.options.axis or "axial"
        )
        self.reconstructor = self.definition.build(untrained, self.task_options).reconstructor
        self.cases, _ = self.reconstructor.collect_cases(inputs, None, self.options.skip_unpaired)

    def train(self) -> Model:
        for sources in self.cases.values():
            self.reconstructor.check_before_training(sources)
        is_needed = self.keep or any(map(self.reconstructor.needs_training, self.cases.values()))
        return train_model(
            self.definition,
            self.reconstructor.assign_training_roles(self.inputs, self.cases),
            self.options if is_needed else self.options.replace(minutes=None, iterations=1),
            self.task_options,
            out=self.keep,
            resume=self.resume,
            initial=self.initial,
            device=self.device,
            backend=self.backend,
        )

    @contextmanager
    def _open_report(
        self, path: Path | None, finished: Sequence[str] = ()
    ) -> Iterator[ResultCallback | None]:
        """The report is also written if some cases fail. `finished` names those that `resume` keeps."""
        report, names = ComparisonReport(self.command), []
        for name in finished:
            report.add_case(name, ["its result was kept from an earlier run"], {})

        def add_case(name: str, case: Case, reconstruction: Reconstruction) -> None:
            scans = self.reconstructor.list_report_scans(case, reconstruction) if report.has_room else {}
            report.add_case(name, case.notes, scans)
            names.append(name)

        try:
            yield add_case if path else None
        finally:
            if path and (names or (finished and not path.exists())):
                report.write(path)
                _logger.info(f"Wrote {path}")

    def _check_report_path(self, overwrite: bool) -> Path | None:
        return None if self.report is None else check_report_path(self.report, overwrite or self.resume)

    def compute_outputs(self) -> Output | list[Output]:
        with self._open_report(self._check_report_path(overwrite=False)) as on_result:
            reconstructions = self.train().reconstruct_cases(
                self.inputs, None, self.prediction_keywords, on_result
            )
        return format_outputs(reconstructions, self.inputs[0])

    def write_outputs(self, out: Path, overwrite: bool) -> None:
        report_path = self._check_report_path(overwrite)
        jobs = plan_jobs(
            self.reconstructor,
            self.cases,
            out,
            self.settings,
            task_name=self.command,
            overwrite=overwrite,
            resume=self.resume,
        )
        pending = {job.name for job in jobs}
        with self._open_report(
            report_path, [name for name in self.cases if name not in pending]
        ) as on_result:
            if jobs:
                predictor = self.train().create_predictor(self.prediction_keywords)
                run_jobs(predictor, jobs, overwrite or self.resume, on_result)
