"""Models and runs of earlier formats, as the current one would store them. No other file knows of them.

The values here are those of the earlier releases. They must not follow any later change of the recipes.
"""

import ast
import re
from collections.abc import Mapping
from typing import Any

Fields = dict[str, Any]

FORMAT = 4
_FORMAT_3_CALIBRATION = ("error_gain", "strength", "cleanup", "least_fp8_level", "int16")
# In any format, the top-level fields of a model.json that may change after its weights are written.
UNTRAINED_FIELDS = ("format", "steps", "calibration", *_FORMAT_3_CALIBRATION)

_RENAMED_KEYS = {
    "colours": "channel_count",
    "negative_shares": "negative_fractions",
    "most_blur": "max_blur",
    "top_level_share": "top_level_fraction",
    "least_share": "min_fraction",
    "least_slices": "min_slices",
    "least_fp8_level": "min_fp8_level",
    "anchored_share": "foreground_fraction",
    "augments": "enabled",
    "exact_share": "exact_mask_fraction",
    "contrast": "contrast_std",
}


def _rename_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {_RENAMED_KEYS.get(key, key): _rename_keys(item) for key, item in value.items()}
    return [*map(_rename_keys, value)] if isinstance(value, list) else value


def _extract_fields(fields: Fields, *names: str) -> Fields:
    """Remove and return those of `names` that are present."""
    return {name: fields.pop(name) for name in names if name in fields}


# Formats 1 and 2 to format 3


def _make_shape(widths: list[int], blocks: int, groups: int, patch: int, *attention: int) -> Fields:
    return {"widths": widths, "blocks": blocks, "groups": groups, "attention": [*attention], "patch": patch}


def _get_sizes(task: str, version: int) -> dict[str, Fields]:
    tiny = _make_shape([32, 48, 64], 1, 8 if task == "translate" else 0, 2)
    if task in ("denoise", "superres"):
        tiny = _make_shape([32, 32], 1, 0, 1)
    elif (task, version) == ("refine", 1):
        tiny = _make_shape([16, 32], 1, 0, 1)
    return {
        "tiny": tiny,
        "base": _make_shape([64, 128, 256, 256], 2, 32, 2),
        "paper": _make_shape([128, 128, 256, 256, 512, 512], 2, 32, 1, 4),
    }


def _get_method_name(task: str, recipe: str) -> str:
    if recipe == "ddpm":
        return "ancestral"
    fast, paper = {
        "translate": ("standardised", "noise"),
        "segment": ("one pass", "one pass"),
        "refine": ("mask", "heat"),
    }.get(task, ("residual", "noise"))
    return fast if recipe == "fast" else paper


def _migrate_model_to_3(fields: Fields, version: int) -> Fields:
    name = _get_method_name(fields["task"], fields["recipe"])
    method = {"name": name, "levels": fields.pop("levels")}
    max_blur, exponent = fields.pop("most_blur"), fields.pop("caution", 1.0)
    if name in ("mask", "heat"):
        method["most_blur"] = max_blur
    if name == "mask":
        method["region_exponent"] = exponent
    network = fields["network"]
    # A format 2 run may have been initialised from a format 1 model.
    names = [
        n for v in (version, 1) for n, shape in _get_sizes(fields["task"], v).items() if shape == network
    ]
    return fields | {"method": method, "size": network if isinstance(network, str) else [*names, "custom"][0]}


def _migrate_run_to_3(fields: Fields, version: int) -> Fields:
    task, recipe, name = fields["task"], fields["recipe"], fields["network"]
    method, is_custom = _get_method_name(task, recipe), name.startswith("UNetShape(")
    network = _get_sizes(task, version).get(name, name)
    if is_custom:
        network = {key: ast.literal_eval(text) for key, text in re.findall(r"(\w+)=(\(.*?\)|\d+)", name)}
    tuning = _extract_fields(
        fields,
        "batch_size",
        "crop",
        "adam_rate",
        "muon_rate",
        "weight_decay",
        "average_decay",
        "exact_share",
        "contrast",
    )
    return _extract_fields(fields, "data", "seed", "budget", "task", "recipe", "axis", "levels") | {
        "initial_model": fields["initial model"],
        "method": method,
        "network": network,
        "size": "custom" if is_custom else name,
        "intensity": fields["intensity"].split(", "),
        "align": "exact",
        "tuning": tuning
        | {"augments": recipe == "fast", "anchored_share": 0.0 if method == "noise" else 0.7},
    }


