"""The commands that write results to files."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fastdiff.checkpoints.serialisation import compute_checksum
from fastdiff.inference.jobs import plan_jobs, run_jobs
from fastdiff.inference.model import Model, collect_keywords
from fastdiff.tasks import TASKS

_logger = logging.getLogger(__name__)


def predict_files(
    model: Model,
    inputs: Sequence[str],
    coarse: str | None,
    out: Path,
    keywords: Mapping[str, object],
    overwrite: bool = False,
    resume: bool = False,
) -> None:
    predictor = model.create_predictor(keywords)
    cases, notes = predictor.reconstructor.collect_cases(inputs, coarse, predictor.options.skip_unpaired)
    settings = {
        **keywords,
        "precision": model.requested_precision,
        "model": compute_checksum(model.net.state_dict(), model.spec.model_dump(mode="json")),
    }
    for note in notes:
        _logger.info(note)
    jobs = plan_jobs(
        predictor.reconstructor,
        cases,
        out,
        settings,
        task_name=TASKS[model.spec.task].command,
        overwrite=overwrite,
        resume=resume,
    )
    run_jobs(predictor, jobs, overwrite or resume)


def run_single_scan(command: str, inputs: Sequence[str], arguments: Mapping[str, object]) -> None:
    from fastdiff.training.single_scan import SingleScanRequest

    keywords: dict[str, Any] = collect_keywords(arguments)
    out, overwrite = keywords.pop("out"), keywords.pop("overwrite", False)
    settings = {
        name: keywords.pop(name) for name in ("keep", "report", "resume", "device") if name in keywords
    }
    SingleScanRequest(command, inputs, keywords, **settings).write_outputs(out, overwrite)
