import numpy as np
import pytest

from fastdiff.physics import rician


@pytest.mark.parametrize("signal", [0.7, 2, 6, 30])
def test_moments_match_a_simulation(signal):
    real, imaginary = np.random.default_rng(4).standard_normal((2, 400_000))
    magnitude = np.hypot(signal + real, imaginary)
    mean, std = magnitude.mean(), magnitude.std()
    assert mean - rician.compute_bias(mean) == pytest.approx(signal, abs=0.02)
    assert rician.compute_std(mean) == pytest.approx(std, abs=0.01)
    assert rician.compute_sigma(7 * mean, 7 * std) == pytest.approx(7, rel=0.02)
