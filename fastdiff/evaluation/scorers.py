"""How a case of images, or of masks, is scored.

Each scorer has a `rule` that depends on the whole dataset: the intensity, or which masks are binary. It is
estimated from the cases seen so far, so that each case is read once unless a later one changes the estimate.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from fastdiff.evaluation.groups import Groups
from fastdiff.evaluation.loading import RESULT, TRUTH
from fastdiff.evaluation.metrics import mae, psnr, ssim, to_unit_range
from fastdiff.evaluation.overlap import compute_hd95_on_grid, dice, iou, list_present_labels
from fastdiff.evaluation.summary import Scores, average_scores
from fastdiff.scans import (
    Axis,
    Intensity,
    Scan,
    choose_intensity,
    list_mask_labels,
    suggest_intensity,
    to_stack,
)
from fastdiff.scans.case import Case
from fastdiff.scans.intensity import can_be_hounsfield
from fastdiff.scans.labels import merge_labels
from fastdiff.scans.padding import fill_padding

_BOTH_EMPTY = {"dice": 1.0, "iou": 1.0, "hd95": 0.0}


class ImageScorer:
    keys = ("psnr", "ssim", "mae")

    def __init__(self, intensity: Intensity | str | None) -> None:
        text = None if intensity is None else str(intensity).strip().lower()
        self._shared = text == "shared"
        self._requested = None if text is None else Intensity.parse("relative" if self._shared else text)
        self._suggestions: set[Intensity] = set()
        self._all_hounsfield = True

    def update_rule(self, case: Case) -> None:
        if self._requested is None:
            self._suggestions.add(suggest_intensity(case.scans[TRUTH]))
            self._all_hounsfield &= can_be_hounsfield(case.scans[TRUTH])

    @property
    def rule(self) -> Intensity:
        return self._requested or choose_intensity(self._suggestions, self._all_hounsfield)

    def list_errors(self) -> list[str]:
        return []

    def list_notes(self) -> list[str]:
        return []

    def get_settings(self) -> dict[str, Any]:
        return {"masks": False, "intensity": "shared" if self._shared else str(self.rule)}

    def _compute_window(self, volume: Case, role: str) -> tuple[float, float]:
        """From the voxels that every scan has, so that a smaller field of view does not change the gain."""
        if self.rule.bounds:
            return self.rule.bounds
        voxels = fill_padding(volume.scans[role]).voxels
        return self.rule.compute_window(
            voxels
            if volume.coverage_mask is None
            else voxels[np.broadcast_to(volume.coverage_mask, voxels.shape)]
        )

    def make_comparable(self, volume: Case) -> Case:
        """The volume with every scan in the truth's units."""
        return self._to_truth_units(volume, self._compute_window(volume, TRUTH))

    def _to_truth_units(self, volume: Case, window: tuple[float, float]) -> Case:
        if self._shared or self.rule.bounds:
            return volume

        def rescale_scan(role: str, scan: Scan) -> Scan:
            low, high = self._compute_window(volume, role)
            gain = (window[1] - window[0]) / (high - low)
            return scan.with_data((scan.data - np.float32(low)) * gain + window[0])

        return replace(
            volume, scans={r: s if r == TRUTH else rescale_scan(r, s) for r, s in volume.scans.items()}
        )

    def score(self, volume: Case, axis: Axis) -> dict[str, Scores]:
        window, clip = self._compute_window(volume, TRUTH), self.rule.bounds is not None
        stacks = {
            role: to_stack(scan, axis)[0] for role, scan in self._to_truth_units(volume, window).scans.items()
        }
        truth, mask_stack = stacks.pop(TRUTH), volume.stack_mask(volume.valid_mask, axis)
        scaled_truth, valid_mask = (
            to_unit_range(truth, window, clip),
            None if mask_stack is None else mask_stack[0],
        )

        def score_stack(stack: np.ndarray) -> Scores:
            scaled = to_unit_range(stack, window, clip)
            return {
                "psnr": psnr(scaled, scaled_truth, valid_mask),
                "ssim": ssim(scaled, scaled_truth, valid_mask),
                "mae": mae(stack, truth, valid_mask),
            }

        return {role: score_stack(stack) for role, stack in stacks.items()}


