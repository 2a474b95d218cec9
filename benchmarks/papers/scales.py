"""The two scales of the experiments. The defaults are the papers'; each departure from them is a field."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fastdiff.config.training import Hyperparameters
from fastdiff.nets import UNetShape
from fastdiff.tasks.recipe import Recipe


@dataclass(frozen=True)
class Training:
    iterations: int | None = None  # None: the heat paper's 100 epochs
    network: UNetShape | None = None  # None, and no hyperparameters: the published recipe unchanged
    hyperparameters: Hyperparameters | None = None
    standardises: bool = False
    predicts_v: bool = False  # DDPM's network, in place of the noise
    validation_fraction: float = 1.0  # of the trainer's usual pixels

    def apply_to_recipe(self, recipe: Recipe) -> Recipe:
        if not (self.network and self.hyperparameters):
            return recipe
        return replace(
            recipe,
            tiny=self.network,
            hyperparameters=self.hyperparameters,
            standardises=self.standardises,
        )


@dataclass(frozen=True)
class ImageData:
    binning: int = 1  # pixels on a side that are averaged into one
    ct_window: tuple[float, float] | None = None
    noise_gain: float = 1.0  # on a low-dose scan's difference from the full dose
    slice_step: int = 1  # one slice in this many is kept


@dataclass(frozen=True)
class Images:
    """One of Fast-DDPM's tasks."""

    training: Training
    data: ImageData
    pixels: int | None = None  # of the test slices that are scored; None: all


@dataclass(frozen=True)
class Masks:
    """One of the heat paper's data sets."""

    segmenter: Training
    ddpm: Training
    refiner: Training
    segmenters: tuple[str, ...] = ("deeplabv3+", "unet++")
    network: str = "unet++"  # of the two diffusion models
    ddpm_steps: int = 1000
    heat_levels: int = 300
    pixels: int | None = None


Scale = Mapping[str, Images | Masks]
TASKS = ("superres", "denoise", "translate")
MASK_DATASETS = ("lidc", "stare", "brats")

_MUON = Hyperparameters(
    batch_size=6,
    crop=24,
    adam_rate=2e-3,
    adam_beta2=0.99,
    muon_rate=0.015,
    weight_decay=0.01,
    rate_schedule="linear",
)
_SMALL = UNetShape((16, 32), blocks=1, groups=0)
_IMAGES = Training(1500, replace(_SMALL, widths=(16,)), _MUON, validation_fraction=1 / 32)
_MASKS = Training(
    1500, replace(_SMALL, patch=2), _MUON.replace(batch_size=4, crop=48), True, validation_fraction=1 / 64
)
_DDPM_SEG = replace(_MASKS, predicts_v=True)

SCALES: dict[str, Scale] = {
    "miniature": {
        "superres": Images(_IMAGES, ImageData(2, slice_step=2), 72_000),
        "denoise": Images(_IMAGES, ImageData(2, (-1000, 1000), noise_gain=6), 72_000),
        "translate": Images(_IMAGES, ImageData(2), 72_000),
    }
    | dict.fromkeys(MASK_DATASETS, Masks(_MASKS, _DDPM_SEG, _MASKS, ("unet",), "unet", 25, 60, 800_000)),
    "paper": dict.fromkeys(TASKS, Images(Training(400_000), ImageData()))
    | dict.fromkeys(MASK_DATASETS, Masks(Training(), Training(), Training())),
}


def with_iterations(scale: Scale, iterations: int) -> Scale:
    def set_iterations(experiment: Images | Masks) -> Images | Masks:
        trainings = {name: x for name, x in vars(experiment).items() if isinstance(x, Training)}
        return replace(experiment, **{n: replace(x, iterations=iterations) for n, x in trainings.items()})

    return {name: set_iterations(experiment) for name, experiment in scale.items()}
