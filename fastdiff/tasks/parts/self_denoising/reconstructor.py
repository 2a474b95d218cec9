"""From a noisy case to its result, its maps, and a description of what was done."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdiff.config.tasks import ImageConfig
from fastdiff.physics import rician
from fastdiff.physics.noise import Indices, NoisePrior, VolumeNoise
from fastdiff.physics.noise.filters import find_constant_pixels
from fastdiff.physics.noise.sampling import select_slices
from fastdiff.physics.noise.series import fit_series
from fastdiff.scans import Scan, from_stack, to_stack
from fastdiff.scans.case import Alignment, Case
from fastdiff.scans.padding import fill_padding
from fastdiff.scans.pairing import ScanCollection, Sources
from fastdiff.tasks.parts.images import REMOVED_SUFFIX, assemble_in_source_units, compute_removed
from fastdiff.tasks.parts.reconstructor import Reconstruction, Reconstructor, SliceRunner, as_map
from fastdiff.tasks.parts.self_denoising.denoiser import Denoiser, Removal
from fastdiff.tasks.parts.self_denoising.loading import (
    SelfDenoiseOptions,
    build_prior,
    is_grey_series,
    load_noisy_case,
)

SIGMA_SUFFIX = "_sigma"
_MIN_USEFUL_SCORE = 0.2  # about 1 dB
_NOISE_NAMES = {
    "gaussian": "Gaussian noise",
    "poisson": "noise that grows with the signal",
    "rician": "Rician noise",
}


class _Volume(NamedTuple):
    """A measured volume, its estimate before the final steps, and its noise."""

    values: np.ndarray
    estimate: np.ndarray
    noise: VolumeNoise
    scale: float = 1.0  # of `noise`
    has_magnitude_std: bool = False  # `noise` is Gaussian, but describes the magnitude of complex noise

    @property
    def is_rician(self) -> bool:
        return self.has_magnitude_std or self.noise.primary.distribution == "rician"

    def compute_sigma(self, index: int) -> np.ndarray:
        """(1, 1, H, W): a slice's noise level, which for a magnitude is that of the complex noise."""
        part = slice(index, index + 1)
        indices = Indices(np.r_[part], *map(np.arange, self.values.shape[2:]))
        if self.noise.primary.distribution == "rician":
            return self.noise.primary.compute_sigma(self.values[part, 0], indices)[:, None]
        std = np.float32(self.scale) * self.noise.compute_std(self.values[part], indices)
        return rician.compute_sigma(self.estimate[part], std) if self.has_magnitude_std else std

    def finish(self, strength: float, sigma_map: np.ndarray | None) -> None:
        """Remove any bias from `estimate` and apply `strength`, in place. Constant regions are restored."""
        minimum = 0 if self.values.min() >= 0 else -np.inf
        for index, (values, estimate) in enumerate(zip(self.values, self.estimate, strict=True)):
            is_constant = find_constant_pixels(values).all(0)
            if self.is_rician or sigma_map is not None:
                sigma = self.compute_sigma(index)[0]
                if sigma_map is not None:
                    sigma_map[index] = sigma * ~is_constant
                if self.is_rician:
                    estimate -= sigma * rician.compute_bias(estimate / sigma)
            estimate.clip(minimum, out=estimate)
            if strength < 1:
                estimate[:] = values + np.float32(strength) * (estimate - values)
            np.copyto(estimate, values, where=is_constant)

    def describe_noise(self) -> str:
        model, levels = self.noise.primary, []
        for index in select_slices(model.anatomy, 0, 8):
            mask = model.get_anatomy_mask(Indices(np.r_[index], *map(np.arange, self.values.shape[2:])))
            levels.append(self.compute_sigma(index)[:, 0][mask][::3])
        low, median, high = np.percentile(np.concatenate(levels), [5, 50, 95])
        down, across, through = (round(x, 2) + 0.0 for x in model.correlations)
        return (
            f"{_NOISE_NAMES['rician' if self.is_rician else model.distribution]}, of standard deviation "
            f"{median:.3g} ({low:.3g} to {high:.3g}); neighbours correlate at {down:.2f} down, "
            f"{across:.2f} across and {through:.2f} between slices"
        )


def _describe_result(score: float, is_rician: bool, area: str) -> str:
    bias = "the Rician bias was subtracted" if is_rician else "the mean was kept"
    text = f"error removed in the {area}: about {round(100 * score)}%; {bias}"
    return text if score >= _MIN_USEFUL_SCORE else f"{text}. Almost nothing was removed"


