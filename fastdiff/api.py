"""The functions of the Python interface."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from fastdiff.checkpoints.hub import locate_model
from fastdiff.checkpoints.networks import NetworkFactory
from fastdiff.checkpoints.store import read_model
from fastdiff.config.base import validate_options
from fastdiff.config.spec import CUSTOM_NETWORK
from fastdiff.config.training import TrainingOptions
from fastdiff.errors import InputError
from fastdiff.inference.device import choose_device
from fastdiff.inference.model import Model, Output, collect_keywords
from fastdiff.scans import Axis
from fastdiff.scans.case import REGION, Alignment
from fastdiff.scans.pairing import ScanCollection, is_list, list_cases, split_channels
from fastdiff.tasks import resolve_task, validate_task_options

PathLike = str | os.PathLike[str]
Device = str | torch.device | None


def load(
    model: PathLike,
    device: Device = None,
    *,
    backend: str = "auto",
    precision: str | None = None,
    network: NetworkFactory | None = None,
) -> Model:
    """Open a model. No pickled code is run.

    Args:
        model: A model's directory, a run's, or a Hugging Face Hub id.
        device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
        backend: "auto", "native" or "torch"; on a GPU also "cudnn", "triton" or "cuda".
        precision: "fp32", "int16", "fp16", "bf16" or "fp8". By default, the fastest that passed validation.
        network: For a model that was trained with `network=make_network`, that function.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"model: expected a directory or a Hub id, got {type(model).__name__}")
    spec, net = read_model(locate_model(model if isinstance(model, str) else Path(model)), network)
    return Model(spec, net.to(choose_device(device)), backend, precision)


def _list_input_datasets(
    inputs: ScanCollection | Sequence[ScanCollection] | None,
    target: ScanCollection | None,
    stacks_images: bool,
) -> list[ScanCollection]:
    """A list has a dataset for each input, unless it lists single scans and there are several cases."""
    if not isinstance(inputs, list | tuple):
        return [] if inputs is None else [inputs]  # type: ignore[list-item]
    if len(inputs) < 2 or any(is_list(x) or len(list_cases("input", x, stacks_images)) > 1 for x in inputs):
        return list(inputs)
    is_one_case = target is not None and len(list_cases("target", target, stacks_images)) == 1
    return list(inputs) if is_one_case else [inputs]


def train(
    task: str,
    *,
    input: ScanCollection | Sequence[ScanCollection] | None = None,
    target: ScanCollection | None = None,
    out: PathLike,
    coarse: ScanCollection | None = None,
    region: ScanCollection | None = None,
    recipe: str | None = None,
    size: str | None = None,
    network: str | NetworkFactory | None = None,
    steps: int | None = None,
    schedule: str | None = None,
    intensity: str | None = None,
    axis: Axis | None = None,
    align: Alignment | None = None,
    validate: str | Sequence[str] | None = None,
    skip_unpaired: bool = False,
    minutes: float | None = None,
    iterations: int | None = None,
    batch_size: int | None = None,
    crop: int | None = None,
    learning_rate: float | None = None,
    thickness: float | None = None,
    seed: int = 0,
    resume: bool = False,
    init: PathLike | None = None,
    device: Device = None,
    backend: str = "auto",
    task_options: Mapping[str, object] | None = None,
) -> Model:
    """Train a model. A dataset is a file, a directory, a glob, a `Scan`, or a list of files and `Scan`s.

    Args:
        task: "denoise", "translate", "superres", "segment" or "refine".
        input: The dataset to learn from; for several inputs, a list of datasets.
        target: The dataset to learn. "denoise" and "superres" can do without one.
        out: The run's directory, which is also the model.
        coarse: For "refine", masks from the tool whose errors are to be learnt.
        region: Masks of the voxels that count, or "body" for a CT.
        recipe: "fast" (the default), "paper" or "ddpm".
        size: "tiny", "small", "base" or "paper". By default, it suits the device and the budget.
        network: "unet"; for masks also "unet++" or "deeplabv3+"; or a function
            `make_network(in_channels, out_channels)` that returns a torch module, `net(x, t)` or `net(x)`.
        steps: The number of diffusion levels.
        schedule: "uniform" or "non-uniform".
        intensity: "ct", "relative" or "LO:HI"; with commas, one for each dataset. By default, from the scans.
        axis: Of the slices: "axial", "coronal" or "sagittal". By default, from the voxel size.
        align: How a case's scans are brought to one grid: "exact", "header", "rigid", "deformable", or
            "auto", which deforms only the target. Default: "auto" for translate, otherwise "rigid".
        validate: The names of the cases to hold out.
        skip_unpaired: Skip the cases that a dataset lacks.
        minutes: The training time. By default 10; 1 with no target; or the paper's budget.
        iterations: Instead of `minutes`, the number of steps. On a CPU, the run then repeats to the bit.
        batch_size: Examples in a step, over all processes.
        crop: The side of a training example, in pixels.
        learning_rate: Adam's rate. Muon's keeps its ratio to it.
        thickness: For "superres" with an input, the thickness of the measured slices, in mm.
        seed: Of the initial weights and the batches.
        resume: Continue the run in `out`, or start it if it is absent.
        init: A model to fine-tune.
        device: As in `load`.
        backend: As in `load`.
        task_options: Further options that the task declares, by name.

    Returns:
        The model with the best validation score.
    """
    from fastdiff.training.launch import train_model

    factory = network if callable(network) else None
    keywords = collect_keywords(
        locals() | {"validation_cases": validate, "network": CUSTOM_NETWORK if factory else network}
    )
    if not isinstance(out, str | os.PathLike):
        raise InputError(f"out: expected the path of a directory, got {type(out).__name__}")
    has_input = bool(input) if isinstance(input, list | tuple) else input is not None
    definition = resolve_task(task, has_input, has_target=target is not None)
    options = validate_options(
        TrainingOptions, {name: keywords.get(name) for name in TrainingOptions.model_fields}
    )
    parsed_task_options = validate_task_options(definition, {"thickness": thickness, **(task_options or {})})
    inputs = _list_input_datasets(input, target, definition.create_loader(parsed_task_options).stacks_images)
    return train_model(
        definition,
        definition.assign_roles(split_channels(inputs, target=target), target, coarse)
        | ({} if region is None else {REGION: region}),
        options,
        parsed_task_options,
        out=Path(out).expanduser(),
        resume=resume,
        initial=None if init is None else load(init, "cpu", network=factory),
        device=choose_device(device),
        backend=backend,
        factory=factory,
    )


