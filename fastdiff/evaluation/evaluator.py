"""Scoring a collection of results against their ground truth."""

from collections.abc import Collection, Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, cast, get_args

import numpy as np

from fastdiff.errors import InputError, raise_all
from fastdiff.evaluation.drawing import assign_label_colours
from fastdiff.evaluation.groups import GroupsLike, parse_groups
from fastdiff.evaluation.loading import (
    BASELINE,
    BODY,
    IMAGE,
    OVERLAP,
    RESULT,
    TRUTH,
    CaseLoader,
    iterate_volumes,
)
from fastdiff.evaluation.report import check_report_path, write_report
from fastdiff.evaluation.results import Evaluation
from fastdiff.evaluation.scorers import ImageScorer, MaskScorer
from fastdiff.evaluation.summary import Scores, average_scores, compute_changes
from fastdiff.evaluation.views import View, compute_error_map, iterate_views
from fastdiff.scans import Axis, Intensity, Scan, choose_axis
from fastdiff.scans.alignment import REGION
from fastdiff.scans.case import Case, summarise_notes
from fastdiff.scans.pairing import ScanCollection, Sources, collect_cases, pair_cases
from fastdiff.scans.transforms import use_transform_cache

EvaluationAlignment = Literal["exact", "header", "rigid", "deformable"]


