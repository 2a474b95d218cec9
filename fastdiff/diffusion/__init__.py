"""Schedules and samplers. Knows no network class and no file."""

from fastdiff.diffusion.gaussian import Sampler
from fastdiff.diffusion.heat import InverseHeatSampler, MaskSampler
from fastdiff.diffusion.schedule import Schedule

__all__ = ["InverseHeatSampler", "MaskSampler", "Sampler", "Schedule"]
