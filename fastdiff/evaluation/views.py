"""Which slices of a case the report shows, and how each is oriented and windowed."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, get_args

import numpy as np

from fastdiff.evaluation.drawing import (
    Colour,
    Panel,
    compute_crop,
    make_error_panel,
    make_image_panel,
    make_mask_panels,
    to_channels_last,
)
from fastdiff.evaluation.loading import BASELINE, IMAGE, RESULT, TRUTH, clear_outside
from fastdiff.evaluation.windows import Window, choose_windows, compute_percentile_window
from fastdiff.scans import Axis, Scan, choose_axis, suggest_intensity, to_stack
from fastdiff.scans.case import Case
from fastdiff.scans.formats.detection import Format
from fastdiff.scans.geometry import get_stack_affine, get_stack_spacing
from fastdiff.scans.intensity import can_be_hounsfield, sample_values
from fastdiff.scans.padding import fill_padding
from fastdiff.scans.scan import LPS_TO_RAS, make_image_affine

_TITLES = {IMAGE: "image", BASELINE: "input", RESULT: "result", TRUTH: "truth"}
_MAX_MEDIAN_DIFFERENCE_HU = 50
_EDGE_FRACTION = 0.1  # of the slices at each end, where scanners and networks have half their context


class View(NamedTuple):
    caption: str
    panels: list[Panel]
    sides: str  # the patient's, at the left and right of each panel: "RL", or "" if unknown


def compute_error_map(volume: Case) -> np.ndarray:
    """The absolute error in each valid voxel, shaped as `Scan.voxels`."""
    result, truth = volume.scans[RESULT].voxels, volume.scans[TRUTH].voxels
    is_mask = volume.scans[TRUTH].is_mask
    error = result != truth if is_mask else np.abs(np.subtract(result, truth, dtype=np.float32))
    return error if volume.valid_mask is None else error * volume.valid_mask


def iterate_views(volume: Case, colours: Mapping[int, Colour], truth_is_ct: bool) -> Iterator[View]:
    """The slice with most error in each plane. A CT's own plane is shown in every window that suits it."""
    truth, error = volume.scans[TRUTH], compute_error_map(volume)
    # With no error to show, show where the truth has most.
    interest = truth.with_data(error.reshape(truth.data.shape) if error.any() else truth.data != 0)
    scans = {role: fill_padding(volume.scans[role]) for role in _TITLES if role in volume.scans}
    cts = _find_ct_roles(scans, truth_is_ct)
    if (
        volume.coverage_mask is not None and not truth.is_mask
    ):  # resampling repeats a scan's edge outside its field of view
        scans |= {
            role: clear_outside(scans[role], volume.coverage_mask) for role in {RESULT, BASELINE} & {*scans}
        }
    windowed = IMAGE if truth.is_mask else TRUTH
    planes = list(iterate_planes(volume.grid))
    windows: list[Window] = []
    for axis in planes:
        totals, mask_stack = (
            to_stack(interest, axis)[0].sum(axis=(1, 2, 3)),
            volume.stack_mask(volume.valid_mask, axis),
        )
        index = _choose_inner_slice(
            totals, np.ones(len(totals)) if mask_stack is None else mask_stack[0].any(axis=(1, 2, 3))
        )
        slices = {role: to_channels_last(to_stack(scan, axis)[0, index]) for role, scan in scans.items()}
        _, row_step, column_step = get_stack_spacing(volume.grid, axis)
        aspect = row_step / column_step

        if windowed in scans and not (windows and windowed in cts):
            focus = _compute_focus_mask(slices, aspect) if truth.is_mask else None
            windows = choose_windows(slices[windowed], windowed in cts, focus)
            if scans[windowed].colour and scans[windowed].storage_range == (0, 255):
                windows = [Window(0, 255)]
            windows = [window._replace(inverted=scans[windowed].inverted) for window in windows]
        if truth.is_mask:
            masks = {_TITLES[role]: values for role, values in slices.items() if role != IMAGE}
            rows = [make_mask_panels(masks, colours, (slices[IMAGE], w), aspect) for w in windows]
            rows = rows or [make_mask_panels(masks, colours, None, aspect)]
        else:
            valid_mask = None if mask_stack is None else mask_stack[0, index, 0]
            rows = [_make_image_row(scans, slices, cts, window, aspect, valid_mask) for window in windows]
        windows = windows[:1]

        slice_name = f"{axis.capitalize()} slice" if len(planes) > 1 else "Slice"
        caption = f"{slice_name} {index + 1} of {len(totals)}" if len(totals) > 1 else ""
        yield from (View(caption, panels, get_side_labels(volume.grid, axis)) for panels in rows)


