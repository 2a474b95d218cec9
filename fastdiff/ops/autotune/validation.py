"""Validation of one candidate against the reference. `runner` calls it in a child process."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from fastdiff.errors import get_first_line, is_out_of_memory
from fastdiff.ops.autotune.spec import BenchmarkResult, BenchmarkSpec, Size
from fastdiff.ops.autotune.timing import call_network, time_network
from fastdiff.ops.backends import validated_ops
from fastdiff.ops.backends.registry import DIFFUSION_OPS
from fastdiff.ops.dispatch import PRECISIONS, BackendConfig, select_op, use_backend
from fastdiff.ops.graph import GraphCache

REPEAT_COUNT = 20
_ERROR_MARGIN = 2  # the factor allowed over the reference's error in the same precision
_FLOAT32_TOLERANCES = 1e-4, 1e-3, 1e-3  # of the mean, maximum and gradient errors of a float32 candidate


class ValidationError(Exception):
    pass


def _flatten_all(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _call_per_sample(
    net: nn.Module, training: bool, inputs: tuple[Tensor, ...], config: BackendConfig
) -> list[Tensor]:
    """`call_network` for one sample at a time, so that the reference needs less memory than any candidate."""
    outputs, gradient_sums = [], list[Tensor]()
    with use_backend(config):
        for sample in zip(*(x.split(1) for x in inputs), strict=True):
            output, *gradients = call_network(net, training, *sample)
            outputs.append(output)
            gradient_sums = [*map(torch.add, gradient_sums, gradients)] if gradient_sums else gradients
    return [torch.cat(outputs), *gradient_sums]


def _measure_errors(flat: Tensor, expected: list[Tensor]) -> dict[str, float]:
    """The maximum detects a wrong border. Each weight's gradient counts equally, whatever its size."""
    actual = flat.split([x.numel() for x in expected])
    differences = [x - target.flatten() for x, target in zip(actual, expected, strict=True)]
    relative_errors = torch.stack(
        [x.norm() / target.norm().clamp(min=1e-30) for x, target in zip(differences, expected, strict=True)]
    )
    errors = {
        "mean": relative_errors[0],
        "maximum": differences[0].abs().max() / expected[0].square().mean().sqrt(),
    }
    if len(expected) > 1:
        errors["gradient"] = relative_errors[1:].square().mean().sqrt()
    return {name: float(error) for name, error in errors.items()}


def _make_inputs(spec: BenchmarkSpec, size: Size, has_uniform_level: bool) -> tuple[Tensor, ...]:
    x = torch.randn(size[0], spec.network.channel_count, *size[1:]).to(spec.device)
    return (x,) if has_uniform_level else (x, torch.randint(1000, size[:1]).float().to(spec.device))


@contextmanager
def _use_deterministic_mode() -> Iterator[None]:
    """torch's ops become deterministic, and new memory is filled with NaN, which exposes unwritten values."""
    previous_mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)


def _validate_network(
    spec: BenchmarkSpec, net: nn.Module, inputs: tuple[Tensor, ...], expected: list[Tensor]
) -> None:
    precision, size_text = spec.config.precision, "×".join(map(str, expected[0][:, 0].shape))
    tolerances = list(_FLOAT32_TOLERANCES)
    if precision != "fp32":
        config = BackendConfig("fp8_reference" if precision == "fp8" else "reference", precision)
        rounded = _flatten_all(_call_per_sample(net, spec.training, inputs, config))
        tolerances = [_ERROR_MARGIN * error for error in _measure_errors(rounded, expected).values()]

    run = partial(
        GraphCache(strict=True).run,
        lambda *tensors: _flatten_all(call_network(net, spec.training, *tensors)),
        watch=None if spec.training else net,
    )
    with use_backend(spec.config), _use_deterministic_mode():
        first = run(*inputs, capture=False)
        for (name, error), tolerance in zip(
            _measure_errors(first, expected).items(), tolerances, strict=False
        ):
            if not error <= tolerance:
                raise ValidationError(
                    f"its {name} error at {size_text} is {error:.1e}, above {tolerance:.1e}"
                )
        if not all(torch.equal(run(*inputs, capture=False), first) for _ in range(REPEAT_COUNT)):
            raise ValidationError(f"its results at {size_text} are not deterministic")
        for _ in range(2):  # the graph is captured on other values, which exposes any that it retains
            run(*(x / 2 for x in inputs))
        if not all(torch.equal(run(*inputs), first) for _ in range(2)):
            raise ValidationError(f"its graph at {size_text} differs from its eager result")


def _validate_diffusion_ops(spec: BenchmarkSpec, size: Size) -> None:
    operand = torch.empty(0, device=spec.device)
    with use_backend(spec.config), _use_deterministic_mode():
        for op in DIFFUSION_OPS:
            error = validated_ops.measure_error(
                op, select_op(op, operand), (size[0], 1, *size[1:]), spec.device
            )
            if not error <= validated_ops.TOLERANCE:
                raise ValidationError(f"its {op} error is {error:.1e}, above {validated_ops.TOLERANCE:g}")


def _validate_and_time(spec: BenchmarkSpec) -> BenchmarkResult:
    # New weights: a network about to be trained has a zero head, which would hide any error.
    net = spec.network.network_class(*spec.network.arguments)
    for weight in net.parameters():
        if weight.ndim == 1:
            weight.detach().add_(0.1 * torch.randn_like(weight))
    net.to(spec.device)
    batch, height, width = spec.size
    ragged_size = min(batch, 3), height * 7 // 10 | 1, width * 17 // 20 | 1
    for size in [spec.size] if spec.baseline else [ragged_size, spec.size]:
        inputs = _make_inputs(spec, size, has_uniform_level=size is spec.size and not spec.training)
        expected = _call_per_sample(net, spec.training, inputs, BackendConfig("reference", "fp32"))
        if not spec.baseline:
            _validate_network(spec, net, inputs, expected)
            _validate_diffusion_ops(spec, size)
    if spec.baseline:
        net = spec.baseline(net, PRECISIONS[spec.config.precision or "fp32"], spec.training)
    seconds, output = time_network(spec, net, inputs)
    error = _measure_errors(output.flatten(), expected[:1])["mean"]
    if not error < 1:
        raise ValidationError(f"its error when timed is {error:.1e}")
    return BenchmarkResult(seconds, error, has_run=True)


def benchmark_candidate(spec: BenchmarkSpec) -> BenchmarkResult:
    """Validate and time `spec.config` in this process. Any exception becomes the `failure_reason`."""
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return _validate_and_time(spec)
    except ValidationError as error:
        return BenchmarkResult(failure_reason=str(error), has_run=True)
    except Exception as error:
        reason = f"{type(error).__name__}: {get_first_line(error)}"
        return BenchmarkResult(failure_reason=reason, is_permanent=not is_out_of_memory(error))
