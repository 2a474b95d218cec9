import errno
import os
import signal
import socket
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
from filelock import FileLock

import fastdiff
from fastdiff import InputError
from fastdiff.training.step import TrainingStep
from tests.hooks import call_after_iteration
from tests.phantoms import get_datasets, read_contents

SETTINGS = {"iterations": 60, "batch_size": 4, "crop": 16, "device": "cpu"}
TORCHRUN = "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"


def train_denoiser(phantoms, out, **options):
    return fastdiff.train("denoise", **get_datasets("denoise", phantoms) | SETTINGS | options, out=out)


def create_command(phantoms, out, *launcher):
    options = {"input": phantoms / "noisy", "target": phantoms / "clean", "out": out} | SETTINGS
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [sys.executable, *launcher, "-m", "fastdiff", "train", "denoise", "--resume", *flags]


def read_tensors(run):
    files = "model.safetensors", "training/state.safetensors"
    return [safetensors.torch.load_file(run / name) for name in files]


def send_signal_after_first_save(arguments, run, number, **options):
    with subprocess.Popen(arguments, **options) as process:
        while not (run / "training/state.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(number)
    return process.returncode


@pytest.fixture(scope="module")
def undisturbed(phantoms, tmp_path_factory):
    run = tmp_path_factory.mktemp("undisturbed")
    train_denoiser(phantoms, run)
    return run


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_resumes_to_the_same_bits(phantoms, undisturbed, tmp_path, number):
    assert send_signal_after_first_save(create_command(phantoms, tmp_path), tmp_path, number) == -number
    train_denoiser(phantoms, tmp_path, resume=True)
    torch.testing.assert_close(read_tensors(tmp_path), read_tensors(undisturbed), rtol=0, atol=0)


def test_ctrl_c_saves_first(phantoms, undisturbed, tmp_path, capsys):
    with (
        pytest.raises(KeyboardInterrupt),
        call_after_iteration(34, lambda: signal.raise_signal(signal.SIGINT)),
    ):
        train_denoiser(phantoms, tmp_path)
    train_denoiser(phantoms, tmp_path, resume=True)
    assert "Resuming at iteration 34" in capsys.readouterr().out
    torch.testing.assert_close(read_tensors(tmp_path), read_tensors(undisturbed), rtol=0, atol=0)


def test_a_run_is_not_touched_by_a_repeat_other_settings_or_a_second_process(phantoms, undisturbed):
    before = read_contents(undisturbed)
    attempts = {
        "already holds a run": {},
        "seed 0, not 1": {"resume": True, "seed": 1},
        "other scans": {"resume": True, "target": phantoms / "contrast"},
    }
    for cause, options in attempts.items():
        with pytest.raises(InputError, match=cause):
            train_denoiser(phantoms, undisturbed, **options)
    with FileLock(undisturbed / "training/.lock"), pytest.raises(InputError, match="another process"):
        train_denoiser(phantoms, undisturbed, resume=True)
    train_denoiser(phantoms, undisturbed, resume=True)  # it is finished, so there is nothing to do
    assert read_contents(undisturbed) == before


def test_a_full_disk_stops_the_run_and_keeps_the_last_good_weights(
    phantoms, undisturbed, tmp_path, monkeypatch
):
    def raise_no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match="No space left"),
        call_after_iteration(30, lambda: patch.setattr(os, "fsync", raise_no_space)),
    ):
        train_denoiser(phantoms, tmp_path)
    assert fastdiff.load(tmp_path, "cpu").spec.task == "denoise"
    train_denoiser(phantoms, tmp_path, resume=True)
    torch.testing.assert_close(read_tensors(tmp_path), read_tensors(undisturbed), rtol=0, atol=0)


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_best_weights(phantoms, tmp_path, monkeypatch):
    step = TrainingStep.__call__

    def run_with_nan(self, inputs, iteration, progress):
        return step(
            self, [inputs[0] * (torch.nan if iteration == 30 else 1), *inputs[1:]], iteration, progress
        )

    monkeypatch.setattr(TrainingStep, "__call__", run_with_nan)
    with pytest.raises(InputError, match="not finite at iteration 31; the best weights so far are kept"):
        train_denoiser(phantoms, tmp_path)
    assert all(tensor.isfinite().all() for file in read_tensors(tmp_path) for tensor in file.values())


def test_two_processes_match_one_and_resume(phantoms, undisturbed, tmp_path, unused_port):
    launcher = *TORCHRUN, "--master-port", str(unused_port)
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(create_command(phantoms, whole, *launcher), check=True, env=environment)
    torch.testing.assert_close(read_tensors(whole)[0], read_tensors(undisturbed)[0], rtol=0, atol=1e-4)

    send_signal_after_first_save(
        create_command(phantoms, broken, *launcher), broken, signal.SIGTERM, env=environment
    )
    output = subprocess.check_output(create_command(phantoms, broken, *launcher), env=environment, text=True)
    assert "Resuming" in output
    torch.testing.assert_close(read_tensors(broken), read_tensors(whole), rtol=0, atol=0)


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_a_run_does_not_resume_from_another_initial_model(phantoms, undisturbed, trained, tmp_path):
    options = get_datasets("denoise", phantoms) | {
        "out": tmp_path,
        "iterations": 1,
        "device": "cpu",
        "resume": True,
    }
    fastdiff.train("denoise", init=undisturbed, **options)
    with pytest.raises(fastdiff.InputError, match="initial model"):
        fastdiff.train("denoise", init=trained("denoise"), **options)


def test_running_out_of_memory_names_the_remedy(phantoms, tmp_path):
    with (
        pytest.raises(fastdiff.InputError, match="--batch-size"),
        call_after_iteration(1, lambda: torch.empty(1 << 50)),
    ):
        train_denoiser(phantoms, tmp_path)
