"""The training scans, decoded once into a nameless file, so that memory does not grow with the dataset."""

import hashlib
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fastdiff.config.tasks import Window
from fastdiff.errors import InputError
from fastdiff.tasks.parts.positions import BodyMoments


class DiskError(InputError):
    """It is not one case's error, so it ends the reading of the data at once."""


@dataclass(frozen=True)
class CachedVolume:
    """It is stored as float32 of shape (slices, height, channels, width), so that a crop is compact.

    The channels are those of each input, the target, the coarse mask and, if `has_valid_mask`, that mask.
    """

    offset: int  # of its first value in the cache
    slice_count: int
    height: int
    width: int
    channel_count: int
    has_valid_mask: bool = False
    windows: tuple[Window, ...] = ()  # of each input, then of any target image
    minimum: float = 0.0  # of the first input
    is_whole: bool = True  # not just some slices of a volume
    body: BodyMoments = field(default_factory=BodyMoments)
    spacing: tuple[float, float, float] | None = None
    acquisition: object = None
    # (slice, row, column) of an even sample of the foreground voxels.
    anchors: np.ndarray = field(default_factory=lambda: np.zeros((0, 3), int), repr=False)

    @property
    def slice_size(self) -> int:
        return self.height * self.channel_count * self.width


class VolumeCache:
    def __init__(self, path: Path | None) -> None:
        """The file is on the disk of `path`, if given: the system's temporary directory is often memory."""
        self._directory = path and next(x for x in (path, *path.absolute().parents) if x.is_dir())
        try:
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115 - closed by close()
        except OSError as error:
            raise InputError(
                f"{path or tempfile.gettempdir()}: cannot be written: {error.strerror}"
            ) from error
        self._digest, self._size = hashlib.sha256(), 0

    def close(self) -> None:
        with suppress(OSError):  # closing flushes, which fails again on a full disk
            self._file.close()

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()

    def add(self, slices: Iterable[np.ndarray]) -> CachedVolume:
        """Each slice is (channels, H, W)."""
        offset, count = self._size, 0
        try:
            self._file.seek(4 * offset)
            for planes in slices:
                rows = np.ascontiguousarray(planes.transpose(1, 0, 2), np.float32)
                self._digest.update(rows.data)
                self._file.write(rows.data)
                self._size, count = self._size + rows.size, count + 1
            self._file.flush()
        except OSError as error:
            directory = self._directory or tempfile.gettempdir()
            raise DiskError(f"{directory}: cannot hold the decoded scans: {error.strerror}") from error
        channel_count, height, width = planes.shape
        return CachedVolume(offset, count, height, width, channel_count)

    def read(self, volume: CachedVolume) -> np.ndarray:
        """(slices, channels, H, W), mapped from the file."""
        shape = volume.slice_count, volume.height, volume.channel_count, volume.width
        return np.memmap(self._file, np.float32, "r", 4 * volume.offset, shape).transpose(0, 2, 1, 3)

    @cached_property
    def voxels(self) -> Tensor:
        """Every stored value, mapped from the file. Add no volume after this."""
        return torch.from_numpy(np.memmap(self._file, np.float32, "r+", shape=(self._size,)))
