"""Validation is device-independent, so it runs for real on the CPU, on back ends with injected defects."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from fastdiff import InputError, ops
from fastdiff.nets import UNet, UNetShape
from fastdiff.ops import devices, plan
from fastdiff.ops.autotune import cache, candidates, runner, timing, usage, validation
from fastdiff.ops.autotune.spec import BenchmarkResult, BenchmarkSpec
from fastdiff.ops.dispatch import BackendConfig
from tests.gpu.fake_gpu import use_fake_gpu
from tests.ops.autotune import injected_backends

SHAPE, SIZE = UNetShape((8, 16), blocks=1, groups=2), (2, 16, 16)
LONG_JOB = {"seconds": 3600}


def get_config(name):
    return BackendConfig(f"{injected_backends.__name__}.{name}", "fp32")


@pytest.fixture
def net():
    return UNet(2, 1, SHAPE)


@pytest.fixture
def set_candidates(monkeypatch):
    """set_candidates(*names) makes them the CPU's candidates. Returns those that get benchmarked."""
    benchmarked, benchmark_in_child = [], runner.benchmark_in_child

    def set_candidates(*names, in_child=False):
        def run_benchmark(spec, timeout):
            benchmarked.append(spec.config.backend.rpartition(".")[2])
            if not in_child:
                return validation.benchmark_candidate(spec)
            return benchmark_in_child(spec, 4 if benchmarked[-1] == "hanging" else timeout)

        monkeypatch.setattr(candidates, "list_candidates", lambda *_, **__: [*map(get_config, names)])
        monkeypatch.setattr(candidates, "get_benchmark_size", lambda _: SIZE)
        monkeypatch.setattr(runner, "benchmark_in_child", run_benchmark)
        monkeypatch.setattr(validation, "REPEAT_COUNT", 1)  # in this process only
        return benchmarked

    return set_candidates


def assert_correct(prepared, side=12):
    x, level = torch.randn(2, 2, side, side), torch.tensor([0.0, 999])
    with ops.using("torch"):
        torch.testing.assert_close(prepared(x, level), prepared.net(x, level), atol=1e-4, rtol=0)


def test_defective_candidates_are_rejected_in_child_processes_and_the_fastest_valid_one_is_chosen(
    net, set_candidates, caplog
):
    failure_reasons = {
        "wrong": "mean error",
        "flaky": "not deterministic",
        "crashing": "status -11",
        "hanging": "in 4 s",
    }
    benchmarked = set_candidates("slow", *failure_reasons, "correct", in_child=True)
    prepared = ops.prepare(net, **LONG_JOB)
    assert prepared.choice == get_config("correct")
    assert_correct(prepared)
    for message, (name, reason) in zip(caplog.messages[1:], failure_reasons.items(), strict=True):
        assert f"{name} fp32 is rejected" in message and reason in message

    caplog.clear(), benchmarked.clear(), cache._results.clear()  # as in a new process, with a short job
    assert ops.prepare(UNet(2, 1, SHAPE)).choice == get_config("correct")
    assert (benchmarked, caplog.messages) == ([], [])


@pytest.mark.parametrize(
    ("name", "training", "reason"),
    [
        ("wrong_corner", False, "error at 2×11×13"),
        ("unwritten", False, "is nan"),
        ("wrong_heat", False, "heat error"),
        ("wrong_ddim", False, "ddim_step error"),
        ("raising", False, "RuntimeError"),
        ("wrong_gradient", True, "gradient error"),
    ],
)
def test_each_defect_is_detected(net, name, training, reason):
    assert (
        reason
        in validation.benchmark_candidate(
            BenchmarkSpec(net.network_spec, torch.device("cpu"), SIZE, training, get_config(name))
        ).failure_reason
    )


def test_a_head_of_zeros_hides_nothing_and_the_fallback_gives_the_correct_result(net, set_candidates):
    torch.nn.init.zeros_(net.head.weight)
    set_candidates("slow", "wrong", "wrong_gradient")
    prepared = ops.prepare(net, training=SIZE, **LONG_JOB)
    assert prepared.choice == get_config("slow")
    torch.nn.init.normal_(net.head.weight, std=0.1)
    assert_correct(prepared)


