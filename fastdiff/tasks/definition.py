"""A task, and the definition from which it is built."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastdiff.config.base import get_choice
from fastdiff.config.tasks import TaskConfig, TaskOptions
from fastdiff.errors import InputError
from fastdiff.scans.pairing import ScanCollection
from fastdiff.tasks.parts.examples import ExampleSource
from fastdiff.tasks.parts.loader import CaseLoader
from fastdiff.tasks.parts.reconstructor import Reconstructor
from fastdiff.tasks.parts.roles import COARSE, TARGET, list_input_roles
from fastdiff.tasks.parts.validator import Validator
from fastdiff.tasks.recipe import Recipe


class Task(NamedTuple):
    examples: ExampleSource
    validator: Validator
    reconstructor: Reconstructor


@dataclass(frozen=True, kw_only=True)
class TaskDefinition:
    name: str  # stored with a model
    command: str  # the name that users give; tasks that share one differ in the datasets that they take
    input_counts: range = range(1, 1000)
    has_target: bool = True
    has_coarse: bool = False
    core_slice_count: int = 1
    config_type: type[TaskConfig] = TaskConfig
    options_type: type[TaskOptions] = TaskOptions
    recipes: Mapping[str, Recipe]
    create_loader: Callable[[Any], CaseLoader]  # from the options
    build: Callable[[Any, Any], Task]  # from the configuration and the options

    @property
    def usage(self) -> str:
        """How a user selects this task."""
        if self.name == self.command:
            return self.command
        return f"{self.command} with an --input and {'a' if self.has_target else 'no'} --target"

    def get_recipe(self, name: str) -> Recipe:
        return get_choice(f"recipe for {self.name}", name, self.recipes)

    def assign_roles(
        self, inputs: Sequence[ScanCollection], target: ScanCollection | None, coarse: ScanCollection | None
    ) -> dict[str, ScanCollection]:
        """The training datasets by role. A task with no input learns from its target, as if from an input."""
        if len(inputs) not in self.input_counts:
            expected = {0: "none, as it learns from the target alone", 1: "one"}.get(self.input_counts[-1])
            raise InputError(f"inputs: {self.name} expects {expected or 'one or more'}; got {len(inputs)}")
        if (target is not None) != self.has_target:
            raise InputError(f"target: {self.name} {'needs one' if self.has_target else 'takes none'}")
        if coarse is not None and not self.has_coarse:
            raise InputError(f"coarse: {self.name} takes none")
        if not inputs and target is not None:
            inputs, target = [target], None
        others = {role: scans for role, scans in ((TARGET, target), (COARSE, coarse)) if scans is not None}
        return dict(zip(list_input_roles(len(inputs)), inputs, strict=True)) | others
