"""Every GPU test and benchmark in order of priority, within ten minutes. It fetches nothing.

    python -m tests.gpu.run_all [LOG_DIRECTORY]

A stage that exceeds its fraction of the time is stopped and reported, and unused time goes to the later
stages. The compiled module is built first if it is missing.
"""

import os
import signal
import subprocess
import sys
import time
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUDGET = 580  # seconds
PYTEST = "-m", "pytest", "-v", "-rs", "--tb=short", "-p", "no:cacheprovider"
PIP_WHEEL = "-m", "pip", "wheel", ".", "--no-build-isolation", "--no-deps", "--no-index", "--wheel-dir=build"
BENCHMARKS = "benchmarks/speed/test_networks.py", "benchmarks/speed/test_ops.py"

# Each stage's name, weight in the time budget, and arguments to Python.
# Those that time anything run alone. The compiled baselines first run in parallel, to fill torch's cache.
STAGES = [
    ("plans", 6, (*PYTEST, "-s", "tests/gpu/test_candidates.py")),
    (
        "product",
        1,
        (*PYTEST, "-n", "8", "-m", "gpu", "tests/gpu", "tests/ops", "--ignore=tests/gpu/test_candidates.py"),
    ),
    (
        "kernels",
        2,
        (*PYTEST, "-n", "8", "tests/kernels", "-k", "not test_compile and not spills and not nvcc"),
    ),
    ("compiling", 4, (*PYTEST, "-n", "4", *BENCHMARKS, "-k", "cuda and compile", "--benchmark-disable")),
    ("benchmarks", 6, (*PYTEST, *BENCHMARKS, "-k", "cuda", "--benchmark-columns=min,median")),
]
BUILD = (
    "build",
    2,
    (*PIP_WHEEL, "-Ccmake.define.FASTDIFF_IN_PLACE=ON", "-Ccmake.define.FASTDIFF_HOST_ONLY=ON"),
)


def run_stages(stages, budget, log_directory):
    """Each stage's outcome."""
    deadline, outcomes = time.monotonic() + budget, {}
    log_directory.mkdir(parents=True, exist_ok=True)
    for index, (name, weight, arguments) in enumerate(stages):
        start = time.monotonic()
        timeout = (deadline - start) * weight / sum(stage[1] for stage in stages[index:])
        with (log_directory / f"{name}.log").open("w") as log:
            command = [sys.executable, "-u", *arguments]
            stage = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
            try:
                outcomes[name] = "FAILED" if stage.wait(timeout) else "passed"
            except subprocess.TimeoutExpired:
                outcomes[name] = "STOPPED"
            finally:
                if stage.poll() is None:
                    os.killpg(stage.pid, signal.SIGKILL)
                    stage.wait()
        print(*(log_directory / f"{name}.log").read_text().splitlines()[-12:], sep="\n")
        print(f"== {name}: {outcomes[name]} after {time.monotonic() - start:.0f} s", flush=True)
    return outcomes


if __name__ == "__main__":
    import torch

    if not torch.cuda.is_available():
        sys.exit("expected a CUDA GPU, and torch finds none")
    is_built = any((ROOT / "fastdiff" / f"_C{suffix}").exists() for suffix in EXTENSION_SUFFIXES)
    results = run_stages(
        [BUILD] * (not is_built) + STAGES, BUDGET, Path((sys.argv[1:] or ["results/gpu"])[0])
    )
    print(results)
    sys.exit(set(results.values()) != {"passed"})