def evaluate(
    predicted: ScanCollection,
    truth: ScanCollection,
    *,
    masks: bool = False,
    baseline: ScanCollection | None = None,
    intensity: Intensity | str | None = None,
    axis: Axis | None = None,
    align: EvaluationAlignment = "header",
    region: ScanCollection | None = None,
    skip_unpaired: bool = False,
    label: GroupsLike | None = None,
    image: ScanCollection | None = None,
    report: str | Path | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Score results against the ground truth, with one case in memory at a time.

    Args:
        predicted: The results: a file, a directory, a glob, a `Scan`, or a list of files and `Scan`s.
        truth: The ground truth, in any of those forms. Cases pair by name.
        masks: Score label maps by Dice, IoU and HD95, instead of images by PSNR, SSIM and MAE.
        baseline: Further scans to score alike, usually the model's input. Adds the mean change from them.
        intensity: The range of PSNR and SSIM: "ct", "relative", "shared" or "LO:HI". Default: by the truth.
        axis: The plane of the scored slices: "axial", "coronal" or "sagittal". Default: the truth's own.
        align: For a result on another grid: "exact" rejects it, "header" resamples it, and "rigid" also
            registers it. "deformable" registers the truth to `image`, and never to a result.
        region: Masks whose nonzero voxels are scored; "body", for the body in a CT; "overlap", for only
            the voxels that the results have; or "body,overlap".
        skip_unpaired: Skip a case that one of the collections lacks, instead of raising an error.
        label: Labels to score as one structure too: "NAME=1,4", a list of those, or {"NAME": [1, 4]}.
        image: The scans that the results were predicted from. The report draws masks over them.
        report: An HTML file to write, with the scores and previews of the worst cases.
        overwrite: Replace an existing `report`.

    Returns:
        The scores by case, their mean, the settings that were used, and notes.

    Raises:
        InputError: An argument or a scan is invalid, or an image result lacks part of its truth.

    Example:
        >>> evaluate("results/", "full/", baseline="low/")["change"]["psnr"]["mean"]
    """
    _validate_options(axis, align, masks=masks, skip_unpaired=skip_unpaired, overwrite=overwrite)
    if masks and intensity is not None:
        raise InputError(f"intensity: expected none for masks, whose values are labels; got {intensity}")
    if masks and align in ("rigid", "deformable"):
        raise InputError("align: masks cannot be registered, as that would hide their errors; use header")
    if (is_deformable := align == "deformable") and image is None:
        raise InputError(
            "align: deformable needs --image, as deforming the truth onto a result would hide its errors"
        )
    if (groups := parse_groups(label)) and not masks:
        raise InputError("label: only masks have labels; add --masks")
    scorer = MaskScorer(groups) if masks else ImageScorer(intensity)
    loader = CaseLoader(masks, align, _parse_named_regions(region))
    report_path = None if report is None else check_report_path(report, overwrite)

    optional = {
        BASELINE: baseline,
        REGION: None if loader.named_regions else region,
        IMAGE: image if is_deformable else None,
    }
    collections = {RESULT: predicted, TRUTH: truth} | {
        role: x for role, x in optional.items() if x is not None
    }
    sources, errors, pairing_notes = collect_cases(collections, False, skip_unpaired)
    images, missing = ({}, []) if image is None else _pair_images(predicted, image, sources)
    if skip_unpaired:
        pairing_notes += missing
    else:
        errors += [f"{line} (--skip-unpaired goes on without one)" for line in missing]
    if image is not None and report is None and not is_deformable:
        pairing_notes.append("The images are drawn only in a report; add --report FILE.html.")

    def iterate_case_views(name: str) -> Iterator[View]:
        case = loader.load(sources[name])
        volumes = ((index, scorer.make_comparable(volume)) for index, volume in iterate_volumes(case))
        index, worst = max(volumes, key=lambda entry: compute_error_map(entry[1]).sum())
        if name in images:
            worst = loader.with_image(worst, index, images[name])
        colours = assign_label_colours(scorer.labels if isinstance(scorer, MaskScorer) else ())
        prefix = f"Volume {index + 1} has the most error. " if case.grid.voxels.shape[3] > 1 else ""
        for view in iterate_views(worst, colours, summary["settings"].get("intensity") == "ct"):
            yield view._replace(caption=prefix + view.caption)

    # A case is loaded again if the intensity rule changes, and for the report; it is registered only once.
    with use_transform_cache({}):
        summary = _score_cases(sources, loader, scorer, axis, errors)
        if region is not None:
            summary["settings"]["region"] = ",".join(sorted(loader.named_regions)) or "masks"
        if baseline is not None:
            summary["change"] = compute_changes(list(summary["cases"].values()), scorer.keys)
        if report_path is not None:  # without the pairing notes, which hold paths
            write_report(report_path, summary, scorer.keys, iterate_case_views)
    return cast(Evaluation, summary | {"notes": pairing_notes + summary["notes"]})


def _validate_options(axis: object, align: object, **flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, Integral | np.bool_ | None):
            raise InputError(f"{name}: expected True or False, got {type(flag).__name__}")
    if align not in get_args(EvaluationAlignment):
        raise InputError(f"align: expected one of {', '.join(get_args(EvaluationAlignment))}; got {align!r}")
    if axis is not None and axis not in get_args(Axis):
        raise InputError(f"axis: expected one of {', '.join(get_args(Axis))}; got {axis!r}")


def _parse_named_regions(region: object) -> frozenset[str]:
    """Empty if `region` is a collection of masks."""
    words = frozenset(region.replace(" ", "").split(",") if isinstance(region, str) else ())
    return words if words <= {BODY, OVERLAP} else frozenset()


def _pair_images(
    predicted: ScanCollection, image: ScanCollection, names: Collection[str]
) -> tuple[dict[str, Path | Scan], list[str]]:
    """Each case's image, and a message for each case without one."""
    images = {name: case[IMAGE] for name, case in pair_cases({RESULT: predicted, IMAGE: image})[0].items()}
    return images, [
        f"image: case {name!r} has no scan to be drawn over" for name in names if name not in images
    ]


def _score_cases(
    sources: dict[str, Sources],
    loader: CaseLoader,
    scorer: ImageScorer | MaskScorer,
    axis: Axis | None,
    errors: list[str],
) -> dict[str, Any]:
    axes: set[Axis] = set()

    def score_case(case: Case) -> Scores:
        axes.add(slice_axis := axis or choose_axis(case.grid))
        by_volume = [scorer.score(volume, slice_axis) for _, volume in iterate_volumes(case)]
        by_role = {role: average_scores([scores[role] for scores in by_volume]) for role in by_volume[0]}
        return by_role.pop(RESULT) | by_role

    cases, rules, notes = {}, {}, {}
    for name in sources:
        try:
            case = loader.load(sources[name])
        except InputError as error:
            errors.append(str(error))
            continue
        if not errors:  # after the first error, the remaining cases are only validated
            scorer.update_rule(case)
            cases[name], rules[name], notes[name] = score_case(case), scorer.rule, case.notes
        del case
    raise_all(errors or scorer.list_errors())
    cases |= {name: score_case(loader.load(sources[name])) for name in sources if rules[name] != scorer.rule}
    return {
        "cases": cases,
        "mean": average_scores(list(cases.values())),
        "settings": scorer.get_settings() | {"axis": " or ".join(sorted(axes))},
        "notes": summarise_notes(notes) + scorer.list_notes(),
    }
