"""The noise of a grey or colour volume."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fastdiff.physics.noise.distribution import Distribution
from fastdiff.physics.noise.estimation import estimate_noise
from fastdiff.physics.noise.model import Indices, NoiseModel

# By channel count. Brightness and two colour differences, in which a camera's noise is nearly independent.
_BASES = {
    1: np.ones((1, 1), np.float32),
    3: (np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]]) / np.sqrt([[3], [2], [6]])).astype(np.float32),
}


class NoisePrior(NamedTuple):
    """What the file and the user tell about the noise. The fields are those of `estimate_noise`."""

    distribution: Distribution | None = None
    modality: str | None = None
    region: np.ndarray | None = None
    sigma: float | np.ndarray | None = None


@dataclass(frozen=True)
class VolumeNoise:
    """Arrays are (slices, channels, rows, columns)."""

    models: tuple[NoiseModel, ...]  # the first is that of the grey values, or of the brightness
    basis: np.ndarray  # an orthonormal row of channel weights for each model

    @classmethod
    def estimate(cls, volume: np.ndarray, prior: NoisePrior) -> "VolumeNoise | None":
        """None if the volume has no noise."""
        basis, models = _BASES[volume.shape[1]], {}
        if len(basis) > 1:
            prior = prior._replace(modality="XC", distribution=prior.distribution and "gaussian")
        for index, row in enumerate(basis):
            if model := estimate_noise(_mix_channels(volume, row), **prior._asdict()):
                models[index], prior = model, prior._replace(region=model.anatomy, distribution="gaussian")
            elif not index:
                return None
        return cls(tuple(models.values()), basis[[*models]])

    @classmethod
    def from_model(cls, model: NoiseModel) -> "VolumeNoise":
        return cls((model,), _BASES[1])

    @property
    def primary(self) -> NoiseModel:
        return self.models[0]

    def _compute_component_stds(self, values: np.ndarray, indices: Indices) -> list[np.ndarray]:
        pairs = zip(self.models, self.basis, strict=True)
        return [model.compute_std(_mix_channels(values, row), indices) for model, row in pairs]

    def _combine_stds(self, stds: list[np.ndarray]) -> np.ndarray:
        channel_count = self.basis.shape[1]
        return (stds[0] if channel_count == 1 else np.sqrt(np.square(stds).sum(0) / channel_count))[:, None]

    def compute_std(self, values: np.ndarray, indices: Indices) -> np.ndarray:
        """The standard deviation of `values`, as one channel: the root mean square over all."""
        return self._combine_stds(self._compute_component_stds(values, indices))

    def simulate(self, values: np.ndarray, indices: Indices, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Gaussian noise like that in `values`, and the result of `compute_std`."""
        stds = self._compute_component_stds(values, indices)
        noise = [
            std * model.sample_unit_noise(indices, rng) for model, std in zip(self.models, stds, strict=True)
        ]
        return np.einsum("kc,kshw->schw", self.basis, noise), self._combine_stds(stds)


def _mix_channels(volume: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return volume[:, 0] if len(weights) == 1 else np.einsum("c,schw->shw", weights, volume)
