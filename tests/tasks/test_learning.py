"""Every recipe learns: on a case that it was not trained on, it beats what can be had without learning."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import fastdiff
from fastdiff import Scan
from fastdiff.config.training import Augmentation
from fastdiff.evaluation import dice
from fastdiff.nets import UNetShape
from fastdiff.tasks import TASKS
from fastdiff.tasks.recipe import MUON
from fastdiff.training import trainer

# The `fast` recipes of these are shown to learn in tests/cli/test_commands.py and test_single_scan.py.
ELSEWHERE = {"denoise", "translate", "refine", "self-denoise", "self-superres", "paired-superres"}
EVERY = [
    (task, name) for task in TASKS for name in TASKS[task].recipes if name != "fast" or task not in ELSEWHERE
]
# A published recipe takes days with its own network and optimiser. Its levels, loss and sampler are kept.
SMALL = UNetShape((16,), blocks=1, groups=0)
QUICK = MUON.replace(
    batch_size=4, crop=12, adam_rate=1e-2, muon_rate=0.03, weight_decay=0.0, augmentation=Augmentation()
)


def create_case(task, seed):
    """The input, the target, and a guess at the target that needs no learning."""
    rng, is_mask = np.random.default_rng(seed), task in ("segment", "refine")
    field = ndimage.gaussian_filter(rng.standard_normal((32, 32, 9)), (2, 2, 1.5), mode="wrap")
    clean = np.tanh(field / field.std())
    if is_mask:
        mask = (clean > 0.5).astype(np.uint8)
        return clean, mask, np.roll(mask, 1, 0) if task == "refine" else np.ones_like(mask)
    noisy = clean + 0.6 * rng.standard_normal(clean.shape)
    return {
        "denoise": (noisy, clean, noisy),
        "translate": (-clean, clean, np.zeros_like(clean)),
        "superres": (clean[..., ::2], clean, clean[..., ::2].repeat(2, 2)[..., :-1]),
    }[task]


@pytest.fixture
def train_recipe(tmp_path, monkeypatch):
    def train_model(task, recipe, **options):
        recipes, is_mask = TASKS[task].recipes, task in ("segment", "refine")
        if recipe != "fast":
            monkeypatch.setitem(recipes, recipe, replace(recipes[recipe], tiny=SMALL, hyperparameters=QUICK))
        inputs, targets, _ = zip(*(create_case(task, seed) for seed in range(2)), strict=True)
        return fastdiff.train(
            task,
            recipe=recipe,
            input=[] if task == "superres" else [*map(Scan, inputs)],
            target=[Scan(x, is_mask=is_mask) for x in targets],
            out=tmp_path / "run",
            size="tiny",
            intensity="-1:1",
            device="cpu",
            **options,
        )

    return train_model


def compute_error(result, truth):
    return 1 - dice(result > 0, truth > 0) if truth.dtype == np.uint8 else np.mean((result - truth) ** 2)


@pytest.mark.parametrize(("task", "recipe"), [pair for pair in EVERY if pair != ("refine", "paper")])
def test_it_learns(train_recipe, task, recipe):
    options = {"iterations": 80, "batch_size": 4, "crop": 16} if recipe == "fast" else {"iterations": 200}
    source, truth, guess = create_case(task, 9)
    result = train_recipe(task, recipe, **options).predict(
        Scan(source), steps=20 if recipe == "ddpm" else None
    )
    assert compute_error(result.data, truth) < 0.7 * compute_error(guess, truth)


def test_the_papers_refiner_learns_with_all_of_its_levels(train_recipe, monkeypatch):
    """It trains on blurred true masks alone, so it undoes its blur, and corrects a mask only slightly."""
    monkeypatch.setattr(trainer, "_count_validations", lambda _: 1)  # the last weights, not lucky ones
    model, (source, truth, guess) = train_recipe("refine", "paper", iterations=300), create_case("refine", 9)

    def measure_error(strength):
        result = model.predict(Scan(source), coarse=Scan(guess, is_mask=True), strength=strength)
        return compute_error(result.data, truth)

    assert len(model.spec.levels) == 300 and measure_error(None) < compute_error(guess, truth)
    trained_error = measure_error(1)
    for weight in model.net.head.parameters():
        weight.detach().zero_()
    assert trained_error < 0.7 * measure_error(1)
