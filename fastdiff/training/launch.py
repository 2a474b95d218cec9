"""From a request to a trained model."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from torch import nn

from fastdiff import ops
from fastdiff.checkpoints.model_card import describe_model
from fastdiff.checkpoints.networks import NetworkFactory, build_network, check_factory
from fastdiff.config.spec import ModelSpec
from fastdiff.config.tasks import TaskOptions
from fastdiff.config.training import RunConfig, TrainingOptions
from fastdiff.errors import InputError, is_out_of_memory
from fastdiff.inference.model import Model
from fastdiff.methods import METHODS
from fastdiff.nets import ARCHITECTURES, UNet
from fastdiff.progress import log_to_console
from fastdiff.scans.pairing import ScanCollection
from fastdiff.tasks import TaskDefinition
from fastdiff.training.configuration import resolve_config
from fastdiff.training.data.cache import VolumeCache
from fastdiff.training.preparation import prepare_run
from fastdiff.training.processes import Processes
from fastdiff.training.run import RunDirectory
from fastdiff.training.trainer import Trainer

_STEP_SECONDS = 0.05  # an estimate for a GPU, to tell a short job from a long one
_ANNOUNCED_SETTINGS = "recipe", "network", "intensity", "axis", "pixel size", "labels"
_logger = logging.getLogger(__name__)


def initialise_network(spec: ModelSpec, seed: int, factory: NetworkFactory | None = None) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        net = build_network(spec, factory, pretrained=True)
    if isinstance(net, UNet) and METHODS[spec.method.name].has_zero_head:
        nn.init.zeros_(net.head.weight)
        nn.init.zeros_(net.head.bias)
    return net


def _prepare_plan(net: nn.Module, config: RunConfig, size: tuple[int, int, int], backend: str) -> ops.Plan:
    """A long run also validates its sampling plans now, for validation and for the finished model."""
    seconds = 60 * (config.budget.minutes or 0) + _STEP_SECONDS * (config.budget.iterations or 0)
    ops.prepare(net, backend=backend, seconds=seconds, allow_fp8=True)
    return ops.prepare(net, backend=backend, training=size, seconds=seconds, keep=config.plan)


def _check_batch_size(config: RunConfig, process_count: int) -> None:
    if (batch_size := config.hyperparameters.batch_size) % process_count:
        raise InputError(
            f"batch size: expected a multiple of the {process_count} processes, got {batch_size}"
        )
    if config.network in ARCHITECTURES and batch_size < 2 * process_count:
        raise InputError(f"batch size: {config.network}'s batch norms need 2 or more for each process")


def train_model(
    definition: TaskDefinition,
    datasets: Mapping[str, ScanCollection],
    options: TrainingOptions,
    task_options: TaskOptions,
    *,
    out: Path | None,
    resume: bool,
    initial: Model | None,
    device: torch.device,
    backend: str,
    factory: NetworkFactory | None = None,
) -> Model:
    """Train on `datasets`, by role. Without `out`, the model exists in memory alone."""
    with ops.using(backend):
        ops.check_usable(torch.zeros(1, device=device))
    with ExitStack() as stack:
        directory = stack.enter_context(closing(RunDirectory(out, resume))) if out else None
        processes = stack.enter_context(closing(Processes(device)))
        stack.enter_context(log_to_console(is_silent=processes.rank > 0))
        stored = directory.stored_config if directory else None
        if directory and stored:
            processes.run_on_rank_zero(directory.lock)
        config = resolve_config(definition, options, task_options, device, initial, stored)
        check_factory(config.network, factory)
        _check_batch_size(config, processes.size)
        if directory and stored and (stored.task, stored.recipe) != (config.task, config.recipe):
            directory.check_config(config)

        previous = (directory.stored_spec if directory else None) or (initial.spec if initial else None)
        cache = stack.enter_context(closing(VolumeCache(out)))
        transforms = directory.transforms if directory else {}
        run = prepare_run(config, options, task_options, datasets, previous, cache, transforms)
        net = (initial.net if initial else initialise_network(run.spec, config.seed, factory)).to(device)
        hyperparameters = config.hyperparameters
        plan = _prepare_plan(
            net, config, (hyperparameters.batch_size // processes.size, *run.dataset.crop_size), backend
        )
        if directory:
            processes.run_on_rank_zero(
                lambda: directory.open(run.config.replace(plan=str(plan.choice)), run.spec.layout)
            )
        settings = describe_model(run.spec)
        summary = "; ".join(f"{name} {settings[name]}" for name in _ANNOUNCED_SETTINGS if name in settings)
        _logger.info(f"Training {definition.name} on {device}: {summary}")
        _logger.info(f"Validating on {run.held_out}.")
        try:
            trainer = Trainer(run, plan, directory, processes, backend)
            spec, weights = trainer.train()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError(
                f"batches of {hyperparameters.batch_size} crops of side {hyperparameters.crop} do not fit "
                f"the memory of {device}; start a new run with a smaller --batch-size, --crop or --size"
            ) from error
    ops.release_memory()
    trainer.model.net.load_state_dict(weights)
    return Model(spec, trainer.model.net, backend)
