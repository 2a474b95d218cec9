"""The options of prediction that every task has."""

from pydantic import PositiveInt

from fastdiff.config.base import Config, Seed
from fastdiff.scans.case import Alignment


class PredictionOptions(Config):
    steps: int | None = None
    strength: float | None = None
    seed: Seed = 0
    batch_size: PositiveInt | None = None
    align: Alignment = "rigid"
    skip_unpaired: bool = False
    unchecked: bool = False