class SelfDenoisingReconstructor(Reconstructor[ImageConfig]):
    def __init__(self, config: ImageConfig, options: SelfDenoiseOptions) -> None:
        super().__init__(config, {REMOVED_SUFFIX: options.removed, SIGMA_SUFFIX: options.noise_map})
        self.options = options

    def assign_roles(
        self, inputs: Sequence[ScanCollection], coarse: ScanCollection | None
    ) -> dict[str, ScanCollection]:
        return super().assign_roles(inputs, coarse) | self.options.datasets

    def load(self, sources: Sources, alignment: Alignment) -> Case:
        return load_noisy_case(sources, alignment, self.options)

    def _denoise_stack(
        self, stack: np.ndarray, prior: NoisePrior, denoiser: Denoiser, notes: list[str]
    ) -> tuple[np.ndarray, dict[int, _Volume], Removal]:
        """The estimate, those of its volumes that have noise by time index, and what was removed."""
        volumes, sums = {}, np.zeros(3)
        if is_grey_series(stack) and (model := fit_series(stack[:, :, 0], prior)):
            estimate, removal = denoiser.denoise_series(stack[:, :, 0], model)
            estimate, noise = estimate[:, :, None], VolumeNoise.from_model(model.noise)
            for time, scale in enumerate(model.scales.tolist()):
                volumes[time] = _Volume(stack[time], estimate[time], noise, scale, model.is_rician)
            notes.append(f"its {len(stack)} volumes were denoised as {model.basis.shape[1]} components")
            return estimate, volumes, removal
        estimate = stack.astype(np.float32, order="C")
        for time, values in enumerate(stack):
            if volume_noise := VolumeNoise.estimate(values, prior):
                estimate[time] = denoiser.denoise_volume(values, volume_noise, 1 / len(stack))
                sums += denoiser.measure_removal(values, volume_noise, 1 / len(stack))
                volumes[time] = _Volume(values, estimate[time], volume_noise)
        return estimate, volumes, Removal(*sums)

    def reconstruct(self, case: Case, runner: SliceRunner) -> Reconstruction:
        source, axis, options, notes = case.grid, self.config.axis, self.options, list[str]()
        stack, prior = to_stack(fill_padding(source), axis), build_prior(case, axis, options)
        estimate, volumes, removal = self._denoise_stack(stack, prior, Denoiser(self.layout, runner), notes)
        if volumes:
            typical = [*volumes.values()][len(volumes) // 2]
            area = "anatomy" if prior.region is None else "region"
            score = removal.compute_score(options.strength)
            notes = [typical.describe_noise(), *notes, _describe_result(score, typical.is_rician, area)]
        else:
            notes.append("no noise was found, so nothing was removed")
        case.notes += notes

        sigmas = np.zeros_like(estimate[:, :, :1]) if options.noise_map else None
        for time, volume in volumes.items():
            volume.finish(options.strength, None if sigmas is None else sigmas[time])
        result, maps = assemble_in_source_units(source, estimate, axis), {}
        if options.removed:
            maps[REMOVED_SUFFIX] = compute_removed(source, result)
        if sigmas is not None:
            maps[SIGMA_SUFFIX] = as_map(from_stack(sigmas, source, axis))
        return Reconstruction(result, maps)

    def list_report_scans(self, case: Case, reconstruction: Reconstruction) -> dict[str, Scan]:
        source, result, axis = case.grid, reconstruction.result, self.config.axis
        scans = {"input": source, "result": result, "removed noise": compute_removed(source, result)}
        stack, prior = to_stack(fill_padding(source), axis), build_prior(case, axis, self.options)
        noise: VolumeNoise | None
        if is_grey_series(stack) and (model := fit_series(stack[:, :, 0], prior)):
            noise, scale = VolumeNoise.from_model(model.noise), float(model.scales[0])
        else:
            noise, scale = VolumeNoise.estimate(stack[0], prior), 1.0
        if noise:  # of the first volume, which is the one that a report shows
            volume = _Volume(stack[0], stack[0], noise, scale)
            sigma = np.concatenate([volume.compute_sigma(index) for index in range(len(volume.values))])
            series = np.broadcast_to(sigma, (len(stack), *sigma.shape))
            scans["noise level"] = as_map(from_stack(series, source, axis))
        return scans
