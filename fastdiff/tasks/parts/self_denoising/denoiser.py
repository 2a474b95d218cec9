"""Applying a trained network to one volume or series, in slabs and tiles of bounded size."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdiff.config.layout import Layout
from fastdiff.physics.noise import Indices, VolumeNoise
from fastdiff.physics.noise.filters import CELL_SIZE, find_constant_pixels
from fastdiff.physics.noise.restoration import (
    SLAB_DEPTH,
    extract_blobs,
    extract_local_dynamics,
    extract_low_pass,
    extract_transients,
)
from fastdiff.physics.noise.sampling import select_slices
from fastdiff.physics.noise.series import SeriesModel
from fastdiff.scans import Intensity
from fastdiff.tasks.parts.reconstructor import SliceRunner
from fastdiff.tasks.parts.resizing import Sample
from fastdiff.tasks.parts.self_denoising.examples import smooth_noise_level
from fastdiff.tasks.parts.slices import mirror_slice_indices

_SLAB_PIXELS = {"cpu": 1 << 20, "cuda": 1 << 24}
_TILE_SIDE, _TILE_MARGIN = 640, 32  # the margin covers the network's receptive field and the restoration's
# Axes of (N, slices, channels, H, W). Each doubling gains 0.1 dB or less, so they stop at a voxel count.
_FLIPS = (), (1, 3, 4), (3,), (1, 4), (1,), (3, 4), (1, 3), (4,)
_MAX_FLIPPED_VOXELS = 16_000_000
_SCORED_PIXELS, _SCORED_SIDE = 200_000, 256
_PROBE_GAIN = 0.2  # of the noise that is added to measure the network's divergence


class Removal(NamedTuple):
    """Sums over voxels of the anatomy, with the true noise n and the removed noise r."""

    noise_power: float = 0.0  # n²
    overlap: float = 0.0  # n·r
    removed_power: float = 0.0  # r²

    def compute_score(self, strength: float) -> float:
        """The fraction of the squared error that is gone after subtracting `strength`·r."""
        gain = 2 * strength * self.overlap - strength**2 * self.removed_power
        return gain / self.noise_power if self.noise_power else 0.0


def _split_axis(size: int) -> Iterator[tuple[slice, slice]]:
    """(a tile with its margins, its inner part within that) for each tile of an axis."""
    count = -(-size // _TILE_SIDE)
    for index in range(count):
        start, stop = (min(size, -(-size * k // (4 * count)) * 4) for k in (index, index + 1))
        first = max(start - _TILE_MARGIN, 0)
        yield slice(first, min(stop + _TILE_MARGIN, size)), slice(start - first, stop - first)


@dataclass(frozen=True)
class Denoiser:
    """Volumes are (slices, channels, H, W), in physical units. Results are mean magnitudes, with any bias."""

    layout: Layout
    runner: SliceRunner

    def _compute_window(self, volume: np.ndarray) -> tuple[float, float]:
        return Intensity.parse(self.layout.inputs[0].intensity).compute_window(volume)

    def _get_neighbours(self, slices: np.ndarray, slice_count: int) -> np.ndarray:
        return mirror_slice_indices(np.add.outer(slices, self.layout.offsets), slice_count)

    def _predict_removed(
        self,
        values: Tensor,
        neighbours: np.ndarray,
        std: Tensor,
        window: tuple[float, float],
        flip_count: int,
        work: float,
    ) -> Tensor:
        """The noise in the slices of `values` whose conditions have the slices `neighbours`."""
        scale, rows = 2 / (window[1] - window[0]), self.runner.upload(neighbours)
        images, std = (values - window[0]).mul_(scale).sub_(1), smooth_noise_level(std * scale)
        removed = values.new_zeros(len(rows), *values.shape[1:])

        def predict_batch(part: slice, sample: Sample) -> None:
            selected, total = images[rows[part]], 0.0
            for axes in _FLIPS[:flip_count]:
                in_plane = [axis - 1 for axis in axes if axis > 1]
                context = [std[part].flip(in_plane)] * self.layout.context.noise_level
                condition = torch.cat([selected.flip(axes).flatten(1, 2), *context], 1)
                total = sample(condition).decision.flip(in_plane) + total  # type: ignore[assignment]
            removed[part] = (selected[:, self.layout.core.start] - total / flip_count) / scale

        self.runner.run_batches(predict_batch, range(len(rows)), (values.shape[2], values.shape[3]), work)
        return removed

    def denoise_volume(self, volume: np.ndarray, noise: VolumeNoise, work: float) -> np.ndarray:
        """`work` is the volume's fraction of its case."""
        (slice_count, _, height, width), window = volume.shape, self._compute_window(volume)
        flip_count = int(np.clip(work * _MAX_FLIPPED_VOXELS // volume.size, 1, len(_FLIPS)))
        step = max(1, _SLAB_PIXELS.get(self.runner.device.type, _SLAB_PIXELS["cpu"]) // (height * width))
        result = np.empty(volume.shape, np.float32)
        tiles = list(product(_split_axis(height), _split_axis(width)))
        for start, ((rows, inner_rows), (columns, inner_columns)) in product(
            range(0, slice_count, step), tiles
        ):
            slab = slice(start, min(start + step, slice_count))
            indices = Indices(*(np.r_[part] for part in (slab, rows, columns)))
            neighbours = self._get_neighbours(indices.slices, slice_count)
            first, tile = neighbours.min(), volume[:, :, rows, columns]
            values = self.runner.upload(tile[first : neighbours.max() + 1]).float()
            std = self.runner.upload(noise.compute_std(tile[slab], indices))
            fraction = work * len(indices.slices) / (slice_count * len(tiles))
            removed = self._predict_removed(values, neighbours - first, std, window, flip_count, fraction)
            values = values[start - first : slab.stop - first]
            removed *= self.runner.upload(~find_constant_pixels(tile[slab]).min(1, keepdims=True))
            removed -= extract_blobs(removed, values - removed, std)
            removed -= extract_low_pass(removed)
            inner = np.s_[:, :, inner_rows, inner_columns]
            self.runner.download([(values - removed)[inner]], [result[slab, :, rows, columns][inner]])
        return result

    def measure_removal(self, volume: np.ndarray, noise: VolumeNoise, work: float) -> Removal:
        """Stein's unbiased risk estimate on crops of the anatomy, with the divergence by Monte Carlo."""
        rng, window, sums = np.random.default_rng(0), self._compute_window(volume), np.zeros(3)
        sides, middle = np.minimum(volume.shape[2:], _SCORED_SIDE), self.layout.core.start
        anatomy = noise.primary.anatomy
        count = max(1, int(work * _SCORED_PIXELS / sides.prod()))
        slices = select_slices(anatomy, 0, count)
        for index in slices if tuple(sides) == volume.shape[2:] else np.resize(slices, count):
            centre = CELL_SIZE * rng.choice(np.argwhere(anatomy[index]))
            corner = np.clip(centre - sides // 2, 0, np.subtract(volume.shape[2:], sides))
            rows, columns = (slice(start, start + side) for start, side in zip(corner, sides, strict=True))
            indices = Indices(self._get_neighbours(index, len(volume)), np.r_[rows], np.r_[columns])
            values = volume[:, :, rows, columns][indices.slices].astype(np.float32)
            probe, std = noise.simulate(values, indices, rng)
            pair = self.runner.upload(
                np.concatenate([values, values + _PROBE_GAIN * probe], dtype=np.float32)
            )
            neighbours = np.arange(len(pair)).reshape(2, -1)
            stds = self.runner.upload(std[[middle, middle]])
            removed = np.empty((2, *values.shape[1:]), np.float32)
            predicted = self._predict_removed(pair, neighbours, stds, window, 1, 0)
            self.runner.download([predicted - extract_low_pass(predicted)], [removed])
            mask = noise.primary.get_anatomy_mask(indices)[middle] & ~find_constant_pixels(
                values[middle]
            ).all(0)
            response = (removed[1] - removed[0]) / _PROBE_GAIN
            products = probe[middle] ** 2, probe[middle] * response, removed[0] ** 2
            sums += [x[:, mask].sum(dtype=float) for x in products]
        return Removal(*sums.tolist())

    def denoise_series(self, series: np.ndarray, model: SeriesModel) -> tuple[np.ndarray, Removal]:
        """Each component of (times, slices, H, W) is denoised as a volume, and the residual is discarded.

        What the residual holds beyond noise, in a small region or in a wide mean, is restored.
        """
        components, noise = model.project(series), VolumeNoise.from_model(model.noise)
        count, result = len(components), np.empty(series.shape, np.float32)
        fractions = np.zeros(3)
        for component in components[:, :, None]:
            removal = self.measure_removal(component, noise, 1 / count)
            fractions += np.divide(removal, removal.noise_power or 1)
            component[:] = self.denoise_volume(component, noise, 1 / count)
        scales, powers = model.scales[:, None, None, None], np.zeros(2)
        anatomy = model.noise.get_anatomy_mask(Indices.from_shape(series.shape[1:]))
        for start in range(0, series.shape[1], SLAB_DEPTH):
            slab = np.s_[:, start : start + SLAB_DEPTH]
            result[slab] = model.synthesise_series(components[slab])
            if count < len(series):
                removed = (series[slab] - result[slab]) / scales
                residual, values = self.runner.upload(removed), self.runner.upload(series[slab] / scales)
                residual = residual - extract_low_pass(residual)
                residual -= extract_local_dynamics(residual)
                residual -= extract_transients(residual, values.float() - residual)
                restored = np.empty_like(removed)
                self.runner.download([residual], [restored])
                np.subtract(removed, restored, out=restored)
                result[slab] += restored * scales
                mask = anatomy[slab[1]]
                powers += [np.square(x[:, mask]).sum(dtype=float) for x in (removed, removed - restored)]
        kept = powers[1] / powers[0] if powers[0] else 1.0
        fractions += len(series) - count
        return result, Removal(fractions[0], kept * fractions[1], kept * fractions[2])
