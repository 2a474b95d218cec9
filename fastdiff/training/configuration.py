"""A run's configuration: the user's options, else the resumed run's, the initial model's or the recipe's."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from fastdiff.config.base import get_choice
from fastdiff.config.spec import CUSTOM_NETWORK, Network
from fastdiff.config.tasks import TaskOptions
from fastdiff.config.training import Budget, Hyperparameters, RunConfig, TrainingOptions
from fastdiff.errors import InputError
from fastdiff.inference.model import Model
from fastdiff.methods import METHODS
from fastdiff.tasks import TaskDefinition
from fastdiff.tasks.recipe import DEFAULT_RECIPE, Recipe


def _compute_weight_digest(model: Model) -> str:
    digest = hashlib.sha256()
    for tensor in model.net.state_dict().values():
        digest.update(tensor.contiguous().numpy().tobytes())
    return digest.hexdigest()[:12]


def _choose_network(recipe: Recipe, options: TrainingOptions, device: torch.device) -> tuple[str, Network]:
    """Its name, and the network."""
    size = options.size or recipe.choose_size(
        device, Budget(minutes=options.minutes, iterations=options.iterations)
    )
    shape = get_choice("size", size, recipe.sizes)
    name = options.network or (None if options.size else recipe.network) or "unet"
    if name != CUSTOM_NETWORK:
        get_choice("network", name, dict.fromkeys(("unet", *recipe.library_networks)))
    elif options.size:
        raise InputError(f"size: expected none with a custom network, got {options.size!r}")
    return (size, shape) if name == "unet" else (name, name)


def _override_hyperparameters(defaults: Hyperparameters, options: TrainingOptions) -> Hyperparameters:
    rate = options.learning_rate or defaults.adam_rate
    return defaults.replace(
        batch_size=options.batch_size or defaults.batch_size,
        crop=options.crop or defaults.crop,
        adam_rate=rate,
        muon_rate=defaults.muon_rate * (rate / defaults.adam_rate),
    )


def resolve_config(
    definition: TaskDefinition,
    options: TrainingOptions,
    task_options: TaskOptions,
    device: torch.device,
    initial: Model | None,
    stored: RunConfig | None,
) -> RunConfig:
    recipe_name = options.recipe or (
        initial.spec.recipe if initial and initial.spec.task == definition.name else DEFAULT_RECIPE
    )
    recipe = definition.get_recipe(recipe_name)
    size, network = _choose_network(recipe, options, device)
    is_network_requested = bool(options.size or options.network)
    step_count = recipe.level_count if options.steps is None else options.steps
    levels = METHODS[recipe.method.name].create_levels(step_count, options.schedule or recipe.schedule)
    budget = Budget(minutes=options.minutes, iterations=options.iterations)
    config = RunConfig(
        task=definition.name,
        recipe=recipe_name,
        size=size,
        network=network,
        method=recipe.method.replace(levels=levels),
        context=recipe.choose_context(network),
        align=recipe.align,
        hyperparameters=recipe.choose_hyperparameters(initial.spec.network if initial else network, device),
        budget=budget if options.minutes or options.iterations else recipe.budget,
        seed=options.seed,
        task_options=task_options.model_dump(
            mode="json", include=set(task_options.training_fields), exclude_defaults=True
        ),
    )
    if initial:
        spec = initial.spec
        if (config.task, config.recipe) != (spec.task, spec.recipe) or (
            is_network_requested and size != spec.size
        ):
            raise InputError(
                f"init: this model is for {spec.task}, with recipe {spec.recipe} and network {spec.size}; "
                "expected the same in this run"
            )
        config = config.replace(
            initial_model=_compute_weight_digest(initial),
            size=spec.size,
            network=spec.network,
            method=spec.method.replace(levels=levels if options.steps or options.schedule else spec.levels),
            intensity=tuple(channel.intensity for channel in spec.layout.channels),
            axis=spec.task_config.axis,
        )
    if stored and (stored.task, stored.recipe) == (config.task, config.recipe):
        kept = ["context", "align", "hyperparameters", "intensity", "axis", "validation_indices", "plan"]
        kept += ["size", "network"] if not is_network_requested or size == stored.size else []
        method = stored.method.replace(levels=config.method.levels)
        config = config.replace(method=method, **{name: getattr(stored, name) for name in kept})
    return config.replace(
        hyperparameters=_override_hyperparameters(config.hyperparameters, options),
        align=options.align or config.align,
        axis=options.axis or config.axis,
    )


def _flatten_fields(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        yield from _flatten_fields(value) if isinstance(value, dict) else [(name, value)]


def list_differences(requested: RunConfig, stored: RunConfig) -> list[str]:
    """The settings in which a request to resume differs from its run. The data is compared separately."""
    requested = requested.replace(intensity=requested.intensity[: len(stored.intensity)])
    excluded = {"plan", "data_digest", "network"}
    new, old = (dict(_flatten_fields(config.model_dump(exclude=excluded))) for config in (requested, stored))
    return [
        f"{name.replace('_', ' ')} {old.get(name)}, not {new.get(name)}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]