def test_a_short_job_does_not_wait_and_one_that_reaches_the_threshold_is_validated(
    net, set_candidates, monkeypatch
):
    benchmarked = set_candidates("slow", "correct")
    prepared = ops.prepare(net, seconds=10)
    assert_correct(prepared)
    assert (benchmarked, prepared.choice) == ([], get_config("slow"))
    monkeypatch.setattr(plan, "VALIDATION_THRESHOLD", 0.001)
    assert_correct(prepared)
    assert_correct(prepared)
    assert (benchmarked, prepared.choice) == (["slow", "correct"], get_config("correct"))


def test_short_jobs_accumulate_their_time_across_processes(net, set_candidates, monkeypatch, caplog):
    benchmarked, clock = set_candidates("slow", "correct"), itertools.count(step=50)
    monkeypatch.setattr(usage, "time", SimpleNamespace(monotonic=lambda: next(clock)))  # 50 s for each run
    caplog.set_level("INFO")
    for used_seconds in (0, 50, 100):
        assert_correct(ops.prepare(net))
        assert not benchmarked and len(caplog.messages) == 1
        assert "fastdiff tune" in caplog.text and f"({used_seconds} s so far)" in caplog.text
        caplog.clear()
    prepared = ops.prepare(net)
    assert not benchmarked  # loading a model validates nothing
    assert_correct(prepared)
    assert prepared.choice == get_config("correct")


def test_training_keeps_its_plan_and_counts_towards_the_next_run(net, set_candidates, monkeypatch):
    set_candidates("slow", "correct")
    monkeypatch.setattr(plan, "VALIDATION_THRESHOLD", 0.001)
    prepared = ops.prepare(net, training=SIZE)
    assert_correct(prepared)
    assert_correct(prepared)
    assert prepared.choice == get_config("slow")
    del prepared
    assert ops.prepare(net, training=SIZE).choice == get_config("correct")


def test_a_short_training_run_uses_the_result_of_tune(net, set_candidates):
    set_candidates("slow", "correct")
    ops.compare_plans(net.network_spec, torch.device("cpu"), training=True, baselines={})
    assert ops.prepare(net, training=(1, 8, 8)).choice == get_config("correct")


def test_a_plan_counts_gpu_time_without_waiting(net, fake_gpu):
    prepared = ops.prepare(net, "cuda")
    x, level = torch.randn(1, 2, 4, 4, device="cuda"), torch.zeros(1, device="cuda")
    fake_gpu.counts.clear()
    with prepared.check_weights_once():
        for _ in range(3):
            prepared(x, level)
    assert (fake_gpu.counts["waits"], fake_gpu.counts["replays"]) == (0, 2)
    del prepared
    (path,) = cache.get_cache_directory().glob("*.seconds")
    assert cache.load_usage(path) > 0


def test_a_kept_plan_beats_a_faster_one_but_must_pass(net, set_candidates):
    benchmarked = set_candidates("correct", "slow", "wrong")
    assert (ops.prepare(net, keep=str(get_config("correct")), **LONG_JOB).choice, benchmarked) == (
        get_config("correct"),
        [],
    )
    for keep, expected in (("slow", "slow"), ("wrong", "correct"), ("crashing", "correct")):
        assert ops.prepare(net, keep=str(get_config(keep))).choice == get_config(expected)


@pytest.mark.parametrize("change", ["machine", "source", "network", "job", "corruption"])
def test_a_cached_result_applies_only_to_what_was_validated(net, set_candidates, monkeypatch, change):
    set_candidates("slow", "correct")
    monkeypatch.setattr(
        runner,
        "benchmark_in_child",
        lambda spec, _: BenchmarkResult(1.0 + (spec.config == get_config("slow")), 0.0, has_run=True),
    )
    assert ops.prepare(net, **LONG_JOB).choice == get_config("correct")
    cache._results.clear()
    if change == "machine":
        monkeypatch.setattr(torch, "__version__", "9.9")
    if change == "source":
        monkeypatch.setattr(cache, "_hash_sources", lambda _: "other")
    if change == "corruption":
        for file, text in zip(
            cache.get_cache_directory().glob("*.json"), ("{", '{"seconds": "x"}'), strict=True
        ):
            file.write_text(text)
    other = UNet(3, 1, SHAPE) if change == "network" else net
    assert ops.prepare(other, training=SIZE if change == "job" else None).choice == get_config("slow")


