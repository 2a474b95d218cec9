"""Benchmarks each candidate in a child process.

A kernel that crashes or hangs makes the GPU unusable for its process, so none is tried in the user's.
"""

import faulthandler
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from fastdiff.ops import devices
from fastdiff.ops.autotune import cache, candidates
from fastdiff.ops.autotune.spec import Baseline, BenchmarkResult, BenchmarkSpec, NetworkSpec, Size
from fastdiff.ops.autotune.validation import benchmark_candidate
from fastdiff.ops.dispatch import BackendConfig

TIMEOUT = 300.0  # seconds for one candidate, most of which are spent compiling its kernels
_CHILD_PROGRAM = "import sys; from fastdiff.ops.autotune.runner import run_child; run_child(*sys.argv[1:])"
_EXTERNAL_SIGNALS = signal.SIGINT, signal.SIGKILL, signal.SIGTERM  # from a user, scheduler or OOM killer
_log = logging.getLogger(__name__)


def run_child(directory: str, timeout: str) -> None:
    """The child process. It also terminates itself if it hangs, in case its parent has exited."""
    faulthandler.dump_traceback_later(2 * float(timeout), exit=True)
    result = benchmark_candidate(pickle.loads(Path(directory, "spec").read_bytes()))
    Path(directory, "result").write_bytes(pickle.dumps(result))


def benchmark_in_child(spec: BenchmarkSpec, timeout: float) -> BenchmarkResult:
    if spec.device.type == "cuda":
        torch.cuda.empty_cache()
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for torch's deterministic mode
    }
    try:
        with tempfile.TemporaryDirectory() as directory, Path(directory, "log").open("wb") as log:
            Path(directory, "spec").write_bytes(pickle.dumps(spec))
            command = [sys.executable, "-P", "-c", _CHILD_PROGRAM, directory, str(timeout)]
            status = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, timeout=timeout
            ).returncode
            if status == 0 and Path(directory, "result").exists():
                return pickle.loads(Path(directory, "result").read_bytes())
            last_line = Path(directory, "log").read_text(errors="replace").strip().splitlines()[-1:]
    except subprocess.TimeoutExpired:
        return BenchmarkResult(failure_reason=f"it did not finish in {timeout:g} s")
    except OSError as error:
        reason = f"its process could not start: {error.strerror}"
        return BenchmarkResult(failure_reason=reason, is_permanent=False)
    reason = ": ".join([f"it crashed with status {status}", *last_line])
    return BenchmarkResult(failure_reason=reason, is_permanent=-status not in _EXTERNAL_SIGNALS)


def benchmark_candidates(
    spec: BenchmarkSpec, configs: Sequence[BackendConfig], refresh: bool = False
) -> dict[BackendConfig, BenchmarkResult]:
    """Each config's result, from the cache unless `refresh`. A lock keeps processes from timing at once."""
    from filelock import FileLock

    if not refresh and len(results := cache.get_cached_results(spec, configs)) == len(configs):
        return results
    with ExitStack() as stack:
        with suppress(OSError):
            cache.get_cache_directory().mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(cache.get_cache_directory() / "lock"))
        results = {} if refresh else cache.get_cached_results(spec, configs)
        if missing := [config for config in configs if config not in results]:
            job = "training" if spec.training else "sampling"
            _log.warning(f"Validating and timing the plans for {job} on {spec.device}; the result is cached.")
        for config in missing:
            candidate, fallback_result = spec._replace(config=config), results.get(configs[0])
            if fallback_result and not fallback_result.has_run:
                result = BenchmarkResult(failure_reason="it was skipped", is_permanent=False)
            else:
                result = benchmark_in_child(candidate, TIMEOUT)
                if not result.has_run and config == configs[0]:
                    # If plain torch cannot run, the cause is the state of the machine and not a kernel.
                    result = result._replace(is_permanent=False)
                    _log.warning(
                        f"No plan can be validated now, so {config} is used: {result.failure_reason}"
                    )
                elif result.failure_reason:
                    _log.warning(f"Plan {config} is rejected: {result.failure_reason}")
            cache.store_result(candidate, result)
            results[config] = result
    return {config: results[config] for config in configs}


def rank_valid_configs(results: Mapping[BackendConfig, BenchmarkResult]) -> list[BackendConfig]:
    """Fastest first."""
    durations = {
        config: result.seconds
        for config, result in results.items()
        if result.seconds and not result.failure_reason
    }
    return sorted(durations, key=durations.__getitem__)


def compare_plans(
    network: NetworkSpec,
    device: torch.device,
    training: bool,
    baselines: Mapping[str, Baseline],
    size: Size | None = None,
) -> dict[str, Any]:
    """Validate and time every candidate again, which refreshes the cache, and time `baselines` too."""
    precision = devices.get_default_precision(device, training)
    configs = candidates.list_candidates(device, precision, training, fp8=True)
    spec = BenchmarkSpec(network, device, size or candidates.get_benchmark_size(device), training, configs[0])
    results = benchmark_candidates(spec, configs, refresh=True)
    best = next((config for config in rank_valid_configs(results) if config.precision != "fp8"), configs[0])
    results_by_name = {str(config): result for config, result in results.items()}
    for name, baseline in baselines.items():
        results_by_name[name] = benchmark_in_child(spec._replace(baseline=baseline), 2 * TIMEOUT)
    rows = {
        name: {"seconds": result.seconds, "error": result.error, "failure_reason": result.failure_reason}
        for name, result in results_by_name.items()
    }
    return {"size": spec.size, "chosen": str(best), "results": rows}