def _find_ct_roles(scans: Mapping[str, Scan], truth_is_ct: bool) -> set[str]:
    """The roles in Hounsfield units. A CT with no air is known only by being like the truth."""
    images = {role: scan for role, scan in scans.items() if not scan.is_mask and can_be_hounsfield(scan)}
    cts = {role for role, scan in images.items() if suggest_intensity(scan).mode == "ct"}
    if TRUTH in cts or (TRUTH in images and truth_is_ct):
        medians = {role: np.median(sample_values(scan)) for role, scan in images.items()}
        cts |= {
            RESULT,
            *(role for role in images if abs(medians[role] - medians[TRUTH]) < _MAX_MEDIAN_DIFFERENCE_HU),
        }
    return cts


def _compute_focus_mask(slices: Mapping[str, np.ndarray], aspect: float) -> np.ndarray:
    focus = np.zeros(slices[TRUTH].shape, bool)
    focus[compute_crop((slices[TRUTH] != 0) | (slices[RESULT] != 0), aspect)] = True
    return focus


def _make_image_row(
    scans: Mapping[str, Scan],
    slices: Mapping[str, np.ndarray],
    cts: set[str],
    window: Window,
    aspect: float,
    valid_mask: np.ndarray | None,
) -> list[Panel]:
    """Scans in the truth's units share its window."""
    panels = []
    for role, values in slices.items():
        has_truth_units = (role in cts) == (TRUTH in cts) and (role != IMAGE or role in cts)
        separate = choose_windows(values, True)[0] if role in cts else compute_percentile_window(values)
        shown = (
            window if has_truth_units or role == RESULT else separate._replace(inverted=scans[role].inverted)
        )
        panels.append(make_image_panel(_TITLES[role], values, shown, aspect))
    return [*panels, make_error_panel(slices[RESULT], slices[TRUTH], window, aspect, valid_mask)]


def _choose_inner_slice(totals: np.ndarray, counts: np.ndarray) -> int:
    """The highest slice away from the ends of the valid ones, unless only the ends have anything."""
    used = np.flatnonzero(counts)
    margin = max(1, round(_EDGE_FRACTION * len(used)))
    inner = used[margin:-margin]
    if not inner.size or (totals.any() and not totals[inner].any()):
        inner = used
    best = inner[totals[inner] == totals[inner].max()]
    return int(best[len(best) // 2])


def iterate_planes(grid: Scan) -> Iterator[Axis]:
    """The scan's own plane, then the others, unless it is a 2-D image."""
    yield (native := choose_axis(grid))
    for axis in get_args(Axis):
        if not np.array_equal(get_stack_affine(grid, axis), get_stack_affine(grid, native)):
            yield axis


def _is_oriented(grid: Scan) -> bool:
    """Whether the file stores the patient's orientation. Otherwise the reader supplied a default affine."""
    source = grid.source
    if source.format in (Format.NIFTI, Format.ANALYZE):
        return source.header is not None and bool(source.header["sform_code"] or source.header["qform_code"])
    directions = grid.affine / [*np.linalg.norm(grid.affine[:3, :3], axis=0), 1]
    is_default = any(np.allclose(directions, default) for default in (make_image_affine(), LPS_TO_RAS))
    return source.has_orientation and (source.format is Format.DICOM or not is_default)


def get_side_labels(grid: Scan, axis: Axis) -> str:
    if not _is_oriented(grid):
        return ""
    rightwards = get_stack_affine(grid, axis)[:3, 2]
    world = int(np.abs(rightwards).argmax())
    return ("LR", "PA", "IS")[world][:: 1 if rightwards[world] > 0 else -1]
