import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest
import torch

from fastdiff.training.data.prefetch import count_workers, prefetch_batches


def draw_batch(iteration):
    if iteration == 40:
        raise ValueError("no such batch")
    return torch.full((300, 300), iteration), torch.tensor(os.getpid())


def collect_batches(batches, count):
    """The iterations, and the processes that drew them."""
    taken = [(int(batch[-1, -1]), int(process_id)) for batch, process_id in itertools.islice(batches, count)]
    return [iteration for iteration, _ in taken], {process_id for _, process_id in taken}


def test_workers_draw_the_batches_in_order_and_end_with_the_run():
    with closing(prefetch_batches(draw_batch, 5, 2)) as batches:
        iterations, process_ids = collect_batches(batches, 7)
    assert iterations == [*range(5, 12)]
    assert len(process_ids - {os.getpid()}) == 2 and not multiprocessing.active_children()
    assert count_workers(torch.device("cpu")) == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_to_a_worker_loses_no_batch(number):
    with closing(prefetch_batches(draw_batch, 0, 2)) as batches:
        _, process_ids = collect_batches(batches, 2)
        os.kill(min(process_ids), number)
        assert collect_batches(batches, 8)[0] == [*range(2, 10)]


def test_an_error_in_drawing_reaches_the_caller_at_its_batch():
    batches = prefetch_batches(draw_batch, 38, 2)
    assert collect_batches(batches, 2)[0] == [38, 39]
    with pytest.raises(ValueError, match="no such batch"):
        next(batches)


def test_workers_do_not_outlive_a_killed_parent():
    script = """
import os, torch
from fastdiff.training.data.prefetch import prefetch_batches
batches = prefetch_batches(lambda _: [torch.zeros(500, 500)], 0, 2)
next(batches)
os.kill(os.getpid(), 9)
"""
    # The output ends only when every process that shares it has.
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120).returncode == -9
