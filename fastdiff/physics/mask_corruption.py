"""Simulated errors of segmentation tools, so that a refiner learns to correct tools that it never saw.

Each corruption takes and returns (labels − 1, H, W) of 0 and 1, with at most one label a pixel.
"""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage

_EROSION_PROBABILITY = 0.35
_WEAK_SEGMENTER_PROBABILITY = 0.2


def _draw_smooth_field(rng: Generator, shape: tuple[int, ...], scale: float) -> np.ndarray:
    """Smooth noise of about unit variance, which changes over `scale` pixels."""
    bases = []
    for size in shape:
        positions = np.arange(size, dtype=np.float32)[:, None] / np.float32(scale) + rng.random(
            dtype=np.float32
        )
        bases.append(np.maximum(0, 1 - abs(positions - np.arange(int(size / scale) + 3, dtype=np.float32))))
    knots = rng.standard_normal((bases[0].shape[1], bases[1].shape[1]), np.float32)
    return 1.5 * np.einsum("ik,jk->ij", np.einsum("ik,kj->ij", bases[0], knots), bases[1])


def _draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def _select_strongest_label(scores: np.ndarray, foreground: np.ndarray) -> np.ndarray:
    return ((np.arange(len(scores))[:, None, None] == scores.argmax(0)) & foreground).astype(np.float32)


