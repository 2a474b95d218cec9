"""From collections of scans to a dataset, and to the specification of the model that will learn from it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastdiff.config.layout import Channel, Layout
from fastdiff.config.spec import CUSTOM_NETWORK, ModelSpec
from fastdiff.config.tasks import TaskConfig, TaskOptions
from fastdiff.config.training import RunConfig, TrainingOptions
from fastdiff.errors import InputError, raise_all
from fastdiff.inference.input_checks import create_fingerprint
from fastdiff.methods import METHODS, create_method
from fastdiff.scans import Intensity
from fastdiff.scans.case import REGION
from fastdiff.scans.pairing import ScanCollection, collect_cases
from fastdiff.scans.regions import is_body
from fastdiff.scans.transforms import TransformCache
from fastdiff.tasks import TASKS, Task
from fastdiff.tasks.parts.loader import Split
from fastdiff.tasks.parts.roles import COARSE, TARGET
from fastdiff.training.data.cache import CachedVolume, VolumeCache
from fastdiff.training.data.cases import CaseReader
from fastdiff.training.data.crops import Cropper
from fastdiff.training.data.dataset import Dataset
from fastdiff.training.data.references import match_windows
from fastdiff.training.data.split import find_case_indices, split_by_cases, split_cases

_STATISTICS_PIXELS, _STATISTICS_SIDE = 32 * 256 * 256, 512
_logger = logging.getLogger(__name__)


class PreparedRun(NamedTuple):
    spec: ModelSpec
    task: Task
    dataset: Dataset
    config: RunConfig  # with what the data determined
    held_out: str  # a description


def _parse_rules(options: TrainingOptions, reader: CaseReader) -> list[Intensity]:
    """The requested intensity rule of each image role, if any."""
    roles = reader.image_roles
    rules = [*map(Intensity.parse, options.intensity.split(","))] if options.intensity else []
    if len(rules) not in (0, 1, len(roles)):
        raise InputError(
            f"intensity: expected one rule, or one for each of the {len(roles)} image datasets; "
            f"got {len(rules)}"
        )
    rules *= len(roles) if len(rules) == 1 else 1
    for group in reader.loader.group_by_units(roles) if rules else ():
        if len({rules[roles.index(role)] for role in group}) > 1:
            raise InputError("intensity: this task keeps its input's units, so expected one rule")
    return rules


def _apply_rules(reader: CaseReader, rules: Sequence[Intensity]) -> list[Intensity]:
    """Set each volume's windows. Returns each image role's rule; those beyond `rules` suit the scans."""
    roles, by_role, references = reader.image_roles, dict(zip(reader.image_roles, rules, strict=False)), []
    for group in reader.loader.group_by_units(roles):
        by_role |= dict.fromkeys(group, by_role.get(group[0]) or reader.suggest_rule(group[-1]))
        references += [roles.index(group[0])] * len(group)
    for case in reader.cases:
        case.volumes[:] = [
            replace(volume, windows=tuple(by_role[roles[i]].bounds or volume.windows[i] for i in references))
            for volume in case.volumes
        ]
    return [by_role[role] for role in roles]


def _split_volumes(
    reader: CaseReader, options: TrainingOptions, config: RunConfig
) -> tuple[Split[CachedVolume], tuple[int, ...] | None]:
    """The split, and the indices of any cases that the user held out."""
    cases, names, indices = reader.cases, options.validation_cases, config.validation_indices
    if names:
        indices = find_case_indices(
            cases, [x.strip() for x in (names.split(",") if isinstance(names, str) else names)]
        )
    if not indices:
        volumes = [volume for case in cases for volume in case.volumes]
        return reader.loader.split(volumes, lambda: split_cases(cases, reader.loader.min_slice_count)), None
    if indices[-1] >= len(cases):
        raise InputError("cannot resume, as the run was started with other scans")
    return split_by_cases(cases, indices), indices


def _inherit_scaling(layout: Layout, initial: Layout) -> Layout:
    """Weights only mean something with the scaling and the context that they were trained under."""

    def merge_channels(old: Channel, new: Channel) -> Channel:
        return old.replace(intensity=new.intensity, fingerprint=new.fingerprint, reference=new.reference)

    return layout.replace(
        inputs=tuple(map(merge_channels, initial.inputs, layout.inputs)),
        target=merge_channels(initial.target, layout.target) if initial.target and layout.target else None,
        context=initial.context,
    )


def _read_cases(
    reader: CaseReader, datasets: Mapping[str, ScanCollection], options: TrainingOptions, config: RunConfig
) -> None:
    is_body_only = is_body(datasets.get(REGION))
    collections = {role: scans for role, scans in datasets.items() if role != REGION or not is_body_only}
    cases, reader.errors, notes = collect_cases(
        collections, reader.loader.stacks_images, options.skip_unpaired
    )
    for note in notes:
        _logger.info(note)
    reader.read(cases, config.align, is_body_only)


def prepare_run(
    config: RunConfig,
    options: TrainingOptions,
    task_options: TaskOptions,
    datasets: Mapping[str, ScanCollection],
    initial: ModelSpec | None,
    cache: VolumeCache,
    transforms: TransformCache,
) -> PreparedRun:
    """Read every case, and report all errors at once. `initial` describes the weights to continue from."""
    definition = TASKS[config.task]
    recipe, loader = definition.get_recipe(config.recipe), definition.create_loader(task_options)
    channel_counts = [channel.channel_count for channel in initial.layout.channels] if initial else []
    reader = CaseReader(
        loader, [*datasets], cache, config.axis, channel_counts, config.context.positions, transforms
    )
    if initial and (count := len(initial.layout.inputs)) != len(reader.input_roles):
        raise InputError(f"inputs: the initial model was trained on {count}, got {len(reader.input_roles)}")
    requested_rules = _parse_rules(options, reader)
    _read_cases(reader, datasets, options, config)
    labels = reader.resolve_labels(initial.layout.labels if initial else ())
    rules = _apply_rules(reader, requested_rules or [*map(Intensity.parse, config.intensity)])
    raise_all(reader.errors)
    is_matched = recipe.matches_histograms and config.method.name == recipe.method.name  # not in an older run
    if initial:
        is_matched = any(channel.reference for channel in initial.layout.channels)
    references = match_windows(reader, rules) if is_matched else {}

    pixel_size = loader.choose_pixel_size(
        [volume.spacing for case in reader.cases for volume in case.volumes]
    )
    for case in reader.cases:
        case.volumes[:] = [reader.resample_volume(case.name, volume, pixel_size) for volume in case.volumes]
    (training, validation, held_out), validation_indices = _split_volumes(reader, options, config)

    channels = [
        Channel(
            intensity=str(rule),
            channel_count=reader.channel_counts[role],  # type: ignore[arg-type]
            detail_gain=recipe.custom_detail_gain if config.network == CUSTOM_NETWORK else 1.0,
            fingerprint=create_fingerprint(role, reader.statistics[role]),
            reference=references.get(role),
        )
        for role, rule in zip(reader.image_roles, rules, strict=True)
    ]
    has_neighbours = max(volume.slice_count for volume in training) > 2
    layout = Layout(
        inputs=tuple(channels[: len(reader.input_roles)]),
        target=None if labels else channels[-1],
        labels=labels,
        core_slice_count=definition.core_slice_count,
        context=config.context if has_neighbours else config.context.replace(neighbour_distances=()),
        has_coarse=definition.has_coarse,
    )
    assert reader.axis
    task_config = definition.config_type(
        layout=layout,
        axis=reader.axis,
        pixel_size=pixel_size,
        joint_histograms=np.mean(reader.joint_histograms, 0).round(4).tolist()
        if reader.joint_histograms
        else (),
        **recipe.task_settings,
    )
    sides = np.quantile([(volume.height, volume.width) for volume in training], 0.5, 0, method="higher")

    def build_dataset(task_config: TaskConfig) -> tuple[Task, Dataset]:
        task = definition.build(task_config, task_options)
        cropper = Cropper(
            task.examples, reader.channel_counts.get(TARGET, int(TARGET in datasets)), COARSE in datasets
        )
        size = task.examples.adjust_crop_size(*np.minimum(sides, config.hyperparameters.crop).tolist())
        return task, Dataset(cache, cropper, training, validation, size)

    examples = build_dataset(task_config)[0].examples
    task_config = examples.fit_range([volume.windows for volume in training], reader.target_minimum)
    if recipe.standardises:
        task, dataset = build_dataset(task_config)
        crops = dataset.sample_crops(training, _STATISTICS_PIXELS, _STATISTICS_SIDE)
        task_config = task.examples.fit_scaling([crop for group in crops for crop in group])
    if initial:
        task_config = task_config.replace(layout=_inherit_scaling(task_config.layout, initial.layout))
    task, dataset = build_dataset(task_config)

    method = METHODS[config.method.name].adapt_to_crop(config.method, min(dataset.crop_size))
    steps = create_method(method, task_config.layout).default_steps
    if initial:
        steps = initial.steps if initial.levels == method.levels else steps
        method = initial.method.replace(levels=method.levels)
    spec = ModelSpec(
        task=config.task,
        recipe=config.recipe,
        size=config.size,
        network=config.network,
        method=method,
        task_config=task_config,
        steps=steps,
    )
    config = config.replace(
        data_digest=cache.digest,
        intensity=tuple(channel.intensity for channel in spec.layout.channels),
        axis=reader.axis,
        validation_indices=validation_indices,
    )
    return PreparedRun(spec, task, dataset, config, held_out)
