"""A synthetic head for the demo, which holds no one's data."""

import numpy as np
from scipy import ndimage

_SHAPE = (208, 176, 8)


def _draw_smooth_noise(rng: np.random.Generator, sigma: tuple[float, float, float]) -> np.ndarray:
    field = ndimage.gaussian_filter(rng.standard_normal(_SHAPE), sigma, mode="wrap")
    return field / field.std()


def create_head_phantom(noise: float, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Clean values from 0 to 255, and the same with noise that neighbouring pixels share, as in CT."""
    rng = np.random.default_rng(seed)
    y, x, z = np.ix_(*(np.linspace(-1, 1, size) for size in _SHAPE))
    radius = np.hypot(y / 0.95, x / (0.9 + 0.06 * y)) + 0.01 * z
    sides = np.abs(x)
    # The folds are the zero lines of a random field, and fade towards the centre.
    folds = np.abs(_draw_smooth_noise(rng, (5, 5, 3))) + 6 * np.maximum(0.6 - radius, 0)
    fissure = 25 * sides + 6 * np.maximum(0.5 - np.abs(y), 0)
    depth = np.minimum(np.minimum(folds, fissure), 14 * (0.86 - radius))
    ventricles = np.hypot(y / 0.3, (sides - 0.07 - 1.2 * y**2) / (0.055 + 0.01 * z))
    lesions = sum(np.hypot(y - 0.14 * (n - 1), x + 0.36) < 0.045 / (1 + n / 2) for n in range(3))
    tissues = [
        (radius > 1, 20),
        (radius > 0.93, 225),
        (radius > 0.88, 45),
        (lesions > 0, 225),
        ((ventricles < 1) | (depth < 0.1), 55),
        (depth < 0.55, 120),
    ]
    clean = np.select([where for where, _ in tissues], [value for _, value in tissues], 165).astype(
        np.float32
    )
    clean = ndimage.gaussian_filter(clean, (0.7, 0.7, 0))
    return clean, clean + noise * _draw_smooth_noise(rng, (0.5, 0.5, 0))
