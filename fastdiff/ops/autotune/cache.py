"""Benchmark results and accumulated GPU time, stored in the user's cache directory."""

import functools
import hashlib
import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs

from fastdiff.files import stage_output
from fastdiff.ops import extension
from fastdiff.ops.autotune.spec import BenchmarkResult, BenchmarkSpec
from fastdiff.ops.devices import describe_machine
from fastdiff.ops.dispatch import BackendConfig

_results: dict[Path, BenchmarkResult] = {}  # of this process, including those that could not be stored


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("fastdiff") / "plans"


@functools.cache
def _hash_sources(network_directory: Path) -> str:
    """Of the ops, the kernels, the compiled module and the directory that defines the network."""
    package = Path(__file__).parents[2]
    directories = package / "ops", package / "kernels", network_directory
    files = [file for directory in directories for file in sorted(directory.rglob("*.py"))]
    files += [Path(inspect.getfile(extension.MODULE))] if extension.MODULE else []
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _get_cache_path(spec: BenchmarkSpec, suffix: str) -> Path:
    sources = _hash_sources(Path(inspect.getfile(spec.network.network_class)).parent)
    key = describe_machine(spec.device), sources, spec.network, spec.size, spec.training, spec.config
    return get_cache_directory() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}{suffix}"


def _write_json(path: Path, value: object) -> None:
    with suppress(ValueError), stage_output(path) as staging_path:  # an unwritable cache costs only time
        staging_path.write_text(json.dumps(value))


def _load_result(spec: BenchmarkSpec) -> BenchmarkResult | None:
    """A corrupt file counts as absent."""
    path = _get_cache_path(spec, ".json")
    if path in _results:
        return _results[path]
    with suppress(OSError, ValueError, TypeError):
        result = BenchmarkResult(**json.loads(path.read_text()))
        if isinstance(result.failure_reason, str) or isinstance(result.seconds, float):
            return result
    return None


def store_result(spec: BenchmarkSpec, result: BenchmarkResult) -> None:
    path = _get_cache_path(spec, ".json")
    _results[path] = result
    if result.is_permanent:
        _write_json(path, result._asdict())


def get_cached_results(
    spec: BenchmarkSpec, configs: Sequence[BackendConfig]
) -> dict[BackendConfig, BenchmarkResult]:
    return {config: result for config in configs if (result := _load_result(spec._replace(config=config)))}


def get_usage_path(spec: BenchmarkSpec) -> Path:
    """The file that accumulates the seconds for which this network has run without validation results."""
    return _get_cache_path(spec, ".seconds")


def load_usage(path: Path) -> float:
    with suppress(OSError, ValueError):
        return float(path.read_text())
    return 0.0


def add_usage(path: Path, seconds: float) -> None:
    """Concurrent processes may lose each other's update, which only delays the validation."""
    _write_json(path, load_usage(path) + seconds)