def _run_single_scan(command: str, arguments: Mapping[str, object]) -> Output | list[Output]:
    from fastdiff.training.single_scan import SingleScanRequest

    keywords: dict[str, Any] = collect_keywords(arguments)
    scan, keep, init = keywords.pop("scan", None), keywords.pop("keep", None), keywords.pop("init", None)
    settings = {
        name: keywords.pop(name) for name in ("report", "resume", "device", "backend") if name in keywords
    }
    initial = None if init is None else load(init, "cpu")
    inputs = list(scan) if keywords.get("fuse") and isinstance(scan, list | tuple) else [scan]
    return SingleScanRequest(
        command, inputs, keywords, keep=keep and Path(keep), initial=initial, **settings
    ).compute_outputs()


def denoise(
    scan: ScanCollection,
    *,
    minutes: float | None = None,
    iterations: int | None = None,
    region: ScanCollection | None = None,
    sigma: float | ScanCollection | None = None,
    noise: Literal["auto", "gaussian", "rician", "poisson"] = "auto",
    strength: float = 1.0,
    removed: bool = False,
    noise_map: bool = False,
    report: PathLike | None = None,
    keep: PathLike | None = None,
    resume: bool = False,
    init: PathLike | None = None,
    axis: Axis | None = None,
    intensity: str | None = None,
    size: str | None = None,
    batch_size: int | None = None,
    crop: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    device: Device = None,
    backend: str = "auto",
) -> Output | list[Output]:
    """Remove noise, learning from these scans alone.

    Args:
        scan: A `Scan`, a path, a glob or a list.
        minutes: The training time, for all the scans together. By default 1.
        iterations: Instead of `minutes`, the number of steps.
        region: Masks in which noise is measured and scored, or "body" for a CT. By default, the anatomy.
        sigma: The noise's standard deviation, or maps of it. By default, it is measured.
        noise: The noise's distribution. Only "rician" changes the mean, by subtracting its bias.
        strength: From 0 to 1, the fraction of the estimated noise that is removed.
        removed: Also return the input less the result.
        noise_map: Also return the noise level of each voxel.
        report: A new HTML file, for previews of the input, the result, the removed noise and its level.
        keep: A directory in which to keep the model.
        resume: Continue the run in `keep`.
        init: As in `train`.
        axis: As in `train`.
        intensity: As in `train`.
        size: As in `train`.
        batch_size: As in `train`.
        crop: As in `train`.
        learning_rate: As in `train`.
        seed: As in `train`.
        device: As in `load`.
        backend: As in `load`.

    Returns:
        A `Scan`, or a tuple of the result and then `removed` and `noise_map`, if any is requested. For a list
        or several cases, a list of those.
    """
    return _run_single_scan("denoise", locals())


def superres(
    scan: ScanCollection | Sequence[ScanCollection],
    *,
    fuse: bool = False,
    spacing: float | None = None,
    thickness: float | None = None,
    report: PathLike | None = None,
    minutes: float | None = None,
    iterations: int | None = None,
    keep: PathLike | None = None,
    resume: bool = False,
    init: PathLike | None = None,
    axis: Axis | None = None,
    intensity: str | None = None,
    size: str | None = None,
    batch_size: int | None = None,
    crop: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    device: Device = None,
    backend: str = "auto",
) -> Output | list[Output]:
    """Make thick slices thin, learning from these scans alone.

    Args:
        scan: A `Scan`, a path, a glob or a list. With `fuse`, a list that has one of those for each stack.
        fuse: Make one volume of several stacks of one contrast, on the first one's grid.
        spacing: The distance between the new slices, in mm. By default, the pixel size.
        thickness: Of the measured slices, in mm. By default the header's, else estimated.
        report: A new HTML file, for previews of each result beside cubic interpolation.
        minutes: As in `denoise`.
        iterations: As in `denoise`.
        keep: As in `denoise`.
        resume: As in `denoise`.
        init: As in `train`.
        axis: Of the slices, where several axes have equally large voxels.
        intensity: As in `train`.
        size: As in `train`.
        batch_size: As in `train`.
        crop: As in `train`.
        learning_rate: As in `train`.
        seed: As in `train`.
        device: As in `load`.
        backend: As in `load`.

    Returns:
        A `Scan`. For several cases, or a list that is not fused, a list.
    """
    return _run_single_scan("superres", locals())
