"""Where a case's result and maps are written."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fastdiff import scans
from fastdiff.errors import InputError
from fastdiff.files import is_nonempty_directory, wrap_write_errors
from fastdiff.scans.formats.detection import get_scan_stem


def list_files(path: Path) -> list[Path]:
    """The files that a scan is made of."""
    with suppress(InputError):  # reading it will report the cause
        return scans.list_source_files(path)
    return [path]


def get_file_identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Of every file that these scans are made of. They are the same through any link."""
    files = [file for path in paths for file in (path, *list_files(path)) if file.exists()]
    return {(status.st_dev, status.st_ino) for status in map(Path.stat, files)}


class Destination(NamedTuple):
    base: Path  # without the suffix
    suffix: str
    is_explicit: bool = False  # the user named the suffix; otherwise one that can hold the values is used

    def _with_suffix(self, suffix: str) -> Path:
        return self.base.with_name(self.base.name + suffix)

    @property
    def path(self) -> Path:
        return self._with_suffix(self.suffix)

    @property
    def _has_fallback(self) -> bool:
        return not self.is_explicit and self.suffix.lower() == ".png"

    def find_existing(self) -> list[Path]:
        """What exists under any name that this result may take."""
        paths = map(
            self._with_suffix, (self.suffix, ".tif", ".npy") if self._has_fallback else (self.suffix,)
        )
        return [x for x in paths if is_nonempty_directory(x) or (os.path.lexists(x) and not x.is_dir())]

    def write(self, scan: scans.Scan, overwrite: bool) -> Path:
        path = self._with_suffix(scans.choose_result_suffix(scan) if self._has_fallback else self.suffix)
        scans.write(scan, path, overwrite=overwrite)
        if overwrite:
            self.remove(excluded=path)
        return path

    def remove(self, excluded: Path | None = None) -> None:
        for path in set(self.find_existing()) - {excluded}:
            with wrap_write_errors(path):
                if path.is_dir():
                    shutil.rmtree(path.resolve())
                for file in () if path.is_dir() else list_files(path):
                    if get_scan_stem(file).startswith(self.base.name) and file.parent == path.parent:
                        file.unlink(missing_ok=True)
