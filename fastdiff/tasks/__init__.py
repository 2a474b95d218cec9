"""What is learnt from what. Each task has one file, with its options and recipes."""

from collections.abc import Mapping

from fastdiff.config.base import get_choice, validate_options
from fastdiff.config.tasks import TaskOptions
from fastdiff.errors import InputError
from fastdiff.tasks.definition import Task, TaskDefinition
from fastdiff.tasks.denoise import DENOISE
from fastdiff.tasks.paired_superres import PAIRED_SUPERRES
from fastdiff.tasks.refine import REFINE
from fastdiff.tasks.segment import SEGMENT
from fastdiff.tasks.self_denoise import SELF_DENOISE
from fastdiff.tasks.self_superres import SELF_SUPERRES
from fastdiff.tasks.slice_interpolation import SLICE_INTERPOLATION
from fastdiff.tasks.translate import TRANSLATE

TASKS: dict[str, TaskDefinition] = {
    definition.name: definition
    for definition in (
        DENOISE,
        TRANSLATE,
        SLICE_INTERPOLATION,
        SEGMENT,
        REFINE,
        SELF_DENOISE,
        SELF_SUPERRES,
        PAIRED_SUPERRES,
    )
}


def resolve_task(command: str, has_input: bool, has_target: bool) -> TaskDefinition:
    """The task that a user means by `command`, which depends on the datasets that come with it."""
    for definition in TASKS.values():
        takes_input = 0 not in definition.input_counts
        if (definition.command, takes_input, definition.has_target) == (command, has_input, has_target):
            return definition
    return get_choice("task", command, TASKS)


def validate_task_options(definition: TaskDefinition, keywords: Mapping[str, object]) -> TaskOptions:
    """The task's own options. One that belongs to another task is an error that names that task."""
    for name, value in keywords.items():
        if value is not None and name not in definition.options_type.model_fields:
            owners = [other.usage for other in TASKS.values() if name in other.options_type.model_fields]
            raise InputError(
                f"{name}: only {' or '.join(owners)} takes it" if owners else f"{name}: no such option"
            )
    return validate_options(definition.options_type, keywords)


__all__ = ["TASKS", "Task", "TaskDefinition", "resolve_task", "validate_task_options"]