@pytest.mark.parametrize("names", [("slow", "out_of_memory"), ("out_of_memory", "correct")])
def test_running_out_of_memory_is_not_cached(net, set_candidates, names):
    benchmarked = set_candidates(*names)
    for _ in range(2):
        assert ops.prepare(net, **LONG_JOB).choice == get_config(names[0])
    assert benchmarked.count("out_of_memory") == 1 and "correct" not in benchmarked
    cache._results.clear()
    ops.prepare(net, **LONG_JOB)
    assert benchmarked.count("out_of_memory") == 2


def test_a_cache_that_cannot_be_written_costs_only_time(net, set_candidates, tmp_path):
    (tmp_path / "cache").write_text("a file")
    set_candidates("slow", "correct")
    assert ops.prepare(net, **LONG_JOB).choice == get_config("correct")


def test_a_plan_that_fails_on_a_new_shape_falls_back(net, set_candidates, caplog):
    set_candidates("slow", "limited_width")
    prepared = ops.prepare(net, **LONG_JOB)
    with pytest.raises(ValueError, match="weight"):
        prepared(torch.zeros(1, 3, 8, 8), torch.zeros(1))
    assert prepared.choice == get_config("limited_width")  # the input was invalid
    assert_correct(prepared, side=20)
    assert prepared.choice == get_config("slow") and "replaces it" in caplog.text


def test_the_cpu_default_uses_no_cache(net, monkeypatch):
    monkeypatch.delattr(cache, "_get_cache_path")
    prepared = ops.prepare(net, **LONG_JOB)
    assert_correct(prepared)
    assert prepared.choice == BackendConfig("native", "fp32")
    assert prepared._graphs._weight_cache is None and not cache.get_cache_directory().exists()


@pytest.mark.parametrize(
    ("capability", "sampling", "training"),
    [
        ((7, 5), "torch fp16", "torch fp32"),
        ((8, 0), "torch fp16, cudnn fp16, triton fp16", "torch bf16, cudnn bf16, triton bf16"),
        ((9, 0), "torch fp16, cudnn fp16, triton fp16, triton fp8", "torch bf16, cudnn bf16, triton bf16"),
    ],
)
def test_each_gpu_has_the_candidates_that_it_can_run(capability, sampling, training):
    device = torch.device("cuda", 0)
    with use_fake_gpu(capability):
        for is_training, expected in ((False, sampling), (True, training)):
            configs = candidates.list_candidates(
                device, devices.get_default_precision(device, is_training), is_training, True
            )
            assert ", ".join(str(choice) for choice in configs if choice.backend != "cuda") == expected


def test_fp8_is_rejected_where_no_plan_has_it(net):
    with pytest.raises(InputError, match="fp8: no plan supports it"):
        ops.prepare(net, precision="fp8")


@pytest.mark.parametrize("training", [False, True])
def test_the_torch_plan_passes_on_the_fake_gpu(net, fake_gpu, monkeypatch, training):
    monkeypatch.setattr(validation, "REPEAT_COUNT", 1)
    monkeypatch.setattr(timing, "_TIMING_COUNT", 1)
    choice = BackendConfig("torch", "bf16" if training else "fp16")
    result = validation.benchmark_candidate(
        BenchmarkSpec(net.network_spec, torch.device("cuda", 0), (2, 40, 40), training, choice)
    )
    assert result.failure_reason is None and result.error < (0.05 if training else 0.005)
    assert fake_gpu.counts["captures"] == 3


def test_a_graph_that_retains_a_value_is_detected(net, fake_gpu, monkeypatch):
    """Work that a capture does not see, as on a stream of its own, leaves its last result in every replay."""
    forward = UNet.forward

    def run_uncaptured(self, x, level):
        graph, fake_gpu.graph = fake_gpu.graph, None
        x, fake_gpu.graph = x.clone(), graph
        return forward(self, x, level)

    monkeypatch.setattr(validation, "REPEAT_COUNT", 1)
    monkeypatch.setattr(UNet, "forward", run_uncaptured)
    spec = BenchmarkSpec(
        net.network_spec, torch.device("cuda", 0), (2, 40, 40), False, BackendConfig("torch", "fp16")
    )
    assert "differs from its eager result" in validation.benchmark_candidate(spec).failure_reason
