"""How a command shares the processor, and that the library leaves that to its caller."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fastdiff.cli.process import set_up_process

ROOT = Path(__file__).parents[2]
SETTINGS = ("OMP_", "GOMP_", "KMP_", "OPENBLAS_", "LOKY_")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="libgomp and quotas are Linux's")


def clean_environment():
    return {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}


def python(*arguments, **variables):
    environment = clean_environment() | variables
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_a_command_spins_briefly_and_keeps_to_its_quota():
    shown = python("-m", "fastdiff", "info", OMP_DISPLAY_ENV="verbose", LOKY_MAX_CPU_COUNT="1")
    assert "GOMP_SPINCOUNT = '2000'" in shown and "GOMP_SPINCOUNT = '300000'" not in shown
    assert ", 1 threads" in shown


@pytest.mark.parametrize(
    ("variables", "quota", "threads", "spin"),
    [
        ({}, 3, "3", "2000"),
        ({}, 8, None, "2000"),
        ({"OMP_NUM_THREADS": "5", "GOMP_SPINCOUNT": "7"}, 3, "5", "7"),
        ({"OMP_WAIT_POLICY": "ACTIVE"}, 8, None, None),
    ],
)
def test_the_users_own_settings_stand(monkeypatch, variables, quota, threads, spin):
    monkeypatch.setattr(os, "environ", clean_environment() | variables)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr("loky.cpu_count", lambda: quota)
    set_up_process()
    assert (os.environ.get("OMP_NUM_THREADS"), os.environ.get("GOMP_SPINCOUNT")) == (threads, spin)


def test_the_library_sets_nothing_and_an_optimiser_does_not_import_the_compiler():
    python(
        "-c",
        """
import gc, os, sys, torch
state = lambda: (dict(os.environ), gc.get_threshold(), torch.get_num_threads())
before = state()
import fastdiff.cli
from fastdiff.config.training import Hyperparameters
from fastdiff.training.optimiser import Optimiser
net = torch.nn.Linear(2, 2)
net.bias.sum().backward()
Optimiser(net, Hyperparameters(batch_size=1, crop=8, adam_rate=1e-3, muon_rate=0.01)).update_weights()
assert state() == before and "torch._dynamo" not in sys.modules
""",
    )


LOOPS = """
#include <omp.h>
#include <cstdio>
#include <vector>

template <class Index>
void count(Index n, int threads) {
  std::vector<int> visits(n), seen(threads);
#pragma omp parallel num_threads(threads)
  {
    seen[omp_get_thread_num()] = 1;
#pragma omp for
    for (Index i = 0; i < n; ++i) visits[i] += 1;
#pragma omp for schedule(dynamic)
    for (Index i = 0; i < n; ++i) visits[n - 1 - i] *= 3;
#pragma omp for schedule(guided) nowait
    for (Index i = 0; i < n; ++i) visits[i] += 4;
  }
  int right = 0, team = 0;
  for (int value : visits) right += value == 7;
  for (int value : seen) team += value;
  std::printf("%d %d\\n", right, team);
}

int main() {
  for (int n : {0, 1, 2, 1001})
    for (int threads : {1, 3}) count<int>(n, threads), count<long>(n, threads), count<size_t>(n, threads);
}
"""


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_clangs_loops_run_on_torchs_runtime_alone(tmp_path):
    (tmp_path / "loops.cpp").write_text(LOOPS)
    sources = ["loops.cpp", ROOT / "csrc/cpu/gnu_openmp.cpp"]
    subprocess.run(["clang++", "-std=c++17", "-fopenmp", "-c", *sources], cwd=tmp_path, check=True)
    subprocess.run(["clang++", "loops.o", "gnu_openmp.o", "-l:libgomp.so.1"], cwd=tmp_path, check=True)
    lines = subprocess.check_output(tmp_path / "a.out", text=True).splitlines()
    assert lines == [f"{n} {threads}" for n in (0, 1, 2, 1001) for threads in (1, 3) for _ in range(3)]
