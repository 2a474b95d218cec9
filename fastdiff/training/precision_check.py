"""Finding which reduced precisions cost a model nothing on its validation slices, at its default steps."""

import copy
from collections.abc import Iterable, Iterator

from fastdiff import ops
from fastdiff.config.spec import ModelSpec
from fastdiff.inference.model import Model
from fastdiff.ops import extension
from fastdiff.training.validation import Validation

_MAX_PSNR_LOSS = {"int16": 0.01, "fp8": 0.05}  # dB
_MAX_LOSS = 0.001  # of SSIM or Dice


def _select_first_passing(reference: Model, candidates: Iterable[Model], validation: Validation) -> ModelSpec:
    expected = validation.compute_metrics(reference)
    for candidate in candidates:
        limits, scores = (
            {"PSNR": _MAX_PSNR_LOSS[str(candidate.precision)]},
            validation.compute_metrics(candidate),
        )
        if all(scores[name] >= score - limits.get(name, _MAX_LOSS) for name, score in expected.items()):
            return candidate.spec
    return reference.spec


def _iterate_fp8_candidates(model: Model) -> Iterator[Model]:
    """The errors of the final steps go straight into the result, so those fall back to fp16 first."""
    levels = model.sampler.schedule.levels
    for count in sorted({0, len(levels) - 1, *(2**i for i in range((len(levels) - 1).bit_length()))}):
        yield Model(model.spec.with_calibration(min_fp8_level=levels[count]), model.net, model.backend, "fp8")


def check_precisions(model: Model, validation: Validation) -> ModelSpec:
    """The specification with the outcome for fp8, where that is the fastest plan, and for int16."""
    spec, net, backend = (
        model.spec.with_calibration(int16=False, min_fp8_level=None),
        model.net,
        model.backend,
    )
    if validation.method.is_ancestral or not model.sampler.call_count or not ops.get_network_spec(net):
        return spec
    if not spec.layout.labels and ops.prepare(net, backend=backend, allow_fp8=True).choice.precision == "fp8":
        reference = Model(spec, net, backend)
        spec = _select_first_passing(reference, _iterate_fp8_candidates(reference), validation)
    if extension.MODULE is None:
        return spec
    if model.plan.device.type != "cpu":
        if spec.steps > 1:  # a CPU could take longer over these than the GPU took to train
            return spec
        net = copy.deepcopy(net).cpu()
    elif backend not in ("auto", "native"):
        return spec
    candidate = Model(spec.with_calibration(int16=True), net, precision="int16")
    return _select_first_passing(Model(spec, net, precision="fp32"), [candidate], validation)
