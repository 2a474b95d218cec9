"""A trained model."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import nn

from fastdiff import ops
from fastdiff.checkpoints.store import create_model_directory
from fastdiff.config.spec import ModelSpec
from fastdiff.errors import InputError
from fastdiff.inference.predictor import Predictor, ResultCallback, split_options
from fastdiff.inference.sampler import ModelSampler
from fastdiff.methods import create_method
from fastdiff.progress import show_progress
from fastdiff.scans import Scan
from fastdiff.scans.case import Alignment, summarise_notes
from fastdiff.scans.pairing import ScanCollection, is_list
from fastdiff.tasks import TASKS
from fastdiff.tasks.parts.reconstructor import Reconstruction

Output = Scan | tuple[Scan, ...]  # the result; or the result and then each map that was requested by name
_logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    result: Scan
    uncertainty: Scan | None  # an image's standard deviation, or the probability of any foreground label


class Model:
    """`predict` works on scans, and `sampler` on normalised tensors."""

    def __init__(
        self, spec: ModelSpec, net: nn.Module, backend: str = "auto", precision: str | None = None
    ) -> None:
        self.spec, self.net, self.backend, self.requested_precision = spec, net.eval(), backend, precision
        self.plan = self._default_plan = ops.prepare(net, precision=precision, backend=backend)
        # The reduced precisions were checked at the default steps and strength alone.
        if precision is None and spec.calibration.int16 and ops.gains_by_int16(self.plan.choice):
            self._default_plan = ops.prepare(net, precision="int16", backend=backend)
        elif precision is None and spec.calibration.min_fp8_level is not None:
            self._default_plan = ops.prepare(net, backend=backend, allow_fp8=True)
        self.precision = self._default_plan.choice.precision
        self._samplers: dict[tuple[int | None, float | None], ModelSampler] = {}

    @property
    def sampler(self) -> ModelSampler:
        return self.sampler_with()

    def sampler_with(self, steps: int | None = None, strength: float | None = None) -> ModelSampler:
        """The sampler for another number of `steps`, or another `strength`."""
        if (sampler := self._samplers.get((steps, strength))) is None:
            plan = self._default_plan if steps in (None, self.spec.steps) and strength is None else self.plan
            sampler = ModelSampler(self.spec, plan, steps, strength).eval()
            self._samplers = {(steps, strength): sampler}  # another thread may replace it at once
        return sampler

    def create_predictor(self, keywords: Mapping[str, object]) -> Predictor:
        options, task_options = split_options(TASKS[self.spec.task], keywords)
        steps = options.steps
        if steps is None and task_options.samples > 1:
            steps = create_method(self.spec.method, self.spec.layout).ensemble_steps
        return Predictor(self.spec, self.sampler_with(steps, options.strength), options, task_options)

    def predict(
        self,
        *scans: ScanCollection,
        coarse: ScanCollection | None = None,
        steps: int | None = None,
        strength: float | None = None,
        samples: int = 1,
        seed: int = 0,
        batch_size: int | None = None,
        align: Alignment = "rigid",
        skip_unpaired: bool = False,
        unchecked: bool = False,
        spacing: float | None = None,
        thickness: float | None = None,
        fuse: bool = False,
        region: ScanCollection | None = None,
        sigma: float | ScanCollection | None = None,
        noise: str | None = None,
        removed: bool = False,
        noise_map: bool = False,
        task_options: Mapping[str, object] | None = None,
    ) -> Output | list[Output]:
        """Apply the model. A result has the geometry of its first input.

        Args:
            scans: For each input of training, a `Scan`, a path, a glob or a list.
            coarse: For a `refine` model, the masks to refine.
            steps: The number of network calls. By default, the best in validation.
            strength: For a `refine` model, from 0 to 1: how freely it may change a mask. For a
                single-scan `denoise` model, the fraction of the noise to remove.
            samples: The result is the mean of this many draws.
            seed: Of the sampling noise.
            batch_size: Slices in one network call. By default, it suits the device.
            align: How scans on different grids are brought to one: "exact", "header", "rigid" or
                "deformable".
            skip_unpaired: Skip the cases that a dataset lacks.
            unchecked: Accept scans that are unlike those in training.
            spacing: For a through-plane `superres` model, the distance between the new slices, in mm.
            thickness: For such a model, the thickness of the measured slices, in mm.
            fuse: For such a model, make one volume of `scans`, which are stacks of the same anatomy.
            region: For a single-scan `denoise` model, as in `fastdiff.denoise`.
            sigma: Likewise.
            noise: Likewise.
            removed: For a `denoise` model, also return the input less the result.
            noise_map: For a single-scan `denoise` model, also return the noise level.
            task_options: Further options that the model's task declares, by name.

        Returns:
            A `Scan`, or a tuple of the result and the requested maps. For a list or several cases, a list of
            those, in the first input's order.
        """
        keywords = collect_keywords(locals())
        reconstructions = self.reconstruct_cases(scans, coarse, keywords)
        return format_outputs(
            [x if samples == 1 else Reconstruction(x.result) for x in reconstructions], scans[0]
        )

    def predict_with_uncertainty(
        self,
        *scans: ScanCollection,
        coarse: ScanCollection | None = None,
        steps: int | None = None,
        strength: float | None = None,
        samples: int = 8,
        seed: int = 0,
        batch_size: int | None = None,
        align: Alignment = "rigid",
        skip_unpaired: bool = False,
        unchecked: bool = False,
        task_options: Mapping[str, object] | None = None,
    ) -> Prediction | list[Prediction]:
        """`predict`, with the same parameters, and a map of the standard deviation or of the probability."""
        keywords = collect_keywords(locals())
        outputs = [
            Prediction(result, next(iter(maps.values()), None))
            for result, maps in self.reconstruct_cases(scans, coarse, keywords)
        ]
        return outputs if is_list(scans[0]) or len(outputs) > 1 else outputs[0]

    def reconstruct_cases(
        self,
        inputs: Sequence[ScanCollection],
        coarse: ScanCollection | None,
        keywords: Mapping[str, object],
        on_result: ResultCallback | None = None,
    ) -> list[Reconstruction]:
        predictor, results = self.create_predictor(keywords), []
        cases, notes = predictor.reconstructor.collect_cases(inputs, coarse, predictor.options.skip_unpaired)
        case_notes = {}
        with show_progress("Predicting", len(cases)) as advance:
            for name, sources in cases.items():
                results.append(predictor.predict_case(case := predictor.load_case(sources), advance))
                case_notes[name] = case.notes
                if on_result:
                    on_result(name, case, results[-1])
        for note in notes + summarise_notes(case_notes):
            _logger.info(note)
        return results

    def save(self, directory: str | Path) -> None:
        create_model_directory(Path(directory), self.spec, self.net.state_dict())


def format_outputs(
    reconstructions: Sequence[Reconstruction], first_input: ScanCollection
) -> Output | list[Output]:
    outputs: list[Output] = [(result, *maps.values()) if maps else result for result, maps in reconstructions]
    return outputs if is_list(first_input) or len(outputs) > 1 else outputs[0]


def collect_keywords(arguments: Mapping[str, object]) -> dict[str, object]:
    """The options among a function's `arguments`, with `task_options` merged in. None and False are unset."""
    excluded = "self", "scans", "coarse", "task_options"
    keywords = {
        name: x for name, x in arguments.items() if name not in excluded and x is not None and x is not False
    }
    if not isinstance(task_options := arguments.get("task_options") or {}, Mapping):
        raise InputError(f"task_options: expected a mapping, got {type(task_options).__name__}")
    return keywords | dict(task_options)
