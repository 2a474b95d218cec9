"""A plan: the back end and precision that run a network, with its weight cache and graphs."""

import logging
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn

from fastdiff.errors import InputError, get_first_line, is_out_of_memory
from fastdiff.ops import api, devices
from fastdiff.ops.autotune import cache, candidates, runner
from fastdiff.ops.autotune.spec import BenchmarkSpec, Size, get_network_spec
from fastdiff.ops.autotune.usage import UsageMeter
from fastdiff.ops.dispatch import BackendConfig, check_names, supports_precision, use_backend, using
from fastdiff.ops.graph import GraphCache
from fastdiff.ops.weight_cache import is_capturing

VALIDATION_THRESHOLD = 120.0  # seconds of device time; about the expected duration of a validation
_log = logging.getLogger(__name__)


class _PendingValidation:
    """The candidates of a plan that have no cached result, and the device time that counts towards one."""

    def __init__(self, spec: BenchmarkSpec, configs: list[BackendConfig]) -> None:
        self.spec, self._configs, self._has_logged = spec, configs, False
        self.usage = UsageMeter(cache.get_usage_path(spec), spec.device)
        weakref.finalize(self, self.usage.save)

    def is_due(self) -> bool:
        """A training run keeps its plan, so its time counts only towards the next run's validation."""
        seconds = self.usage.get_seconds()
        if seconds >= VALIDATION_THRESHOLD and not self.spec.training:
            return True
        if not self._has_logged:
            self._has_logged = True
            _log.info(
                "`fastdiff tune MODEL` would enable the fused convolution kernels now; otherwise they are "
                f"validated after {VALIDATION_THRESHOLD:.0f} s of GPU time ({seconds:.0f} s so far)."
            )
        return False

    def select_config(self) -> BackendConfig:
        results = runner.benchmark_candidates(self.spec, self._configs)
        return (runner.rank_valid_configs(results) or self._configs)[0]


class Plan:
    """A back end and a precision, with the packed weights, level embeddings and graphs that serve them."""

    def __init__(
        self,
        net: nn.Module,
        choice: BackendConfig,
        training: bool = False,
        fallback: BackendConfig | None = None,
        validation: _PendingValidation | None = None,
    ) -> None:
        """`fallback` replaces `choice` if that raises an error. A back end that the user named has none."""
        self.net, self.choice, self._training = net, choice, training
        self.device = next(net.parameters()).device
        self._fallback, self._validation = fallback, validation
        self._graphs = GraphCache()

    def __repr__(self) -> str:
        return f"Plan({self.choice})"

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_validation": None}  # CUDA events cannot be copied

    def __call__(self, x: Tensor, level: Tensor) -> Tensor:
        """net(x, level), without gradients."""
        with torch.no_grad():
            return self.run(self.net, x, level, key=self.net)

    def check_weights_once(self) -> AbstractContextManager[None]:
        """A block, such as one volume's prediction, in which the weights do not change.

        Only its first `run` compares them with the cached copies, so the later ones do not synchronise.
        """
        return self._graphs.check_weights_once()

    def run(
        self,
        function: Callable[..., Tensor],
        *inputs: Tensor,
        key: Hashable = None,
        capture: bool = True,
        generators: Sequence[torch.Generator] = (),
    ) -> Tensor:
        """function(*inputs), which calls the network, under this plan. See `GraphCache.run`."""
        if inputs[0].device != self.device:
            self._update_device()
        validation = None if is_capturing(inputs[0]) else self._validation
        if validation and validation.is_due():
            self._graphs.clear()
            self.choice = validation.select_config()
            validation = self._validation = None
        run_function = partial(
            self._graphs.run,
            function,
            *inputs,
            watch=None if self._training else self.net,
            key=key,
            capture=capture,
            generators=generators,
        )
        try:
            with self._use_config(self.choice), validation.usage.measure() if validation else nullcontext():
                return run_function()
        except Exception as error:
            if self._fallback is None or self.choice == self._fallback or is_out_of_memory(error):
                raise
            # The shape may be one that validation did not cover. If the input is invalid, this raises too.
            with self._use_config(self._fallback):
                result = run_function()
            _log.warning(
                f"Plan {self.choice} failed, so {self._fallback} replaces it: {get_first_line(error)}"
            )
            self.choice = self._fallback
            return result

    def _use_config(self, config: BackendConfig) -> AbstractContextManager[None]:
        """Unless the user named `torch`, it runs as `auto`, which adds the validated diffusion kernels."""
        is_automatic = self._fallback is not None and config.backend == "torch"
        return use_backend(config._replace(backend="auto") if is_automatic else config)

    def _update_device(self) -> None:
        """The network may have been moved to a device on which nothing was validated."""
        if (device := next(self.net.parameters()).device) != self.device:
            portable_precisions = {"fp8": "fp16", "int16": "fp32"}
            precision = portable_precisions.get(str(self.choice.precision), self.choice.precision)
            self.device, self._validation = device, None
            self.choice = self._fallback = BackendConfig("auto", precision)


