"""Running the experiments side by side, one thread each, and keeping each one's result."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import torch

from benchmarks.papers import fast_ddpm, heat, image_data
from benchmarks.papers.runs import Setup
from benchmarks.papers.scales import TASKS
from fastdiff.checkpoints.serialisation import write_json

JOBS = fast_ddpm.list_jobs() | heat.list_jobs()
_MAX_WORKERS = 4  # each holds its own copy of torch


def _get_experiment_name(job: str) -> str:
    return job.partition("-")[0]


def get_result_path(setup: Setup, name: str) -> Path:
    return setup.get_cache_path("scores", name, setup.scale[_get_experiment_name(name)]).with_suffix(".json")


def run_job(setup: Setup, name: str) -> str:
    start = setup.clock()
    result = JOBS[name](setup)
    write_json(get_result_path(setup, name), result | {"job seconds": setup.clock() - start})
    return name


def run_jobs(setup: Setup, names: list[str]) -> None:
    for name in names:  # here, since jobs share their data
        (image_data if _get_experiment_name(name) in TASKS else heat).prepare_dataset(
            setup, _get_experiment_name(name)
        )
    workers = min(torch.get_num_threads(), _MAX_WORKERS) if setup.device == "cpu" else 1
    context, start = multiprocessing.get_context("spawn"), time.monotonic()
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        try:
            running = [pool.submit(run_job, setup, name) for name in names]
            for count, job in enumerate(as_completed(running), 1):
                minutes = (time.monotonic() - start) / 60
                print(f"{job.result()}: {count} of {len(names)} after {minutes:.1f} min", flush=True)
        finally:
            pool.shutdown(cancel_futures=True)
