"""How well two scans of any contrasts match, by the orientation of their edges.

Each voxel is described by the outer product of its normalised gradient, which ignores an edge's sign and
strength. The match is the correlation of these tensors, so an FFT gives it for every translation at once.
"""

from collections.abc import Iterable
from functools import cached_property
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage, special
from scipy.spatial.transform import Rotation

from fastdiff.scans.geometry import resample_to_even_spacing
from fastdiff.scans.padding import fill_padding
from fastdiff.scans.scan import Scan

_MIN_BINNED_LENGTH = 8
_DETREND_WIDTH = 5  # in voxels; any two heads agree in the tensors' mean over a wider window
_PEAK_WIDTH = 5
_BLOCK_WIDTH, _BLOCK_SHIFT = 16, 4
_BIN_COUNT = 8
_MAX_ITERATIONS, _MIN_STEP, _MAX_STEP = 20, 0.02, 1.5  # steps are in voxels


class Volume(NamedTuple):
    """Three-dimensional float32 values, and the affine from their indices to RAS+ mm."""

    data: np.ndarray
    affine: np.ndarray

    @classmethod
    def from_scan(cls, scan: Scan) -> "Volume":
        """The first volume of `scan`, in grayscale and without padding."""
        first = scan.with_voxels(scan.voxels[:, :, :, :1], scan.affine, axes=3)
        first = resample_to_even_spacing(fill_padding(first))
        return cls(first.voxels[:, :, :, 0].mean(-1, dtype=np.float32), first.affine)

    @property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def extent(self) -> np.ndarray:
        return self.spacing * self.data.shape

    @property
    def centre(self) -> np.ndarray:
        return (self.affine @ [*(np.array(self.data.shape) - 1) / 2, 1])[:3]

    def downsample(self, voxel_size: float) -> "Volume":
        """Block means of up to `voxel_size` mm, with outliers clipped."""
        shape = np.array(self.data.shape)
        factors = (
            np.minimum((voxel_size + 1e-3) // self.spacing, shape // _MIN_BINNED_LENGTH).clip(1).astype(int)
        )
        counts = shape // factors
        blocks = self.data[tuple(map(slice, counts * factors))].reshape(np.c_[counts, factors].ravel())
        data = blocks.mean((1, 3, 5))
        scaling = np.diag([*factors, 1.0])
        scaling[:3, 3] = (factors - 1) / 2
        return Volume(data.clip(*np.percentile(data, [0.1, 99.9]).tolist()), self.affine @ scaling)

    def make_grid(self, motion: np.ndarray, frame: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
        """The affine and shape of a grid with the voxel axes `frame` that encloses the moved volume."""
        corners = np.array([*product(*((-0.5, length - 0.5) for length in self.data.shape), [1])]).T
        indices = np.linalg.solve(frame, (np.linalg.solve(motion, self.affine) @ corners)[:3])
        low, high = indices.min(1), indices.max(1)
        shape = np.maximum(np.rint(high - low), 3)  # an odd minimum keeps a plane inside a thin slab
        affine = np.eye(4)
        affine[:3, :3], affine[:3, 3] = frame, frame @ ((low + high - shape + 1) / 2)
        return affine, tuple(shape.astype(int).tolist())

    def smooth(self, voxel_size: float) -> "Volume":
        """Low-pass filtered for sampling every `voxel_size` mm."""
        small = self.downsample(voxel_size / 1.5)
        sigmas = 0.5 * np.sqrt(((voxel_size / small.spacing) ** 2 - 1).clip(0))
        return Volume(ndimage.gaussian_filter(small.data, sigmas, mode="nearest"), small.affine)

    def get_frame(self, voxel_size: float) -> np.ndarray:
        """Orthogonal voxel axes of `voxel_size` mm, nearest to the volume's own."""
        left, _, right = np.linalg.svd(self.affine[:3, :3] / self.spacing)
        return voxel_size * left @ right

    def sample(self, affine: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
        """The values on another grid, and the mask of the field of view."""
        matrix = np.linalg.solve(self.affine, affine).astype(np.float32)
        axes = np.ix_(*(np.arange(length, dtype=np.float32) for length in shape))
        indices = [row[0] * axes[0] + row[1] * axes[1] + (row[2] * axes[2] + row[3]) for row in matrix[:3]]
        inside = np.all(
            [abs(x - (n - 1) / 2) < n / 2 for x, n in zip(indices, self.data.shape, strict=True)], 0
        )
        return ndimage.map_coordinates(self.data, indices, order=1, mode="nearest"), inside


def _sum_products(first: np.ndarray, second: np.ndarray) -> float:
    return float((first * second).sum())


def _compute_edge_tensors(values: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """The six distinct components, which are 0 outside the mask `inside`."""
    gradient = np.array(np.gradient(values))
    power = np.square(gradient).sum(0)
    # Gradients below the typical one are mostly noise, and are attenuated instead of normalised.
    typical = power[inside & (power > 1e-6 * power.max())]
    gradient *= inside / np.sqrt(power + (np.median(typical) if typical.size else 1))
    pairs = combinations_with_replacement(range(3), 2)
    tensors = np.array([gradient[i] * gradient[j] * (1 if i == j else 2**0.5) for i, j in pairs])
    weights = ndimage.uniform_filter(inside.astype(np.float32), _DETREND_WIDTH).clip(1e-3)
    tensors -= ndimage.uniform_filter(tensors, (1, *[_DETREND_WIDTH] * 3)) / weights
    return tensors * inside


class Match(NamedTuple):
    motion: np.ndarray
    correlation: float
    overlap: float  # the fraction of the smaller field of view
    voxel_count: int  # in the overlap

    @property
    def score(self) -> float:
        """For ranking: chance correlations are largest in small overlaps."""
        return self.correlation * self.overlap**0.5


class Matcher:
    """Compares `moving` with `fixed` at one voxel size. A motion maps a point of `fixed` to `moving`."""

    def __init__(self, moving: Volume, fixed: Volume, voxel_size: float) -> None:
        self._moving, self._frame = moving.smooth(voxel_size), fixed.get_frame(voxel_size)
        self._affine, self._shape = fixed.make_grid(np.eye(4), self._frame)
        self._values, self._inside = fixed.smooth(voxel_size).sample(self._affine, self._shape)
        self._tensors = _compute_edge_tensors(self._values, self._inside)
        self._max_count = min(moving.extent.prod() / voxel_size**3, np.count_nonzero(self._inside) or 1)

    def _compare(self, motion: np.ndarray) -> tuple[Match, np.ndarray, np.ndarray]:
        """The match, and the fixed and moving tensors within the overlap."""
        values, inside = self._moving.sample(motion @ self._affine, self._shape)
        fixed, moving = self._tensors * inside, _compute_edge_tensors(values, inside) * self._inside
        norm = (_sum_products(fixed, fixed) * _sum_products(moving, moving)) ** 0.5
        count = int(np.count_nonzero(inside & self._inside))
        correlation = _sum_products(fixed, moving) / norm if norm else 0.0
        return Match(motion, correlation, float(count / self._max_count), count), fixed, moving

    def measure(self, motion: np.ndarray) -> Match:
        return self._compare(motion)[0]

    def measure_locally(self, motion: np.ndarray) -> float:
        """The correlation if each block of the overlap takes its best shift, which tolerates deformation."""
        _, fixed, moving = self._compare(motion)
        total, padding = 0.0, [(0, 0), *[(_BLOCK_SHIFT, _BLOCK_SHIFT)] * 3]
        size = [_BLOCK_WIDTH + 2 * _BLOCK_SHIFT] * 3
        padded, norm = (
            np.pad(moving, padding),
            (_sum_products(fixed, fixed) * _sum_products(moving, moving)) ** 0.5,
        )
        for corner in product(*(range(0, length, _BLOCK_WIDTH) for length in self._shape)):
            block = fixed[:, *(slice(start, start + _BLOCK_WIDTH) for start in corner)]
            window = padded[:, *(slice(start, start + size[0]) for start in corner)]
            first, second = (fft.rfftn(part, size, (1, 2, 3)) for part in (block, window))
            products = fft.irfftn((first.conj() * second).sum(0), size)
            total += float(products[(slice(2 * _BLOCK_SHIFT + 1),) * 3].max())
        return total / norm if norm else 0.0

    def measure_dependence(self, motion: np.ndarray) -> float:
        """The mutual information of the intensities in the overlap, as a fraction of the lower entropy."""
        values, inside = self._moving.sample(motion @ self._affine, self._shape)
        pair = [part[inside & self._inside] for part in (values, self._values)]
        if not pair[0].size:
            return 0.0
        quantiles = np.arange(1, _BIN_COUNT) / _BIN_COUNT
        first, second = (np.searchsorted(np.quantile(part, quantiles), part) for part in pair)
        *entropies, joint = (
            special.entr(np.bincount(bins) / len(bins)).sum()
            for bins in (first, second, first * _BIN_COUNT + second)
        )
        return float((sum(entropies) - joint) / min(entropies)) if min(entropies) else 0.0

    @cached_property
    def _offsets(self) -> np.ndarray:
        """Of each voxel from the grid's centre, in voxels: (3, I, J, K)."""
        return (
            np.indices(self._shape, np.float32)
            - (np.reshape(self._shape, (3, 1, 1, 1)).astype(np.float32) - 1) / 2
        )

    def _project(self, vectors: np.ndarray) -> np.ndarray:
        """A vector field's components along the three rotations and the three translations."""
        return np.concatenate([np.cross(self._offsets, vectors, axis=0), vectors]).reshape(6, -1)

    @cached_property
    def _curvature(self) -> np.ndarray:
        """The Gauss-Newton Hessian of the fixed tensors' autocorrelation."""
        jacobians = (self._project(np.array(np.gradient(channel))) for channel in self._tensors)
        hessian = sum(np.einsum("an,bn->ab", jacobian, jacobian, dtype=float) for jacobian in jacobians)
        return np.asarray(hessian) / (_sum_products(self._tensors, self._tensors) or 1)

    def refine(self, motion: np.ndarray) -> Match:
        """The nearest maximum of the correlation, by Gauss-Newton steps with backtracking."""
        best, fixed, moving = self._compare(motion)
        to_world = self._affine.copy()
        to_world[:3, 3] += self._frame @ (np.array(self._shape) - 1) / 2
        lever_arms = np.array([*[np.linalg.norm(self._shape) / 4] * 3, 1, 1, 1])
        for _ in range(_MAX_ITERATIONS):
            if best.correlation <= 0:
                break
            # Antisymmetric in the two scans, so that the overlap's border exerts no force.
            forces = np.array(
                [
                    np.einsum("c...,c...", fixed, np.gradient(moving, axis=axis))
                    - np.einsum("c...,c...", moving, np.gradient(fixed, axis=axis))
                    for axis in (1, 2, 3)
                ]
            )
            gradient = self._project(forces).sum(1, dtype=float) / (2 * _sum_products(fixed, moving))
            step = np.linalg.lstsq(self._curvature, gradient)[0]
            step /= max(1, np.linalg.norm(step * lever_arms) / _MAX_STEP)
            while (is_converged := np.linalg.norm(step * lever_arms) < _MIN_STEP) is np.False_:
                update = np.eye(4)
                update[:3, :3], update[:3, 3] = Rotation.from_rotvec(step[:3]).as_matrix(), step[3:]
                candidate = self._compare(best.motion @ to_world @ update @ np.linalg.inv(to_world))
                if candidate[0].correlation > best.correlation:
                    best, fixed, moving = candidate
                    break
                step /= 2
            if is_converged:
                break
        return best

    def search(self, rotations: Iterable[np.ndarray]) -> list[tuple[float, np.ndarray]]:
        """For each 3×3 rotation, the cross-correlation and motion of its two best translations, sorted."""
        results, spectra = [], {}
        for rotation in rotations:
            motion = np.eye(4)
            motion[:3, :3] = rotation
            affine, shape = self._moving.make_grid(motion, self._frame)
            tensors = _compute_edge_tensors(*self._moving.sample(motion @ affine, shape))
            # A lag wraps around only to one that overlaps by under half along that axis.
            size = tuple(
                fft.next_fast_len(max(a, b) + min(a, b) // 2, True)
                for a, b in zip(shape, self._shape, strict=True)
            )
            if size not in spectra:
                spectra[size] = fft.rfftn(self._tensors, size, (1, 2, 3)).conj()
            products = fft.irfftn((fft.rfftn(tensors, size, (1, 2, 3)) * spectra[size]).sum(0), size)
            for _ in range(2):
                peak = np.array(np.unravel_index(products.argmax(), size))
                score = float(products.max())
                around = peak[:, None] + np.arange(_PEAK_WIDTH) - _PEAK_WIDTH // 2
                products[np.ix_(*(around % np.array(size)[:, None]))] = -np.inf
                centred = (np.array(shape) - self._shape) / 2
                lag = peak - size * np.rint((peak - centred) / size)
                shift = np.eye(4)
                shift[:3, 3] = affine[:3, 3] + self._frame @ lag - self._affine[:3, 3]
                results.append((score, motion @ shift))
        return sorted(results, key=lambda result: -result[0])
