"""The settings of a training run."""

from typing import Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, model_validator

from fastdiff.config.base import Config, Fraction, Seed
from fastdiff.config.layout import IntensityRule, SliceContext
from fastdiff.config.methods import AnyMethodConfig
from fastdiff.config.spec import Network
from fastdiff.scans import Axis
from fastdiff.scans.case import Alignment


class Augmentation(Config):
    enabled: bool = False  # random gains, flips and transposes; otherwise crops are only mirrored
    foreground_fraction: Fraction = 0.7  # of crops, which are centred near the foreground
    contrast_std: float = 0.0  # of the logarithm of a random gain about a crop's mean
    gamma_std: float = 0.0  # of the logarithm of a random exponent, for inputs with a `ContrastReference`
    noise_range: PositiveFloat = 1.0  # a denoiser's noise is scaled by up to this factor, or its inverse
    exact_mask_fraction: Fraction = 0.25  # of a refiner's coarse masks, which equal the target


class Hyperparameters(Config):
    batch_size: PositiveInt  # over all processes
    crop: PositiveInt
    adam_rate: float
    adam_beta2: Fraction = 0.999
    muon_rate: float = 0.0  # 0: Adam updates every weight
    weight_decay: float = 0.0  # of Muon's weights
    rate_schedule: Literal["constant", "linear"] = "constant"  # linear: a warm-up, then a decay to 0
    average_decay: Fraction | None = None  # the average spans at most the last twentieth of the iterations
    augmentation: Augmentation = Augmentation()

    def with_augmentation(self, **changes: object) -> Self:
        return self.replace(augmentation=self.augmentation.replace(**changes))


class Budget(Config):
    minutes: PositiveFloat | None = None
    iterations: PositiveInt | None = None


class TrainingOptions(Config):
    """What the user requested. None leaves a setting to the resumed run, the initial model or the recipe."""

    recipe: str | None = None
    size: str | None = None
    network: str | None = None
    steps: int | None = None
    schedule: str | None = None
    intensity: str | None = None
    axis: Axis | None = None
    align: Alignment | None = None
    validation_cases: str | list[str] | tuple[str, ...] | None = None
    skip_unpaired: bool = False
    minutes: PositiveFloat | None = None
    iterations: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    crop: PositiveInt | None = None
    learning_rate: float | None = Field(default=None, gt=0, le=1e6)
    seed: Seed = 0

    @model_validator(mode="after")
    def check_budget(self) -> Self:
        if self.minutes and self.iterations:
            raise ValueError("expected minutes or iterations, got both")
        return self


class RunConfig(Config):
    """What determines a run. It is stored, so a resumed run ignores later changes of the defaults."""

    task: str
    recipe: str
    size: str
    network: Network
    method: AnyMethodConfig
    context: SliceContext
    hyperparameters: Hyperparameters
    budget: Budget
    seed: Seed
    align: Alignment = "rigid"
    task_options: dict[str, JsonValue] = Field(default_factory=dict)
    initial_model: str | None = None  # a digest of its weights
    # The data determines these, unless the user, the initial model or the run already has.
    intensity: tuple[IntensityRule, ...] = ()
    axis: Axis | None = None
    validation_indices: tuple[int, ...] | None = None  # of the cases that the user held out
    data_digest: str = ""
    plan: str | None = None  # the back end and precision, which are replaced only where they cannot run
