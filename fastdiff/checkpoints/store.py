"""A model's directory: its specification, its weights and a model card."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastdiff.checkpoints.migration import FORMAT, UNTRAINED_FIELDS, migrate_model
from fastdiff.checkpoints.model_card import format_model_card
from fastdiff.checkpoints.networks import NetworkFactory, build_network
from fastdiff.checkpoints.serialisation import (
    compute_checksum,
    read_json,
    read_tensors,
    wrap_damage_errors,
    write_json,
    write_tensors,
)
from fastdiff.config.base import get_choice
from fastdiff.config.spec import ModelSpec
from fastdiff.errors import InputError
from fastdiff.files import reject_existing, stage_output
from fastdiff.methods import create_method
from fastdiff.nets import UNetShape
from fastdiff.tasks import TASKS

SPEC_FILE, WEIGHTS_FILE, MODEL_CARD_FILE = "model.json", "model.safetensors", "README.md"


def _compute_settings_checksum(fields: Mapping[str, Any]) -> str:
    """Ties weights to the settings that they were trained under."""
    return compute_checksum(
        {}, {name: value for name, value in fields.items() if name not in UNTRAINED_FIELDS}
    )


def write_model(directory: Path, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
    """The specification is written last, so a directory that has one is complete."""
    fields = spec.model_dump(mode="json")
    write_tensors(
        directory / WEIGHTS_FILE, weights, {f"settings {FORMAT}": _compute_settings_checksum(fields)}
    )
    with stage_output(directory / MODEL_CARD_FILE) as staging_path:
        staging_path.write_text(format_model_card(spec), "utf-8")
    write_json(directory / SPEC_FILE, fields)


def create_model_directory(directory: Path, spec: ModelSpec, weights: Mapping[str, Tensor]) -> None:
    directory = directory.expanduser()
    reject_existing(directory)
    with stage_output(directory) as staging_path:
        write_model(staging_path, spec, weights)


def _parse_spec(fields: dict[str, Any]) -> ModelSpec:
    """Raises a ValueError for any setting that training could not have given."""
    definition = get_choice("task", fields["task"], TASKS)
    # The task's section is of the type that its definition names; the rest is validated by the base class.
    section = definition.config_type.model_validate_json(json.dumps(fields["task_config"]), strict=True)
    shared = section.model_dump(mode="json", include={"layout", "axis"})
    spec = ModelSpec.model_validate_json(json.dumps(fields | {"task_config": shared}), strict=True)
    definition.get_recipe(spec.recipe)
    create_method(spec.method, spec.layout).check_levels()
    return spec.replace(task_config=section)


def read_spec(directory: Path) -> ModelSpec:
    fields = read_json(directory / SPEC_FILE)
    with wrap_damage_errors(directory / SPEC_FILE):
        return _parse_spec(migrate_model(fields))


def read_weights(directory: Path) -> dict[str, Tensor]:
    fields, (weights, metadata) = read_json(directory / SPEC_FILE), read_tensors(directory / WEIGHTS_FILE)
    if metadata.get(f"settings {fields['format']}") not in (None, _compute_settings_checksum(fields)):
        raise InputError(f"{directory / SPEC_FILE}: has been edited, or belongs to other weights")
    return weights


def read_model(directory: Path, factory: NetworkFactory | None = None) -> tuple[ModelSpec, nn.Module]:
    """The network is on the CPU."""
    spec, weights = read_spec(directory), read_weights(directory)
    # On the meta device, no weight is allocated and drawn only to be replaced.
    is_unet = isinstance(spec.network, UNetShape)
    with torch.random.fork_rng(devices=[]), torch.device("meta" if is_unet else "cpu"):
        net = build_network(spec, factory)
    dtypes = {name: tensor.dtype for name, tensor in net.state_dict().items()}
    try:
        net.load_state_dict(
            {name: x.to(dtypes.get(name, x.dtype)) for name, x in weights.items()}, assign=is_unet
        )
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{directory / WEIGHTS_FILE}: does not fit the network: {cause}") from error
    return spec, net
