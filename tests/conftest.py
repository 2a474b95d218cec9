import functools
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A background shell starts its jobs with SIGINT ignored, and child processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

SHARED = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture(scope="session")
def shared():
    """The directory of real scans and parity cases that lies beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("the real data (../shared) is not beside this checkout")
    return SHARED


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def state_directory(tmp_path_factory):
    with mock.patch.dict(os.environ, XDG_STATE_HOME=str(tmp_path_factory.mktemp("state"))):
        yield


@pytest.fixture(scope="session", autouse=True)
def draw_previews():
    """Drawing takes longer than a test's whole run, so only `trained` draws. This is the real function."""
    from fastdiff.training import monitor

    draw = monitor.draw_previews
    with mock.patch.object(monitor, "draw_previews", lambda *_: None):
        yield draw


@pytest.fixture
def cli(capsys, monkeypatch):
    """Run the command line in this process: (status, output, errors)."""
    from fastdiff.cli import main

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["fastdiff", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    """Five oblique volumes, in the directories: clean, noisy, contrast, masks (0, 1, 4), coarse, thick."""
    from tests.phantoms import write_phantoms

    return write_phantoms(tmp_path_factory.mktemp("phantoms"))


@pytest.fixture(scope="session")
def trained(phantoms, tmp_path_factory, draw_previews):
    """The directory of a briefly trained default model for a task."""
    import fastdiff
    from tests.phantoms import get_datasets

    @functools.cache
    def train_model(task):
        out = tmp_path_factory.mktemp(task) / "run"
        with mock.patch("fastdiff.training.monitor.draw_previews", draw_previews):
            fastdiff.train(
                task, **get_datasets(task, phantoms), out=out, iterations=150, batch_size=4, device="cpu"
            )
        return out

    return train_model
