"""The types of what `evaluate` returns. Every value is finite and valid in strict JSON."""

from typing import NotRequired, TypedDict


class MaskScores(TypedDict):
    dice: float
    iou: float
    hd95: float


class CaseScores(TypedDict, total=False):
    """The first three keys for images, and the next four for masks."""

    psnr: float
    ssim: float
    mae: float
    dice: float
    iou: float
    hd95: float
    labels: dict[str, MaskScores]  # by label value or group name
    baseline: "CaseScores"


class MeanChange(TypedDict):
    """Result − baseline, with Student's 95% confidence interval if there are two or more cases."""

    mean: float
    low: float | None
    high: float | None
    cases: int


class Changes(TypedDict, total=False):
    psnr: MeanChange
    ssim: MeanChange
    mae: MeanChange
    dice: MeanChange
    iou: MeanChange
    hd95: MeanChange
    labels: dict[str, "Changes"]


class EvaluationSettings(TypedDict):
    masks: bool
    axis: str
    intensity: NotRequired[str]
    region: NotRequired[str]
    binary: NotRequired[bool]
    hd95_units: NotRequired[str]
    groups: NotRequired[dict[str, list[int]]]


class Evaluation(TypedDict):
    cases: dict[str, CaseScores]  # by case name
    mean: CaseScores
    settings: EvaluationSettings
    change: NotRequired[Changes]  # only with a baseline
    notes: list[str]  # what was resampled, skipped or not scored