def _gather_pixels(mask: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return mask.take(rows, 1, mode="clip").take(columns, 2, mode="clip")


def smooth_mask(mask: np.ndarray, rng: Generator) -> np.ndarray:
    """A blur, then a spatially varying threshold: thin parts vanish, and borders grow or shrink."""
    sigma = _draw_log_uniform(rng, 0.7, 4)
    blurred = ndimage.gaussian_filter(mask, (0, sigma, sigma), truncate=2.5)
    mean, std = rng.uniform(0.15, 0.65), rng.uniform(0, 0.2)
    threshold = mean + std * _draw_smooth_field(rng, mask.shape[1:], _draw_log_uniform(rng, 3, 24))
    return _select_strongest_label(blurred, blurred.sum(0) > threshold.clip(0.04, 0.96))


def move_borders(mask: np.ndarray, rng: Generator) -> np.ndarray:
    """A dilation or an erosion by a few pixels, however thin the structure is."""
    pixels = _draw_log_uniform(rng, 1, 4)
    unevenness = max(rng.uniform(-0.8, 0.4), 0)  # a margin that was added on purpose has none
    radius = pixels * (1 + unevenness * _draw_smooth_field(rng, mask.shape[1:], 16))
    foreground = mask.any(0)
    if foreground.all() or not foreground.any():
        return mask
    if rng.random() < _EROSION_PROBABILITY:
        return mask * (ndimage.distance_transform_edt(foreground) > radius)
    distance, (rows, columns) = ndimage.distance_transform_edt(~foreground, return_indices=True)
    return mask[:, rows, columns] * (distance <= np.maximum(radius, 0))


def warp_mask(mask: np.ndarray, rng: Generator) -> np.ndarray:
    """An elastic displacement, from ragged to nearly rigid."""
    scale = _draw_log_uniform(rng, 2, 64)
    amplitude = _draw_log_uniform(rng, 0.6, min(4, scale))
    rows, columns = (
        np.rint(index + amplitude * _draw_smooth_field(rng, index.shape, scale)).astype(int).clip(0, size - 1)
        for index, size in zip(np.indices(mask.shape[1:]), mask.shape[1:], strict=True)
    )
    return mask[:, rows, columns]


def shift_mask(mask: np.ndarray, rng: Generator) -> np.ndarray:
    """A translation by a few pixels, as after a registration or a resampling."""
    steps = np.rint(rng.normal(0, 1.8, 2)).astype(int)
    return _gather_pixels(
        mask, *(np.arange(size) + step for size, step in zip(mask.shape[1:], steps, strict=True))
    )


def downsample_mask(mask: np.ndarray, rng: Generator) -> np.ndarray:
    """As if made on a coarser grid, and upsampled by the nearest neighbour."""
    side = rng.uniform(2, 8)
    centres = (
        ((np.arange(size) + start) // side + 0.5) * side - start
        for size, start in zip(mask.shape[1:], rng.uniform(0, side, 2), strict=True)
    )
    return _gather_pixels(mask, *(np.rint(positions).astype(int) for positions in centres))


def remove_regions(mask: np.ndarray, rng: Generator) -> np.ndarray:
    field = _draw_smooth_field(rng, mask.shape[1:], _draw_log_uniform(rng, 2, 32))
    return mask * (field < rng.uniform(-0.3, 1.3))


def add_regions(mask: np.ndarray, rng: Generator) -> np.ndarray:
    """False positives: blobs, or parts of the mask's mirror image."""
    blobs = _draw_smooth_field(rng, mask.shape[1:], _draw_log_uniform(rng, 1, 16))
    if rng.random() < 0.3:
        return mask + mask[:, ::-1, ::-1] * (blobs > 0) * (1 - mask.sum(0))
    label = np.eye(len(mask), dtype=np.float32)[rng.integers(len(mask))][:, None, None]
    return np.where(blobs > rng.uniform(1.2, 2.5), label, mask)


def swap_labels(mask: np.ndarray, rng: Generator) -> np.ndarray:
    regions = _draw_smooth_field(rng, mask.shape[1:], _draw_log_uniform(rng, 4, 32)) > rng.uniform(0, 1.5)
    return np.where(regions, np.roll(mask, rng.integers(1, len(mask)), 0), mask)


def simulate_weak_segmenter(mask: np.ndarray, image: np.ndarray, rng: Generator) -> np.ndarray:
    """Errors that follow the image: faint parts are lost, and similar tissue is included.

    It is a linear fit of the mask to the (C, H, W) image at two scales, blended with the blurred truth.
    """
    fine = _draw_log_uniform(rng, 0.7, 2)
    scales = [ndimage.gaussian_filter(image, (0, sigma, sigma), truncate=2) for sigma in (fine, 3 * fine)]
    features = np.concatenate([*scales, np.ones_like(image[:1])]).reshape(-1, mask[0].size).astype(float)
    gram = np.einsum("ip,jp->ij", features, features) + 1e-4 * np.eye(len(features))
    weights = np.linalg.solve(gram, np.einsum("ip,lp->il", features, mask.reshape(len(mask), -1)))
    fit, blend = np.einsum("il,ip->lp", weights, features).reshape(mask.shape), rng.uniform(0, 0.5)
    scores = (1 - blend) * fit + blend * ndimage.gaussian_filter(mask, (0, 2 * fine, 2 * fine), truncate=2)
    return _select_strongest_label(scores, scores.sum(0) > rng.uniform(0.3, 0.6))


def corrupt_mask(mask: np.ndarray, image: np.ndarray, rng: Generator) -> np.ndarray:
    """A weak segmenter's mask, or one to three corruptions."""
    if rng.random() < _WEAK_SEGMENTER_PROBABILITY:
        return simulate_weak_segmenter(mask, image, rng)
    # A displaced border is the commonest error, and the slowest to learn.
    weights: dict[Callable[[np.ndarray, Generator], np.ndarray], float] = {
        smooth_mask: 1,
        move_borders: 3,
        warp_mask: 1,
        shift_mask: 2,
        downsample_mask: 2,
        remove_regions: 1,
        add_regions: 1,
        swap_labels: len(mask) > 1,
    }
    corruptions, odds = list(weights), np.array([*weights.values()], float)
    for index in rng.choice(len(odds), rng.choice([1, 1, 1, 1, 2, 3]), replace=False, p=odds / odds.sum()):
        mask = corruptions[index](mask, rng)
    return mask
