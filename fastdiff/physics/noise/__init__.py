"""Noise measured from a scan alone, and simulation of more noise like it."""

from fastdiff.physics.noise.distribution import Distribution
from fastdiff.physics.noise.estimation import estimate_noise
from fastdiff.physics.noise.model import Indices, NoiseModel
from fastdiff.physics.noise.volume import NoisePrior, VolumeNoise

__all__ = ["Distribution", "Indices", "NoiseModel", "NoisePrior", "VolumeNoise", "estimate_noise"]
