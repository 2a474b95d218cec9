"""The stored settings of each method, told apart by `name`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from fastdiff.config.base import Config, Fraction


class MethodConfig(Config):
    name: str
    levels: tuple[NonNegativeInt, ...] = Field(default=(0,), min_length=1)


class DdpmConfig(MethodConfig):
    name: Literal["noise", "ancestral"]


class ResidualConfig(MethodConfig):
    name: Literal["standardised", "residual"]
    absolute_loss: bool = False  # estimates the median, which a misregistered edge does not blur
    error_head: bool = False  # the network also predicts the magnitude of its error
    relative_error: bool = False  # it does so as a multiple of the third difference across four slices
    top_level_fraction: Fraction = 0.75  # of training examples; most predictions make that one call
    deterministic_regression: bool = False  # one call starts from the noise's mean, so no noise is drawn


class TextureConfig(MethodConfig):
    name: Literal["texture"] = "texture"
    detail_loss_weight: NonNegativeFloat = 2.0  # of the error's fine detail, beside the absolute error
    # Of the squared error without that detail. The absolute error alone lets rare, bright lesions fade.
    contrast_loss_weight: NonNegativeFloat = 1.5


class SingleCallConfig(MethodConfig):
    name: Literal["one pass", "folded", "recorrupted"]


class BlurConfig(MethodConfig):
    max_blur: PositiveFloat = 4.0  # σ of the top level, in pixels


class InverseHeatConfig(BlurConfig):
    name: Literal["heat"] = "heat"


class MaskRefinementConfig(BlurConfig):
    name: Literal["mask"] = "mask"
    region_exponent: float = 20.0  # at the default strength, a whole region changes at a probability of 0.94


AnyMethodConfig = Annotated[
    DdpmConfig | ResidualConfig | TextureConfig | SingleCallConfig | InverseHeatConfig | MaskRefinementConfig,
    Field(discriminator="name"),
]
