"""From a case's sources to its checked scans, and from those to its result."""

from collections.abc import Callable, Mapping

import torch

from fastdiff.config.base import validate_options
from fastdiff.config.prediction import PredictionOptions
from fastdiff.config.spec import ModelSpec
from fastdiff.config.tasks import TaskOptions
from fastdiff.errors import InputError, is_out_of_memory
from fastdiff.inference.input_checks import check_contrast, check_order, check_scan
from fastdiff.inference.postprocessing import clean_mask
from fastdiff.inference.runner import DeviceRunner, NonFiniteResultError
from fastdiff.inference.sampler import ModelSampler
from fastdiff.scans.case import Case
from fastdiff.scans.pairing import Sources
from fastdiff.tasks import TASKS, TaskDefinition, validate_task_options
from fastdiff.tasks.parts.reconstructor import Reconstruction
from fastdiff.tasks.parts.slices import to_image_stack

ResultCallback = Callable[[str, Case, Reconstruction], None]  # gets each case's name, scans and result


def split_options(
    definition: TaskDefinition, keywords: Mapping[str, object]
) -> tuple[PredictionOptions, TaskOptions]:
    """A keyword that the task declares belongs to the task, even if every task has one of that name."""
    names = PredictionOptions.model_fields.keys() - definition.options_type.model_fields.keys()
    return (
        validate_options(PredictionOptions, {name: x for name, x in keywords.items() if name in names}),
        validate_task_options(definition, {name: x for name, x in keywords.items() if name not in names}),
    )


class Predictor:
    def __init__(
        self, spec: ModelSpec, sampler: ModelSampler, options: PredictionOptions, task_options: TaskOptions
    ) -> None:
        self.sampler, self.options, self.task_options = sampler, options, task_options
        self.reconstructor = TASKS[spec.task].build(spec.task_config, task_options).reconstructor
        self._config = spec.task_config
        self._cleanup = None if options.strength == 0 else spec.calibration.cleanup  # 0: the mask as it is

    def load_case(self, sources: Sources) -> Case:
        """A case on one grid, checked against what the model was trained on."""
        config, case = self._config, self.reconstructor.load(sources, self.options.align)
        scans, channels = [case.scans[role] for role in self.reconstructor.input_roles], config.layout.inputs
        stacks = [
            to_image_stack(scan, config.axis, c.channel_count)
            for scan, c in zip(scans, channels, strict=True)
        ]
        if not self.options.unchecked:
            check_order(scans, stacks, config.joint_histograms)
            for scan, channel in zip(scans, channels, strict=True):
                check_scan(scan, config.axis, channel.intensity, channel.fingerprint)
            for role, scan, stack, channel in zip(
                self.reconstructor.input_roles, scans, stacks, channels, strict=True
            ):
                if channel.reference and (note := check_contrast(scan.label, stack[0], channel.reference)):
                    case.notes.append(f"{role} {note}")
        if self._cleanup and stacks[0].shape[1] < self._cleanup.min_slices:
            case.notes.append(
                f"it has under {self._cleanup.min_slices} slices, so small components were kept"
            )
        return case

    def predict_case(self, case: Case, advance: Callable[[float], None]) -> Reconstruction:
        """`advance` receives each further fraction of the case that is done."""

        def reconstruct_with(sampler: ModelSampler) -> Reconstruction:
            runner = DeviceRunner(sampler, self.options, self.task_options.samples, case.grid.label, advance)
            try:
                with torch.no_grad(), sampler.plan.check_weights_once():
                    return self.reconstructor.reconstruct(case, runner)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                raise InputError(f"{case.grid.label}: does not fit the memory of {sampler.device}") from error

        try:
            result, maps = reconstruct_with(self.sampler)
        except NonFiniteResultError:
            if not self.sampler.can_overflow:
                raise
            result, maps = reconstruct_with(self.sampler.to_float32())
        if self._cleanup:
            result = clean_mask(result, self._config.axis, self._config.layout.labels, self._cleanup)
        return Reconstruction(result, maps)
