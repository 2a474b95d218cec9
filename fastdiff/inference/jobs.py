"""Predicting files. Reading runs one case ahead of the sampling, and writing one case behind."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fastdiff import scans
from fastdiff.errors import InputError, raise_all
from fastdiff.files import clear_drafts, require_writable
from fastdiff.inference import provenance
from fastdiff.inference.destinations import Destination, get_file_identities
from fastdiff.inference.device import get_torchrun_variable
from fastdiff.inference.predictor import Predictor, ResultCallback
from fastdiff.progress import show_progress
from fastdiff.scans.case import summarise_notes
from fastdiff.scans.discovery import UNCERTAINTY_DIRECTORY
from fastdiff.scans.formats.detection import get_scan_stem
from fastdiff.scans.pairing import Sources, get_source_path
from fastdiff.tasks.parts.reconstructor import Reconstruction, Reconstructor

_logger = logging.getLogger(__name__)


class Job(NamedTuple):
    name: str
    sources: Sources
    result: Destination
    maps: Mapping[str, Destination]  # every map that the task can write, by suffix
    settings: Mapping[str, object]  # the model and the options

    def compute_digest(self) -> str:
        return provenance.compute_digest(self.settings, self.sources)


def _create_job(
    reconstructor: Reconstructor,
    name: str,
    sources: Sources,
    out: Path,
    is_single_file: bool,
    settings: Mapping[str, object],
) -> Job:
    source, stem = next(iter(sources.values())), get_scan_stem(out)
    if is_single_file:
        result = Destination(out.with_name(stem), out.name.removeprefix(stem), is_explicit=True)
    else:
        result = Destination(
            out / name, scans.choose_result_suffix(source, bool(reconstructor.layout.labels))
        )
    # Among many results, a subdirectory keeps the maps from being taken for cases.
    directory = out.parent if is_single_file else out / UNCERTAINTY_DIRECTORY
    suffix = (
        scans.choose_result_suffix(source) if result.suffix == ".dcm" else result.suffix
    )  # no map is a SEG
    maps = {
        key: Destination(directory / (result.base.name + key), suffix) for key in reconstructor.map_suffixes
    }
    return Job(name, sources, result, maps, settings)


def plan_jobs(
    reconstructor: Reconstructor,
    cases: Mapping[str, Sources],
    out: Path,
    settings: Mapping[str, object],
    *,
    task_name: str,
    overwrite: bool,
    resume: bool,
) -> list[Job]:
    """This process's shard of the work. Every error that needs no pixels is raised here.

    `settings` identifies the model and the options, so that `resume` keeps only the results that they made.
    `task_name` labels the results in a BIDS derivative.
    """
    if overwrite and resume:
        raise InputError("expected --overwrite or --resume, got both")
    out = out.expanduser()
    is_single_file = scans.has_scan_suffix(out) and not out.is_dir()
    if is_single_file and len(cases) > 1:
        raise InputError(f"{out}: expected a directory for {len(cases)} results, got a file name")
    if not is_single_file and out.exists() and not out.is_dir():
        raise InputError(f"{out}: expected a directory, or a file name with a scan's extension")
    require_writable(out)

    jobs = [_create_job(reconstructor, *case, out, is_single_file, settings) for case in cases.items()]
    if not is_single_file and (bases := reconstructor.locate_results(cases, out, task_name)):
        jobs = [job._replace(result=job.result._replace(base=bases[job.name])) for job in jobs]
    for directory in {x.base.parent for job in jobs for x in (job.result, *job.maps.values())}:
        clear_drafts(directory)
    requested = [key for key, is_requested in reconstructor.map_suffixes.items() if is_requested]
    for key in requested:
        require_writable(jobs[0].maps[key].base)
    rank, process_count = get_torchrun_variable("RANK", 0), get_torchrun_variable("WORLD_SIZE", 1)
    local_jobs = jobs[rank::process_count]
    finished = _check_destinations(local_jobs, jobs, requested, overwrite, resume)

    if process_count > 1:
        _logger.info(f"Process {rank + 1} of {process_count} takes {len(local_jobs)} of {len(jobs)} cases.")
    if finished:
        _logger.info(f"Keeping {len(finished)} finished {'case' if len(finished) == 1 else 'cases'}.")
    return [job for job in local_jobs if job.name not in finished]


def _check_destinations(
    local_jobs: Sequence[Job],
    jobs: Sequence[Job],
    requested_maps: Sequence[str],
    overwrite: bool,
    resume: bool,
) -> set[str]:
    """Returns the names of the finished cases. An old map must not stay beside a new result either."""
    existing = {
        job.name: [path for x in (job.result, *job.maps.values()) for path in x.find_existing()]
        for job in local_jobs
    }
    if not any(existing.values()):
        return set()
    inputs = get_file_identities(
        filter(None, (get_source_path(x) for job in jobs for x in job.sources.values()))
    )
    finished, errors = set(), []
    for job in local_jobs:
        paths = existing[job.name]
        if overlapping := [path for path in paths if inputs & get_file_identities([path])]:
            errors += [f"{path}: is an input, and is never overwritten" for path in overlapping]
        elif paths and not (overwrite or resume):
            errors += [
                f"{path}: already exists; choose another name, or pass --overwrite or --resume"
                for path in paths
            ]
        elif paths and resume and provenance.read_record(job.result.path) != job.compute_digest():
            errors.append(
                f"{paths[0]}: cannot be resumed, as it is not recorded as made from this input by this model "
                "and these options; choose another name, or pass --overwrite"
            )
        elif resume and all(
            x.find_existing() for x in (job.result, *map(job.maps.__getitem__, requested_maps))
        ):
            finished.add(job.name)
        else:
            for path in paths:
                try:
                    scans.check_replaceable(path)
                except InputError as error:
                    errors.append(str(error))
    raise_all(errors)
    return finished


def _write_outputs(job: Job, reconstruction: Reconstruction, overwrite: bool) -> Path:
    """The order ensures that, after any kill, a result with a matching record is valid."""

    def write_maps() -> None:
        for key, destination in job.maps.items():
            if key in reconstruction.maps:
                destination.write(reconstruction.maps[key], overwrite)
            elif overwrite:
                destination.remove()

    if overwrite and job.result.find_existing():
        provenance.write_record(job.result.path, "")
        path = job.result.write(reconstruction.result, overwrite)  # first, so that a full disk costs nothing
        for destination in job.maps.values():
            destination.remove()
        write_maps()
        provenance.write_record(job.result.path, job.compute_digest())
        return path
    provenance.write_record(job.result.path, job.compute_digest())
    write_maps()
    return job.result.write(reconstruction.result, overwrite)


def run_jobs(
    predictor: Predictor, jobs: Sequence[Job], overwrite: bool, on_result: ResultCallback | None = None
) -> None:
    """Bad cases are reported together, after the rest are done."""
    errors, notes = [], {}

    def wait_for_write(future: Future[Path] | None) -> None:
        try:
            if future:
                _logger.info(f"Wrote {future.result()}")
        except InputError as error:
            errors.append(str(error))

    with ThreadPoolExecutor(2) as pool, show_progress("Predicting", len(jobs)) as advance:
        reads = (pool.submit(predictor.load_case, job.sources) for job in jobs)
        next_read, write = next(reads, None), None
        for job in jobs:
            assert next_read
            read, next_read = next_read, next(reads, None)
            try:
                case = read.result()
                reconstruction = predictor.predict_case(case, advance)
            except InputError as error:
                errors.append(str(error))
                continue
            wait_for_write(write)
            notes[job.name] = case.notes
            write = pool.submit(_write_outputs, job, reconstruction, overwrite)
            if on_result:
                on_result(job.name, case, reconstruction)
        wait_for_write(write)
    for note in summarise_notes(notes):
        _logger.info(note)
    raise_all(errors)
