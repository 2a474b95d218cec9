"""Means over cases, the change from the baseline, and both as text for the terminal and the report."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from scipy.special import stdtrit

from fastdiff.evaluation.groups import is_label_value
from fastdiff.evaluation.loading import BASELINE

Scores = dict[str, Any]

FORMATS = {"psnr": ".2f", "ssim": ".4f", "mae": ".4g", "dice": ".4f", "iou": ".4f", "hd95": ".2f"}
CHANGE_HEADING = (
    "Mean change from the baseline, with its 95% confidence interval if there are two cases or more"
)


def _sort_labels(names: Sequence[str]) -> list[str]:
    """Label values by size, then groups by name."""
    return sorted(names, key=lambda name: (0, int(name), "") if is_label_value(name) else (1, 0, name))


def _to_columns(rows: Sequence[Scores]) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            columns[key].append(value)
    return columns


def average_scores(rows: Sequence[Scores]) -> Scores:
    """The mean of every score, nested ones too, over the rows that have it."""
    means: Scores = {}
    for key, values in _to_columns(rows).items():
        if key == "labels":
            by_label = _to_columns(values)
            means[key] = {name: average_scores(by_label[name]) for name in _sort_labels([*by_label])}
        else:
            means[key] = average_scores(values) if isinstance(values[0], dict) else fmean(values)
    return means


def _compute_mean_change(differences: Sequence[float]) -> Scores:
    """Student's 95% interval: mean ± t·s/√n. One case has none."""
    mean, count = fmean(differences), len(differences)
    if count < 2:
        return {"mean": mean, "low": None, "high": None, "cases": count}
    half = float(stdtrit(count - 1, 0.975)) * stdev(differences) / count**0.5
    return {"mean": mean, "low": mean - half, "high": mean + half, "cases": count}


def compute_changes(cases: Sequence[Scores], keys: Sequence[str]) -> Scores:
    """Result − baseline, paired by case. A label's is over the cases where both have a score for it."""

    def compare_pairs(pairs: Sequence[tuple[Scores, Scores]]) -> Scores:
        return {key: _compute_mean_change([new[key] - old[key] for new, old in pairs]) for key in keys}

    change = compare_pairs([(case, case[BASELINE]) for case in cases])
    if "labels" in cases[0]:
        both = _to_columns(
            [{name: pair for name, pair in _iterate_label_scores(case) if all(pair)} for case in cases]
        )
        change["labels"] = {name: compare_pairs(both[name]) for name in _sort_labels([*both])}
    return change


def list_compared_scores(scores: Scores) -> list[Scores]:
    """The result's scores, then the baseline's if there is one."""
    return [scores, scores[BASELINE]] if BASELINE in scores else [scores]


def _iterate_label_scores(scores: Scores) -> Iterator[tuple[str, list[Scores]]]:
    """Each label's scores on each side; empty where neither that mask nor the truth has it."""
    sides = [side.get("labels", {}) for side in list_compared_scores(scores)]
    for name in _sort_labels([*_to_columns(sides)]):
        yield name, [side.get(name, {}) for side in sides]


def _format_label(name: str) -> str:
    return f"label {name}" if is_label_value(name) else name


def list_label_rows(scores: Scores) -> list[tuple[str, list[Scores]]]:
    """Empty for a single label, whose scores are the case's."""
    rows = [(_format_label(name), sides) for name, sides in _iterate_label_scores(scores)]
    return rows if len(rows) > 1 else []


def format_cells(scores: Scores, keys: Sequence[str]) -> list[str]:
    return [format(scores[key], FORMATS[key]) if scores else "" for key in keys]


def format_change_rows(change: Scores, keys: Sequence[str]) -> Iterator[list[str]]:
    """Each is a title, a cell for each key, and the number of cases."""

    def format_change(one: Scores, style: str) -> str:
        interval = "" if one["low"] is None else f" ({one['low']:+{style}} to {one['high']:+{style}})"
        return f"{one['mean']:+{style}}{interval}"

    labels = change.get("labels", {})
    for title, part in [("all", change), *((_format_label(n), labels[n]) for n in labels if len(labels) > 1)]:
        yield [title, *(format_change(part[key], FORMATS[key]) for key in keys), str(part[keys[0]]["cases"])]
