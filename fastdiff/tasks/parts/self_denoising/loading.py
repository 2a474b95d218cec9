"""The options of single-scan denoising, and the reading of a case with its region and noise map."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import field_validator

from fastdiff.config.base import Fraction
from fastdiff.config.tasks import TaskOptions
from fastdiff.errors import InputError
from fastdiff.physics.noise import Indices, NoisePrior, VolumeNoise
from fastdiff.physics.noise.filters import pool_mask
from fastdiff.physics.noise.series import MIN_COMPONENT_COUNT, fit_series
from fastdiff.scans import Axis, Scan, choose_axis, to_stack
from fastdiff.scans.case import REGION, Alignment, Case, load_case, read_scans
from fastdiff.scans.geometry import align
from fastdiff.scans.labels import is_label_map
from fastdiff.scans.padding import fill_padding, find_padding
from fastdiff.scans.pairing import Sources
from fastdiff.scans.regions import is_body, restrict_to_body
from fastdiff.tasks.parts.loader import Arrays, CaseLoader, Split, TrainingVolume

SIGMA = "sigma"  # the role of a map of noise levels
_MIN_REGION_VOXELS = 256
_Volume = TypeVar("_Volume")


class SelfDenoiseOptions(TaskOptions):
    training_fields = frozenset({"noise"})

    samples: Literal[1] = 1  # it draws no noise
    region: Any = None  # a dataset of masks, or "body"
    sigma: Any = None  # a number, or a dataset of maps
    noise: Literal["auto", "gaussian", "rician", "poisson"] = "auto"
    strength: Fraction = 1.0
    removed: bool = False
    noise_map: bool = False

    @field_validator("sigma")
    @classmethod
    def parse_sigma(cls, value: object) -> object:
        try:
            number = float(value)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return value
        if not 0 < number < np.inf:
            raise ValueError(f"sigma: expected a positive number or a map, got {value}")
        return number

    @property
    def datasets(self) -> dict[str, Any]:
        """The options that are paired with the input scans, by role."""
        region = {} if self.region is None or is_body(self.region) else {REGION: self.region}
        return region | ({} if self.sigma is None or isinstance(self.sigma, float) else {SIGMA: self.sigma})


def _read_sigma_map(source: Path | Scan, grid: Scan) -> Scan:
    """One volume on the grid. For a series of maps, it is their root mean square."""
    scan = read_scans({SIGMA: source}, ())[SIGMA]
    if scan.data.min() < 0 or not scan.data.any():
        raise InputError(f"{scan.label}: expected a map of standard deviations, none negative and not all 0")
    levels = np.sqrt(np.square(scan.voxels, dtype=np.float32).mean((3, 4), keepdims=True))
    scan, grid = (
        x.with_voxels(voxels, x.affine, axes=min(len(x.shape), 3))
        for x, voxels in ((scan, levels), (grid, grid.voxels[:, :, :, :1, :1]))
    )
    return align(scan, grid)


def load_noisy_case(sources: Sources, alignment: Alignment, options: SelfDenoiseOptions) -> Case:
    """A case whose scans include any REGION and SIGMA. The region does not restrict its valid voxels."""
    case = load_case({role: x for role, x in sources.items() if role != SIGMA}, (), alignment)
    grid, stack = case.grid, to_stack(case.grid, choose_axis(case.grid))[0, :, 0]
    if is_label_map(stack):
        raise InputError(
            f"{grid.label}: expected an image, got a label map: a few integers in uniform regions, which "
            "denoising would blend into values that are not labels"
        )
    if is_body(options.region):
        restrict_to_body(case, [*case.scans])
    if options.region is not None or REGION in sources:
        mask = np.broadcast_to(
            True if case.valid_mask is None else case.valid_mask, (*grid.voxels.shape[:4], 1)
        )
        if (count := int(mask.any(3).sum())) < _MIN_REGION_VOXELS:
            raise InputError(
                f"{grid.label}: expected {_MIN_REGION_VOXELS} or more voxels in the region, got {count}"
            )
        case.scans[REGION] = grid.with_data(mask.reshape(grid.shape).astype(np.uint8), mask=True)
        case.valid_mask = None if (padding := find_padding(grid)) is None else ~padding
    if SIGMA in sources:
        case.scans[SIGMA] = _read_sigma_map(sources[SIGMA], grid)
    return case


def build_prior(case: Case, axis: Axis, options: SelfDenoiseOptions) -> NoisePrior:
    return NoisePrior(
        distribution=None if options.noise == "auto" else options.noise,
        modality=case.grid.modality,
        region=pool_mask(to_stack(case.scans[REGION], axis).max((0, 2))) if REGION in case.scans else None,
        sigma=to_stack(case.scans[SIGMA], axis)[0, :, 0] if SIGMA in case.scans else options.sigma,
    )


def is_grey_series(stack: np.ndarray) -> bool:
    """Whether (times, slices, channels, H, W) is denoised through its components. Colour frames are not."""
    return len(stack) > 1 and stack.shape[2] == 1


@dataclass(frozen=True, kw_only=True)
class NoiseMeasuringLoader(CaseLoader):
    options: SelfDenoiseOptions

    def load(self, sources: Sources, alignment: Alignment, axis: Axis | None) -> tuple[Case, Axis]:
        case = load_noisy_case(sources, alignment, self.options)
        return case, axis or choose_axis(case.grid)

    def extract_volumes(self, case: Case, axis: Axis, series: Sequence[Arrays]) -> Iterator[TrainingVolume]:
        """The strongest components of a series, or else some of its volumes."""
        prior, stack = build_prior(case, axis, self.options), to_stack(fill_padding(case.grid), axis)
        if not is_grey_series(stack):
            for arrays in series[:: -(-len(series) // MIN_COMPONENT_COUNT)]:
                yield _create_volume(arrays, VolumeNoise.estimate(arrays["input"], prior))
        elif model := fit_series(stack[:, :, 0], prior):
            for component in model.project(stack[:, :, 0], MIN_COMPONENT_COUNT):
                arrays = {**series[0], "input": component[:, None]}
                yield _create_volume(arrays, VolumeNoise.from_model(model.noise))
        else:
            yield TrainingVolume(series[0])

    def split(self, volumes: list[_Volume], hold_out: Callable[[], Split[_Volume]]) -> Split[_Volume]:
        description = "a twelfth of the anatomy, by an estimate of the fraction of the noise's power removed"
        return Split(volumes, volumes, description)


def _create_volume(arrays: Arrays, noise: VolumeNoise | None) -> TrainingVolume:
    indices = Indices.from_shape(arrays["input"][:, 0].shape)
    return TrainingVolume(arrays, noise, noise.primary.get_anatomy_mask(indices) if noise else None)