# Format 3 to format 4


def _make_context(has_neighbours: bool, far_distance: int, has_positions: bool) -> Fields:
    distances = [1, far_distance][: 1 + bool(far_distance)] if has_neighbours else []
    return {"neighbour_distances": distances, "positions": has_positions}


def _migrate_model_to_4(fields: Fields) -> Fields:
    fields = _rename_keys(fields)
    task, method = fields["task"], fields["method"]["name"]
    context = _make_context(
        fields.pop("neighbours", False), fields.pop("far_slices", 0), fields.pop("positions", False)
    )
    layout = _extract_fields(fields, "inputs", "target", "labels")
    layout |= {
        "core_slice_count": 1 + (task == "superres"),
        "context": context,
        "has_coarse": task == "refine",
    }
    section = _extract_fields(fields, "axis", "pixel_size", "slice_size", "joint_histograms") | {
        "layout": layout
    }
    image_fields = _extract_fields(fields, "target_window", "non_negative", "keeps_zero")
    if task not in ("segment", "refine"):
        section |= image_fields | {"clips": method in ("noise", "ancestral")}
    calibration = _extract_fields(fields, "error_gain", "strength", "cleanup", "min_fp8_level", "int16")
    return fields | {"task_config": section, "calibration": calibration}


def _migrate_run_to_4(fields: Fields) -> Fields:
    fields = _rename_keys(fields)
    tuning, name = fields.pop("tuning"), fields["method"]
    method = {"name": name, "levels": fields.pop("levels")}
    if name in ("residual", "standardised"):
        method |= _extract_fields(tuning, "absolute_loss", "error_head", "top_level_fraction")
    has_neighbours = fields["recipe"] == "fast" and name != "folded"
    hyperparameters = _extract_fields(
        tuning, "batch_size", "crop", "adam_rate", "muon_rate", "weight_decay", "average_decay"
    )
    hyperparameters["augmentation"] = _extract_fields(
        tuning, "enabled", "foreground_fraction", "contrast_std", "noise_range", "exact_mask_fraction"
    )
    if hyperparameters["muon_rate"]:
        hyperparameters |= {"rate_schedule": "linear", "adam_beta2": 0.99}
    fields.pop("rules", None)
    thickness = fields.pop("thickness", None)
    renamed = {"data_digest": fields.pop("data"), "validation_indices": fields.pop("validate", None)}
    return (
        fields
        | renamed
        | {
            "method": method,
            "context": _make_context(
                has_neighbours, tuning.get("far_slices", 0), tuning.get("positions", False)
            ),
            "hyperparameters": hyperparameters,
            "budget": dict(zip(("minutes", "iterations"), fields["budget"], strict=True)),
            "task_options": {"thickness": thickness} if thickness else {},
        }
    )


def migrate_model(stored: Mapping[str, Any]) -> Fields:
    """From a model.json to the fields of a `ModelSpec`."""
    fields = dict(stored)
    if (version := fields.pop("format")) < 3:
        fields = _migrate_model_to_3(fields, version)
    return _migrate_model_to_4(fields) if version < 4 else fields


def migrate_run(stored: Mapping[str, Any]) -> Fields:
    """From a run.json to the fields of a `RunConfig`."""
    fields = dict(stored)
    if (version := fields.pop("format")) < 3:
        fields = _migrate_run_to_3(fields, version)
    return _migrate_run_to_4(fields) if version < 4 else fields