def _prepare_named_backend(
    net: nn.Module, backend: str, precision: str | None, is_training: bool, allow_fp8: bool
) -> Plan:
    """The back end that the user requested, without validation."""
    weight = next(net.parameters())
    has_fp8 = devices.get_capability(weight.device) >= devices.MIN_FP8_CAPABILITY
    if allow_fp8 and has_fp8 and supports_precision(backend, "fp8"):
        precision = "fp8"
    precision = precision or devices.get_default_precision(weight.device, is_training)
    with using(backend, precision):
        api.check_usable(weight)
    return Plan(net, BackendConfig(backend, precision), is_training)


def _rank_candidates(
    spec: BenchmarkSpec, configs: list[BackendConfig], seconds: float
) -> tuple[list[BackendConfig], _PendingValidation | None]:
    """The valid configs, fastest first, for a job of `seconds`; and the validation if it is deferred."""
    # Sampling validates within `Plan.run`, so that merely loading a model never does.
    used_seconds = cache.load_usage(cache.get_usage_path(spec)) if spec.training else 0.0
    if seconds + used_seconds >= VALIDATION_THRESHOLD:
        return runner.rank_valid_configs(runner.benchmark_candidates(spec, configs)), None
    results = cache.get_cached_results(spec, configs)
    if spec.training and not results:  # `fastdiff tune` validates training at the default size
        tuned_spec = spec._replace(size=candidates.get_benchmark_size(spec.device))
        results = cache.get_cached_results(tuned_spec, configs)
    validation = _PendingValidation(spec, configs) if len(results) < len(configs) else None
    return runner.rank_valid_configs(results), validation


def prepare(
    net: nn.Module,
    device: str | torch.device | None = None,
    precision: str | None = None,
    *,
    backend: str = "auto",
    training: Size | None = None,
    seconds: float = 0.0,
    allow_fp8: bool = False,
    keep: str | None = None,
) -> Plan:
    """The plan for `net`.

    Args:
        device: where `net` is moved. By default it stays where it is.
        precision: a key of `PRECISIONS`. The default depends on the device.
        backend: `auto` is the fastest candidate that has passed validation on this device, and torch's own
            ops until one has. Any other back end is used without validation.
        training: the batch, height and width of a training step; None for sampling.
        seconds: the job's expected duration. A long job is validated now. Short ones accumulate their
            device time across processes, and are validated when it reaches `VALIDATION_THRESHOLD`.
        allow_fp8: lets fp8 replace the default precision.
        keep: a `str(plan.choice)` that is preferred to a faster plan if it passes validation.
    """
    check_names(backend, precision)
    device = next((net if device is None else net.to(device)).parameters()).device
    is_training, needs_fp8 = training is not None, precision == "fp8"
    allow_fp8 = allow_fp8 and precision is None
    if precision == "int16" and device.type != "cpu":
        raise InputError(f"precision {precision}: expected device cpu, got {device}")
    if backend != "auto":
        return _prepare_named_backend(net, backend, precision, is_training, allow_fp8)

    precision = "fp16" if needs_fp8 else precision or devices.get_default_precision(device, is_training)
    configs = candidates.list_candidates(device, precision, is_training, allow_fp8 or needs_fp8)
    fallback, network = configs[0], get_network_spec(net)
    if needs_fp8:
        configs = [fallback, *(config for config in configs if config.precision == "fp8")]
    ranking, validation = list[BackendConfig](), None
    if network and len(configs) > 1 and keep != str(fallback):
        spec = BenchmarkSpec(network, device, training or candidates.get_benchmark_size(device), is_training)
        is_required = needs_fp8 or any(str(config) == keep for config in configs)
        ranking, validation = _rank_candidates(spec, configs, math.inf if is_required else seconds)
    if needs_fp8:
        ranking = [config for config in ranking if config.precision == "fp8"]
        if not ranking:
            raise InputError(
                f"precision fp8: no plan supports it for this network on {device}; "
                "it needs a UNet, and a GPU of sm_89 or later on which `fastdiff tune` validates it"
            )
    choice = next((config for config in ranking if str(config) == keep), (ranking or [fallback])[0])
    return Plan(net, choice, is_training, fallback, validation)