class MaskScorer:
    keys = ("dice", "iou", "hd95")

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._label_sets: dict[str, set[frozenset[int]]] = defaultdict(set)
        self._examples: dict[str, str] = {}
        self._units: set[str] = set()

    def update_rule(self, case: Case) -> None:
        self._units.add("mm" if case.scans[TRUTH].source.has_geometry else "pixels")
        for role, scan in case.scans.items():
            if labels := frozenset(list_mask_labels(scan).tolist()) - {0}:
                self._label_sets[role].add(labels)
                self._examples.setdefault(role, scan.label)

    def _list_labels(self, role: str) -> list[int]:
        return list(merge_labels(self._label_sets[role]))

    @property
    def rule(self) -> dict[str, int]:
        """The label that all foreground takes, in each binary dataset, if the truth is binary.

        One case cannot tell: with several classes, label 1 instead of label 2 is an error.
        """
        if len(truth_labels := self._list_labels(TRUTH)) != 1:
            return {}
        return {role: truth_labels[0] for role in self._examples if len(self._list_labels(role)) == 1}

    @property
    def labels(self) -> list[int]:
        """Of all datasets, once binary ones are numbered as the truth is."""
        return sorted(set(self._list_labels(TRUTH)).union(*self._list_nonbinary_labels().values()))

    def _list_nonbinary_labels(self) -> dict[str, list[int]]:
        """The labels of each dataset that is compared with the truth by value."""
        return {
            role: self._list_labels(role)
            for role in self._examples
            if role != TRUTH and role not in self.rule
        }

    def list_errors(self) -> list[str]:
        """A dataset with none of the truth's labels would score 0 for its numbering alone."""
        truth_labels, groups = self._list_labels(TRUTH), [set(members) for members in self._groups.values()]
        return [
            f"{self._examples[role]}: expected the truth's labels, {truth_labels}; "
            f"its dataset has only {labels}"
            for role, labels in self._list_nonbinary_labels().items()
            if truth_labels
            and set(truth_labels).isdisjoint(labels)
            and not any(set(labels) & g and set(truth_labels) & g for g in groups)
        ]

    def list_notes(self) -> list[str]:
        truth_labels = set(self._list_labels(TRUTH))
        return [
            f"Labels {sorted(only)} occur only in the {present_role}, never in the {absent_role}, "
            "so they score 0. Are both numbered alike?"
            for role, labels in self._list_nonbinary_labels().items()
            for only, present_role, absent_role in (
                (set(labels) - truth_labels, role, TRUTH),
                (truth_labels - set(labels), TRUTH, role),
            )
            if only
        ] + [
            f"Labels {absent} of the group {name} occur in no mask."
            for name, members in self._groups.items()
            if (absent := sorted(set(members) - set(self.labels)))
        ]

    def get_settings(self) -> dict[str, Any]:
        units = " or ".join(sorted(self._units))
        groups = {"groups": self._groups} if self._groups else {}
        return {"masks": True, "binary": RESULT in self.rule, "hd95_units": units} | groups

    def make_comparable(self, volume: Case) -> Case:
        """The volume with every binary mask numbered as the truth is, and 0 outside the valid mask."""
        scans = volume.scans | {
            role: volume.scans[role].with_data(
                (volume.scans[role].data != 0) * np.min_scalar_type(label).type(label), mask=True
            )
            for role, label in self.rule.items()
        }
        if volume.valid_mask is not None:
            scans = {
                r: s.with_data((s.voxels * volume.valid_mask).reshape(s.shape), mask=True)
                for r, s in scans.items()
            }
        return replace(volume, scans=scans)

    def score(self, volume: Case, axis: Axis) -> dict[str, Scores]:
        masks = {role: scan.voxels[..., 0, 0] for role, scan in self.make_comparable(volume).scans.items()}
        truth, grid = masks.pop(TRUTH), volume.grid

        def score_overlap(a: np.ndarray, b: np.ndarray) -> Scores:
            distance = compute_hd95_on_grid(a, b, grid.affine[:3, :3], grid.slice_positions)
            return {"dice": dice(a, b), "iou": iou(a, b), "hd95": distance}

        def score_mask(mask: np.ndarray) -> Scores:
            present = list_present_labels(mask, truth)
            by_label = {str(n): score_overlap(mask == n, truth == n) for n in present}
            by_group = {
                name: score_overlap(np.isin(mask, members), np.isin(truth, members))
                for name, members in self._groups.items()
                if not set(members).isdisjoint(present)
            }
            return average_scores(list(by_label.values()) or [_BOTH_EMPTY]) | {"labels": by_label | by_group}

        return {role: score_mask(mask) for role, mask in masks.items()}
