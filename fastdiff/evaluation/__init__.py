"""Scores of results against the ground truth, and previews of both. Imports neither a model nor torch."""

from fastdiff.evaluation.drawing import save_comparison
from fastdiff.evaluation.evaluator import evaluate
from fastdiff.evaluation.metrics import psnr, seam_ratio, ssim, texture_distance, to_unit_range
from fastdiff.evaluation.overlap import dice, hd95, iou
from fastdiff.evaluation.results import Evaluation

__all__ = [
    "Evaluation",
    "dice",
    "evaluate",
    "hd95",
    "iou",
    "psnr",
    "save_comparison",
    "seam_ratio",
    "ssim",
    "texture_distance",
    "to_unit_range",
]
