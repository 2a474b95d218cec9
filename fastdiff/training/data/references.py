"""Scaling the training scans to one another, by their histograms."""

from collections.abc import Sequence
from dataclasses import replace

from fastdiff.config.layout import ContrastReference
from fastdiff.scans import Intensity
from fastdiff.tasks.parts.contrast import compute_matched_window, fit_reference, measure_contrast
from fastdiff.training.data.cases import CaseReader

_MAX_NEGATIVE_FRACTION = 0.25  # above it, values are signed, so their logarithms do not describe the scan


def match_windows(reader: CaseReader, rules: Sequence[Intensity]) -> dict[str, ContrastReference]:
    """Fit a reference for each image role whose rule has no bounds, and set its volumes' windows by it."""
    references, stop = {}, 0
    for index, (role, rule) in enumerate(zip(reader.image_roles, rules, strict=True)):
        start, stop = stop, stop + reader.channel_counts[role]
        if rule.bounds or any(x.negative_fraction > _MAX_NEGATIVE_FRACTION for x in reader.statistics[role]):
            continue
        measured = [
            (case.volumes, position, contrast)
            for case in reader.cases
            for position, volume in enumerate(case.volumes)
            if (contrast := measure_contrast(reader.cache.read(volume)[:, start:stop]))
        ]
        if not measured:
            continue
        references[role] = fit_reference(
            [contrast for *_, contrast in measured],
            [volumes[position].windows[index][1] for volumes, position, _ in measured],
        )
        for volumes, position, contrast in measured:
            windows = [*volumes[position].windows]
            windows[index] = compute_matched_window(contrast, references[role])
            volumes[position] = replace(volumes[position], windows=tuple(windows))
    return references
