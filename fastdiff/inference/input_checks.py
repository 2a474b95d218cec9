"""Statistics of the training scans, and the check of a new scan against them.

An ordinary scan passes every test here, however clean, noisy or cropped it is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastdiff.config.layout import ContrastReference, Fingerprint
from fastdiff.errors import InputError
from fastdiff.inference.input_order import find_better_order
from fastdiff.scans import Axis, Intensity, Scan, suggest_intensity
from fastdiff.scans.intensity import can_be_hounsfield, sample_values
from fastdiff.tasks.parts.contrast import match_histogram, measure_contrast
from fastdiff.tasks.parts.resizing import get_known_spacing

_ADVICE = "If it is right as it is, pass --unchecked"
_RADIOGRAPHS: set[str | None] = {"CR", "DX", "RG"}  # they differ only in the detector
_MAX_PEAK_RATIO, _MAX_INVERSE_PEAK_RATIO = 8, 50  # to the training scans' peaks, for a fixed range
# Noise about an empty background, however strong, leaves the negative fraction well below that of z-scores.
_MOSTLY_POSITIVE, _CENTRED = 0.25, 0.75
# Noise takes a polarity towards 0, but not beyond. T1-weighted heads have −0.3 to −0.07, and T2 the opposite.
_MIN_POLARITY, _MAX_POLARITY_EXCESS = 0.05, 0.12
# Heads of one protocol lie within about 0.02 of their mean histogram.
_MIN_UNUSUAL_DISTANCE, _MAX_DISTANCE_RATIO = 0.04, 1.5


class ScanStatistics(NamedTuple):
    modality: str | None
    spacing: tuple[float, ...] | None
    percentiles: tuple[float, ...]
    negative_fraction: float  # the sum of the negative values over that of the positive ones
    hounsfield: bool

    @property
    def peak(self) -> float:
        return max(map(abs, self.percentiles))


def measure_scan(scan: Scan, axis: Axis) -> ScanStatistics:
    values = sample_values(scan)
    modality = scan.modality if scan.modality and scan.modality.isalnum() and scan.modality != "OT" else None
    negative, positive = -values[values < 0].sum(dtype=float), values[values > 0].sum(dtype=float)
    return ScanStatistics(
        modality or ("CT" if suggest_intensity(scan).mode == "ct" else None),
        get_known_spacing(scan, axis),
        tuple(np.percentile(values[values != 0] if values.any() else values, [0.5, 50, 99.5]).tolist()),
        float(min(negative / positive, 1.0) if positive else negative > 0),
        can_be_hounsfield(scan),
    )


def create_fingerprint(role: str, scans: Sequence[ScanStatistics]) -> Fingerprint:
    modalities, spacings = {x.modality for x in scans}, [x.spacing for x in scans if x.spacing]
    hounsfield = all(x.hounsfield for x in scans)
    if modalities == {"CT", None} and hounsfield:
        modalities = {"CT"}
    peaks, fractions = [x.peak for x in scans], [x.negative_fraction for x in scans]
    return Fingerprint(
        role=role,
        modalities=() if None in modalities else tuple(sorted(filter(None, modalities))),
        spacing=tuple(np.median(spacings, 0).tolist()) if spacings else None,
        percentiles=tuple(np.median([x.percentiles for x in scans], 0).tolist()),
        peaks=(min(peaks), max(peaks)),
        negative_fractions=(min(fractions), max(fractions)),
        hounsfield=hounsfield,
    )


def _find_mismatch(
    scan: Scan, actual: ScanStatistics, rule: Intensity, trained: Fingerprint | None
) -> str | None:
    """What the model expected, if this scan is not that."""
    equivalents = _RADIOGRAPHS if actual.modality in _RADIOGRAPHS else {actual.modality}
    if trained and trained.modalities and actual.modality and equivalents.isdisjoint(trained.modalities):
        return f"the modality {' or '.join(trained.modalities)}, got {actual.modality}"
    got = "got values from {:.4g} to {:.4g}".format(*actual.percentiles[::2])
    if not actual.peak:
        return None
    if rule.mode == "ct":
        fits = actual.hounsfield or (trained and not trained.hounsfield)
        return None if fits else f"a CT in Hounsfield units (HU), in which air is −1000; {got}"
    if not trained:
        return None
    expected = "values like those in training, about {:.4g} to {:.4g}".format(*trained.percentiles[::2])
    if rule.bounds:
        is_dark = actual.peak * _MAX_INVERSE_PEAK_RATIO < trained.peaks[0] and scan.data.dtype.kind == "f"
        if is_dark or actual.peak > _MAX_PEAK_RATIO * max(trained.peaks[1], *map(abs, rule.bounds)):
            return f"{expected}; {got}. Its intensity is in other units"
    min_fraction, max_fraction = trained.negative_fractions
    if max_fraction < _MOSTLY_POSITIVE and (
        actual.negative_fraction > _CENTRED or (actual.modality == "CT" and actual.percentiles[0] < -500)
    ):
        return f"{expected}; {got}, so it is a CT, or its intensity has been standardised"
    if min_fraction > _CENTRED and not actual.negative_fraction and not rule.bounds:
        return f"{expected}; {got}, with none below 0. Standardise its intensity as theirs was"
    return None


def check_scan(scan: Scan, axis: Axis, intensity: str, trained: Fingerprint | None) -> None:
    if expected := _find_mismatch(scan, measure_scan(scan, axis), Intensity.parse(intensity), trained):
        raise InputError(f"{scan.label}: expected {expected}. {_ADVICE}")


def check_contrast(label: str, volume: np.ndarray, reference: ContrastReference) -> str | None:
    """Reject the inverse of the training scans' contrast. Returns a note on any other unusual contrast."""
    if not (contrast := measure_contrast(volume)):
        return None
    is_unusual = match_histogram(contrast.histogram, reference.histogram)[1] > max(
        _MIN_UNUSUAL_DISTANCE, _MAX_DISTANCE_RATIO * reference.max_distance
    )
    if reference.polarities and (polarity := contrast.polarity) is not None:
        low, high = reference.polarities
        if max(high, -polarity) < -_MIN_POLARITY or min(low, -polarity) > _MIN_POLARITY:
            expected, actual = ("dark", "bright") if polarity > 0 else ("bright", "dark")
            raise InputError(
                f"{label}: expected the sequence that the model was trained on, in which thin structures are "
                f"{expected}; got {actual} ones, as when T1 and T2 are swapped. {_ADVICE}"
            )
        is_unusual |= max(low - polarity, polarity - high) > _MAX_POLARITY_EXCESS
    if not is_unusual:
        return None
    return (
        "has a contrast unlike that of any training scan, so the result may be wrong. If it is of another "
        "protocol or body part, fine-tune on such scans with `train --init`"
    )


def check_order(
    scans: Sequence[Scan], stacks: Sequence[np.ndarray], trained: Sequence[Sequence[float]]
) -> None:
    if trained and (order := find_better_order(stacks, trained)):
        raise InputError(
            f"{scans[0].label}: the inputs seem to be in the wrong order; by their contrast, training had "
            f"them as {', '.join(scans[index].label for index in order)}. {_ADVICE}"
        )
