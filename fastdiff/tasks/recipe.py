"""A recipe, and the presets that several tasks share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fastdiff.config.layout import SliceContext
from fastdiff.config.methods import AnyMethodConfig, DdpmConfig
from fastdiff.config.spec import CUSTOM_NETWORK, Network
from fastdiff.config.training import Augmentation, Budget, Hyperparameters
from fastdiff.nets import ARCHITECTURES, SIZES, UNetShape
from fastdiff.scans.alignment import Alignment

DEFAULT_RECIPE = "fast"
_LONG_MINUTES, _LONG_ITERATIONS = 30, 200_000
_MAX_CUSTOM_RATE = 2e-3

FAST_DDPM = Hyperparameters(
    batch_size=16, crop=256, adam_rate=2e-5, average_decay=0.999
)  # the official code's
HEAT_PAPER = Hyperparameters(batch_size=16, crop=128, adam_rate=2e-4)  # the paper states no rate
MUON = Hyperparameters(
    batch_size=8,
    crop=48,
    adam_rate=1e-3,
    adam_beta2=0.99,
    muon_rate=0.012,
    weight_decay=0.01,
    rate_schedule="linear",
    augmentation=Augmentation(enabled=True),
)

# A tiny network cannot afford both fine detail and a wide view, so each task takes what it needs most.
# Without norms, a result does not depend on padding, and a small crop teaches as much as a whole slice.
FINE_NETWORK = UNetShape((32, 32), blocks=1, groups=0)
WIDE_NETWORK = replace(SIZES["tiny"], groups=0)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    method: AnyMethodConfig  # its levels follow from `level_count` and `schedule`
    level_count: int = 1
    schedule: str | None = None
    tiny: UNetShape  # the network for a short run on a CPU
    gpu_size: str = "base"
    network: str | None = None  # a library's, as the default in place of the UNet
    library_networks: tuple[str, ...] = ()  # that the user may select
    context: SliceContext = SliceContext(neighbour_distances=(1,))  # noqa: RUF009 - it is immutable
    hyperparameters: Hyperparameters
    align: Alignment = "rigid"
    adapts_hyperparameters: bool = True  # they are for `tiny` on a CPU, and follow the network and device
    budget: Budget = Budget(minutes=10)  # noqa: RUF009 - it is immutable
    standardises: bool = True  # by statistics of the training slices
    matches_histograms: bool = False  # scans under the rule `relative` are scaled to a `ContrastReference`
    custom_detail_gain: float = (
        1.0  # of a custom network's inputs; without Muon, faint detail is learnt slowly
    )
    selects_cleanup: bool = False  # validation selects a clean-up, and whether a refiner's network is used
    task_settings: Mapping[str, Any] = field(default_factory=dict)  # fields of the task's configuration

    @property
    def sizes(self) -> Mapping[str, UNetShape]:
        return {
            "tiny": self.tiny,
            "small": replace(self.tiny, widths=tuple(2 * width for width in self.tiny.widths)),
            "base": replace(SIZES["base"], groups=0),
            "paper": SIZES["paper"],
        }

    def choose_size(self, device: torch.device, budget: Budget) -> str:
        """On a CPU, a network with four times the work pays once `tiny` would have stopped learning."""
        if device.type != "cpu":
            return self.gpu_size
        is_long = (budget.minutes or 0) >= _LONG_MINUTES or (budget.iterations or 0) >= _LONG_ITERATIONS
        return "small" if is_long and self.gpu_size != "tiny" else "tiny"

    def choose_context(self, network: Network) -> SliceContext:
        """A library's network has a wide view of its own, so it gets the nearest neighbours alone."""
        if network in self.library_networks:
            return SliceContext(neighbour_distances=self.context.neighbour_distances[:1])
        return self.context

    def choose_hyperparameters(self, network: Network, device: torch.device) -> Hyperparameters:
        result = self.hyperparameters
        if network == CUSTOM_NETWORK:  # Muon needs the UNet's weight layout
            result = result.replace(muon_rate=0.0, adam_rate=min(result.adam_rate, _MAX_CUSTOM_RATE))
        if not self.adapts_hyperparameters:
            return result
        if network in ARCHITECTURES:
            return HEAT_PAPER.with_augmentation(enabled=True)
        # A norm's statistics on a small crop are not those of a whole slice. A custom network may have norms.
        if isinstance(network, str) or network.groups:
            result = result.replace(batch_size=2, crop=128)
        if isinstance(network, UNetShape) and network.widths[0] > 32:  # higher rates suit tiny networks alone
            result = result.replace(adam_rate=MUON.adam_rate, muon_rate=MUON.muon_rate)
        return result if device.type == "cpu" else result.replace(batch_size=16, crop=2 * result.crop)


def create_published_recipe(
    method: AnyMethodConfig, level_count: int, tiny: UNetShape, hyperparameters: Hyperparameters
) -> Recipe:
    return Recipe(
        method=method,
        level_count=level_count,
        tiny=tiny,
        gpu_size="paper",
        context=SliceContext(),
        hyperparameters=hyperparameters,
        adapts_hyperparameters=False,
        standardises=False,
    )


def create_ddpm_recipe(tiny: UNetShape, hyperparameters: Hyperparameters) -> Recipe:
    recipe = create_published_recipe(DdpmConfig(name="ancestral"), 1000, tiny, hyperparameters)
    return replace(recipe, budget=Budget(iterations=2_000_000))


def create_image_recipes(fast: Recipe, schedule: str = "uniform") -> dict[str, Recipe]:
    """`fast`, and the two published recipes on the same tiny network."""
    hyperparameters = FAST_DDPM.with_augmentation(foreground_fraction=0.0)
    paper = create_published_recipe(DdpmConfig(name="noise"), 10, fast.tiny, hyperparameters)
    shared: dict[str, Any] = {"task_settings": {"clips": True}, "align": fast.align}
    return {
        "fast": fast,
        "paper": replace(paper, schedule=schedule, budget=Budget(iterations=400_000), **shared),
        "ddpm": replace(create_ddpm_recipe(fast.tiny, FAST_DDPM), **shared),
    }


def create_single_scan_recipe(
    method: AnyMethodConfig, width: int, context: SliceContext, hyperparameters: Hyperparameters
) -> Recipe:
    """One scan holds too little for a larger network or a longer run, on any device."""
    return Recipe(
        method=method,
        tiny=UNetShape((width,), blocks=1, groups=0),
        gpu_size="tiny",
        context=context,
        hyperparameters=hyperparameters,
        adapts_hyperparameters=False,
        budget=Budget(minutes=1),
    )


def create_mask_recipe(method: AnyMethodConfig, level_count: int, **augmentation: float) -> Recipe:
    return Recipe(
        method=method,
        level_count=level_count,
        tiny=WIDE_NETWORK,
        context=SliceContext(neighbour_distances=(1, 5), positions=True),
        hyperparameters=MUON.replace(adam_rate=2e-3, muon_rate=0.024).with_augmentation(**augmentation),
        selects_cleanup=True,
    )
