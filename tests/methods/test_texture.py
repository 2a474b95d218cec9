import numpy as np
import pytest
import torch
from scipy import ndimage

import fastdiff
from fastdiff import Scan
from fastdiff.evaluation import texture_distance


def create_case(seed):
    """The input, the part of the target that it determines, and the target, which adds smoothed noise."""
    rng, shape = np.random.default_rng(seed), (40, 40, 8)
    anatomy = 4 * ndimage.gaussian_filter(rng.standard_normal(shape), (3, 3, 1))
    mean = anatomy + 0.1 * rng.standard_normal(shape)
    noise = ndimage.gaussian_filter(rng.standard_normal(shape), (0.7, 0.7, 1), mode="wrap")
    return -mean, mean, mean + 0.1 * noise / noise.std()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    inputs, _, targets = zip(*map(create_case, range(5)), strict=True)
    return fastdiff.train(
        "translate",
        input=[*map(Scan, inputs)],
        target=[*map(Scan, targets)],
        out=tmp_path_factory.mktemp("texture") / "run",
        intensity="-1:1",
        iterations=200,
        crop=16,
        learning_rate=5e-3,
    )


def correlate(a, b):
    return np.corrcoef(a.ravel(), b.ravel())[0, 1]


def test_one_step_keeps_detail_of_single_pixels(model):
    source, mean, _ = create_case(9)
    result = model.predict(Scan(source)).data
    actual, expected = (x - ndimage.uniform_filter(x, (3, 3, 1)) for x in (result, mean))
    assert correlate(actual, expected) > 0.95 and actual.std() == pytest.approx(expected.std(), rel=0.1)
    assert (model.predict(Scan(source), seed=1).data == result).all()


def test_ten_steps_add_the_texture_that_the_input_does_not_determine(model):
    source, _, target = create_case(9)
    estimate = model.predict(Scan(source)).data
    actual, expected = model.predict(Scan(source), steps=10).data - estimate, target - estimate
    assert texture_distance(actual.T, expected.T) < 2.5
    assert correlate(actual[..., 1:], actual[..., :-1]) == pytest.approx(
        correlate(expected[..., 1:], expected[..., :-1]), abs=0.15
    )


def test_sampler_takes_noise_and_any_size(model):
    condition, noise = torch.randn(2, 3, 1, 5, 13)
    sampler = model.sampler_with(steps=4)
    assert sampler.call_count == 4
    assert sampler(condition, noise=noise).equal(sampler(condition, noise=noise))
    assert not sampler(condition, noise=noise).equal(sampler(condition, noise=-noise))
