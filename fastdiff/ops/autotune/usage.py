"""The device time that a plan has used, accumulated across processes and measured without synchronising."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from fastdiff.ops.autotune import cache


class UsageMeter:
    def __init__(self, path: Path, device: torch.device) -> None:
        self._path, self._device = path, device
        self._saved_seconds, self._unsaved_seconds = cache.load_usage(path), 0.0
        self._pending: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    def get_seconds(self) -> float:
        """Of earlier processes, and of the blocks of this one that the device has completed."""
        while self._pending and self._pending[0][1].query():
            start, end = self._pending.popleft()
            self._unsaved_seconds += start.elapsed_time(end) / 1000
        return self._saved_seconds + self._unsaved_seconds

    def _record_event(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    @contextmanager
    def measure(self) -> Iterator[None]:
        """Add the duration of the block's work. It must not be used during a graph capture."""
        if self._device.type == "cuda":
            start_event = self._record_event()
            yield
            self._pending.append((start_event, self._record_event()))
        else:
            start = time.monotonic()
            yield
            self._unsaved_seconds += time.monotonic() - start

    def save(self) -> None:
        """A finaliser calls this, possibly during a capture or after a CUDA error."""
        with suppress(RuntimeError):
            if self._pending and not torch.cuda.is_current_stream_capturing():
                self.get_seconds()
        if self._unsaved_seconds:
            cache.add_usage(self._path, self._unsaved_seconds)
            self._saved_seconds, self._unsaved_seconds = self._saved_seconds + self._unsaved_seconds, 0.0
