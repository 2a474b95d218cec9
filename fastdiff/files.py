"""Atomic writes: a reader sees the old output or the complete new one, never a partial one.

An output is written in a hidden staging directory beside its destination. That directory holds:

    lock    locked for the lifetime of the writing process
    new/    the new output
    old/    a backup of the previous output, if a single rename cannot replace it
"""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fastdiff.errors import InputError

STAGING_PREFIX = ".fastdiff-"


def is_nonempty_directory(path: Path) -> bool:
    return path.is_dir() and any(path.iterdir())


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to an InputError that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from error


def reject_existing(path: Path) -> None:
    """Raise if `path` exists. An empty directory counts as absent."""
    with wrap_write_errors(path):
        if is_nonempty_directory(path) or (os.path.lexists(path) and not path.is_dir()):
            raise InputError(f"{path}: already exists; choose another name")


def require_writable(path: Path) -> None:
    """Raise unless a file or directory can be created at `path`, or inside it if it is a directory.

    The probe is written in a staging directory, so no file remains.
    """
    path = path.expanduser().absolute()
    with wrap_write_errors(path):
        nearest = next(p for p in (path, *path.parents) if p.is_dir() or (p != path and os.path.lexists(p)))
        if not nearest.is_dir():
            raise InputError(f"{path}: cannot be written: {nearest} is not a directory")
        with _create_staging_directory(nearest) as staging:
            probe = staging.joinpath("new", *(p for p in path.relative_to(nearest).parts if p != ".."))
            probe.mkdir(parents=True, exist_ok=True)
            (probe / "probe").write_bytes(b"0")


@contextmanager
def stage_output(path: Path, *, replace_directory: bool = False) -> Iterator[Path]:
    """Yield a staging path with the name of `path`; on success, move what was written to the destination.

    The output may be a file, several files (a header and its data), or a directory. A link to a directory is
    followed. A non-empty directory is replaced only with `replace_directory`.
    """
    path = path.absolute()
    with wrap_write_errors(path):
        destination = path.resolve() if path.is_dir() else path
        destination.parent.mkdir(parents=True, exist_ok=True)
        with _create_staging_directory(destination.parent) as staging:
            yield staging / "new" / destination.name
            _move_to_destination(staging, destination, replace_directory)


def clear_drafts(directory: Path) -> None:
    """Remove the staging directories that killed processes left in `directory`, and restore their backups."""
    for staging in directory.glob(f"{STAGING_PREFIX}*"):
        # If the lock cannot be acquired, the directory belongs to a running process or to another user.
        with suppress(OSError):
            if not staging.is_symlink():
                with _lock_staging(staging, timeout=0):
                    _discard_staging(staging)


@contextmanager
def _lock_staging(staging: Path, timeout: float) -> Iterator[None]:
    from filelock import FileLock  # slow to import, and reading does not need it

    lock = FileLock(staging / "lock", timeout)
    lock.acquire()
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):  # Windows cannot delete the lock file, or its directory, before the release
            staging.rmdir()


@contextmanager
def _create_staging_directory(parent: Path) -> Iterator[Path]:
    while True:
        staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=parent))
        with ExitStack() as stack:
            with suppress(OSError):  # some network file systems have no locks
                stack.enter_context(_lock_staging(staging, timeout=-1))
            # Until it was locked, another process could remove the directory as abandoned.
            if staging.exists():
                try:
                    (staging / "new").mkdir()
                    yield staging
                finally:
                    _discard_staging(staging)
                return


def _move_to_destination(staging: Path, destination: Path, replace_directory: bool) -> None:
    for file in filter(Path.is_file, (staging / "new").rglob("*")):
        with file.open("rb+") as stream:  # Windows flushes only writable handles
            os.fsync(stream.fileno())
    # The named entry is removed first and added last, so a header never refers to mismatched data.
    entries = sorted((staging / "new").iterdir(), key=lambda entry: entry.name == destination.name)
    if len(entries) > 1 or replace_directory:
        (staging / "old").mkdir()
        for entry in reversed(entries):
            old = destination.parent / entry.name
            if os.path.lexists(old) and old.is_dir() == entry.is_dir():
                old.rename(staging / "old" / entry.name)
    for entry in entries:
        entry.replace(destination.parent / entry.name)


def _discard_staging(staging: Path) -> None:
    """Roll back an incomplete replacement, unless a later output exists at the destination."""
    backups = list(staging.glob("old/*"))
    if is_nonempty_directory(staging / "new") and not all(
        os.path.lexists(staging.parent / e.name) for e in backups
    ):
        # Missing entries are restored last, so that a rollback interrupted here is retried.
        for entry in sorted(backups, key=lambda entry: not os.path.lexists(staging.parent / entry.name)):
            entry.replace(staging.parent / entry.name)
    shutil.rmtree(staging, ignore_errors=True)
