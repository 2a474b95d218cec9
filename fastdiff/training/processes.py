"""The processes that train one run: one alone, or those that torchrun started."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist

from fastdiff.errors import InputError
from fastdiff.inference.device import get_torchrun_variable

_Value = TypeVar("_Value")


class Processes:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._owns_group = get_torchrun_variable("WORLD_SIZE", 1) > 1 and not dist.is_initialized()
        if self._owns_group:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    def close(self) -> None:
        if self._owns_group:
            dist.destroy_process_group()

    def run_on_rank_zero(self, job: Callable[[], object]) -> None:
        """Run `job` on rank 0 while the others wait. Its input error stops them all."""
        message = None
        try:
            if self.rank == 0:
                job()
        except InputError as error:
            if self.size == 1:
                raise
            message = str(error)
        if message := self.broadcast_object(message):
            raise InputError(message)

    def broadcast_object(self, value: _Value) -> _Value:
        """Rank 0's `value`."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def broadcast_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            dist.broadcast(tensor, 0)

    def average_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place, over the processes."""
        dist.all_reduce(tensor)
        return tensor.div_(self.size)

    def average_values(self, *values: float) -> list[float]:
        """So that every process takes the same decisions from its own clock, loss and signals."""
        if self.size == 1:
            return list(values)
        return self.average_tensor(torch.tensor(values, dtype=torch.float64, device=self.device)).tolist()


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are recorded in the list, to be raised once the run is saved."""
    received: list[int] = []
    signal_numbers = (
        (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    )
    handled = [number for number in signal_numbers if signal.getsignal(number) is not signal.SIG_IGN]
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number)) for number in handled
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
