"""How a network is trained and sampled. Each file holds one family of methods."""

from typing import Any

from fastdiff.config.layout import Layout
from fastdiff.config.methods import MethodConfig
from fastdiff.methods.base import Method
from fastdiff.methods.ddpm import Ddpm, FastDdpm
from fastdiff.methods.inverse_heat import InverseHeat
from fastdiff.methods.mask_refinement import MaskRefinement
from fastdiff.methods.recorrupted import Recorrupted
from fastdiff.methods.regression import FoldedRegression
from fastdiff.methods.residual import ResidualDiffusion, StandardisedDiffusion
from fastdiff.methods.segmentation import Segmentation
from fastdiff.methods.texture import TextureDiffusion

METHODS: dict[str, type[Method[Any]]] = {
    "noise": FastDdpm,
    "ancestral": Ddpm,
    "standardised": StandardisedDiffusion,
    "residual": ResidualDiffusion,
    "texture": TextureDiffusion,
    "one pass": Segmentation,
    "folded": FoldedRegression,
    "recorrupted": Recorrupted,
    "heat": InverseHeat,
    "mask": MaskRefinement,
}


def create_method(config: MethodConfig, layout: Layout) -> Method[Any]:
    return METHODS[config.name](config, layout)


__all__ = ["METHODS", "Method", "create_method"]
