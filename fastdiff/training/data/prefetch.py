"""Preparing batches ahead of the step, in worker processes.

A GPU needs them where the host has work on images: for volumes that it cannot hold, and for simulation.
"""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection

import loky
import torch
from torch import Tensor

DrawBatch = Callable[[int], Sequence[Tensor]]  # from an iteration
_MAX_WORKERS = 8


def count_workers(device: torch.device) -> int:
    """On a CPU the step needs every core. Workers are forked, to share the open cache, so need Linux."""
    if device.type == "cpu" or sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    core_count = loky.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(core_count - 1, 0), _MAX_WORKERS)


def _serve_batches(
    draw: DrawBatch, iterations: Iterable[int], pipe: Connection, parent_pipes: list[Connection]
) -> None:
    gc.freeze()  # the parent's garbage may be on the GPU, which a forked process must not touch
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for parent_pipe in parent_pipes:
        parent_pipe.close()  # so that the pipe breaks when the parent dies, and the run's lock is released
    with suppress(Exception):  # the parent meets any other error itself, when it draws that batch
        for iteration in iterations:
            pipe.send([tensor.numpy() for tensor in draw(iteration)])


def prefetch_batches(
    draw: DrawBatch, start: int, worker_count: int
) -> Generator[Sequence[Tensor], None, None]:
    """draw(start), draw(start + 1) and so on. If a worker is lost, this process draws the rest.

    torch's DataLoader would end the run unsaved when a scheduler signals its workers, and needs more shared
    memory than a container has.
    """
    iteration, pipes = start, list[Connection]()
    with ExitStack() as stack, suppress(EOFError, OSError):
        for index in range(worker_count):
            context = multiprocessing.get_context("fork")
            parent_pipe, child_pipe = context.Pipe()
            pipes.append(stack.enter_context(parent_pipe))
            with child_pipe:
                arguments = draw, itertools.count(start + index, worker_count), child_pipe, pipes
                worker = context.Process(target=_serve_batches, args=arguments, daemon=True)
                worker.start()
            stack.callback(worker.join)
            stack.callback(worker.kill)
        for pipe in itertools.cycle(pipes):
            yield [torch.from_numpy(array) for array in pipe.recv()]
            iteration += 1
    yield from map(draw, itertools.count(iteration))
