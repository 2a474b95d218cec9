"""The result of a registration, and a cache that avoids repeating one."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fastdiff.scans.scan import Scan, wrap_read_errors


class Deformation(NamedTuple):
    """A smooth displacement, sampled on a grid of its own."""

    field: np.ndarray  # (3, I, J, K), in voxels of that grid
    affine: np.ndarray
    mean_mm: float  # of the displacement's length, over the anatomy
    max_mm: float


class Transform(NamedTuple):
    """Maps a point of the fixed scan to the moving one: first the deformation, then the rigid motion."""

    motion: np.ndarray = np.eye(4)
    deformation: Deformation | None = None

    @property
    def is_identity(self) -> bool:
        return self.deformation is None and np.array_equal(self.motion, np.eye(4))


TransformCache = dict[str, Transform]  # by a hash of both scans' voxels and geometry
_active_cache: ContextVar[TransformCache | None] = ContextVar("active_cache", default=None)


@contextmanager
def use_transform_cache(cache: TransformCache) -> Iterator[None]:
    """Add this thread's registrations to `cache`, and reuse those that it has."""
    token = _active_cache.set(cache)
    try:
        yield
    finally:
        _active_cache.reset(token)


def get_cached_transform(
    scan: Scan, grid: Scan, is_deformable: bool, register: Callable[[], Transform]
) -> Transform:
    if (cache := _active_cache.get()) is None:
        return register()
    digest = hashlib.sha256(bytes([is_deformable]))
    for one in (scan, grid):
        for array in (np.array(one.data.shape), one.affine, one.slice_indices, one.data.ravel(order="K")):
            digest.update(np.ascontiguousarray(array).data)
    if (key := digest.hexdigest()[:32]) not in cache:
        cache[key] = register()
    return cache[key]


def save_transforms(path: Path, cache: TransformCache) -> None:
    arrays: dict[str, Any] = {key: transform.motion for key, transform in cache.items()}
    for key, (_, deformation) in cache.items():
        if deformation:
            arrays |= {f"{key}.{name}": value for name, value in deformation._asdict().items()}
    with path.open("wb") as stream:
        np.savez(stream, **arrays)


def load_transforms(path: Path) -> TransformCache:
    cache = {}
    with wrap_read_errors(path), np.load(path) as arrays:
        for key in (key for key in arrays if "." not in key):
            parts = [
                arrays[name][()] for field in Deformation._fields if (name := f"{key}.{field}") in arrays
            ]
            cache[key] = Transform(arrays[key], Deformation(*parts) if parts else None)
    return cache
