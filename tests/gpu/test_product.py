"""Training and predicting as a GPU user would."""

import json
import logging
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import fastdiff
from fastdiff.cli import tune
from fastdiff.config.training import Hyperparameters
from fastdiff.inference import onnx_export
from fastdiff.inference import runner as slice_runner
from fastdiff.inference.device import choose_device
from fastdiff.nets import UNet, UNetShape
from fastdiff.ops import graph, plan
from fastdiff.ops.autotune import candidates, runner, validation
from fastdiff.ops.autotune.spec import BenchmarkResult
from fastdiff.tasks import TASKS
from fastdiff.tasks.recipe import Recipe
from fastdiff.training import monitor, trainer
from fastdiff.training.data import batches
from fastdiff.training.optimiser import Optimiser
from tests.gpu.fake_gpu import gpu, use_fake_gpu
from tests.hooks import call_after_iteration
from tests.phantoms import get_datasets, write_phantoms

pytestmark = pytest.mark.filterwarnings("error:.*capturable")
SMALL = UNetShape((8,), blocks=1, groups=2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("small"), cases=2, shape=(17, 12, 3))


@pytest.fixture
def train(data, tmp_path, monkeypatch):
    """With the smallest network, and no log: the fake GPU takes its time over every op."""
    monkeypatch.setattr(Recipe, "sizes", dict.fromkeys(("tiny", "base", "paper"), SMALL))
    monkeypatch.setattr(monitor, "log_to_tensorboard", lambda *_: None)

    def train_task(task, out, **options):
        options = {"iterations": 4, "batch_size": 2} | options
        return fastdiff.train(task, **get_datasets(task, data), out=tmp_path / out, **options)

    return train_task


def stop_training(train, task, out, at, **options):
    with (
        pytest.raises(KeyboardInterrupt),
        call_after_iteration(at, lambda: signal.raise_signal(signal.SIGINT)),
    ):
        train(task, out, **options)


def assert_same_weights(first, second):
    """To the bit on the fake GPU. cuDNN's gradients vary from run to run."""
    exact = {"rtol": 0, "atol": 0 if torch.cuda.get_device_properties(0).name == "Fake" else 2e-3}
    torch.testing.assert_close(
        *({n: x.cpu() for n, x in m.net.state_dict().items()} for m in (first, second)), **exact
    )


@pytest.mark.parametrize(
    ("task", "recipe"), [(task, recipe) for task in TASKS for recipe in TASKS[task].recipes]
)
def test_every_recipe_trains_resumes_fine_tunes_and_predicts(
    task, recipe, device, train, data, tmp_path, monkeypatch
):
    options = {"recipe": recipe, "size": "tiny", "steps": min(TASKS[task].recipes[recipe].level_count, 3)}
    stop_training(train, task, "run", 3, **options)
    resumed = train(task, "run", resume=True, **options)
    tuned = train(task, "tuned", init=tmp_path / "run", iterations=1)
    assert next(tuned.net.parameters()).is_cuda
    assert not torch.equal(tuned.net.head.weight, resumed.net.head.weight)

    # Each device has its own generator, so both are given the CPU's noise.
    sample = slice_runner.DeviceRunner._sample
    monkeypatch.setattr(slice_runner, "create_generator", lambda _, seed: torch.Generator().manual_seed(seed))
    monkeypatch.setattr(
        slice_runner.DeviceRunner,
        "_sample",
        lambda self, noises, x: sample(self, [noise.to(self.device) for noise in noises], x),
    )
    options = {
        "samples": 2 if TASKS[task].command == task else 1,
        "batch_size": 1,
        "coarse": data / "coarse/patient0.nii.gz" if task == "refine" else None,
    }
    ours, on_cpu = (
        model.predict_with_uncertainty(data / "noisy/patient0.nii.gz", **options)[0].data
        for model in (tuned, fastdiff.load(tmp_path / "tuned", "cpu"))
    )
    if tuned.spec.layout.labels:
        assert np.mean(ours == on_cpu) > 0.98
    else:
        assert np.abs(ours - on_cpu).mean() < 0.01 * on_cpu.std()


@pytest.mark.parametrize("task", ["denoise", "refine"])  # a refiner's steps have two shapes
def test_graphs_streaming_and_a_restart_change_no_weight(task, device, train, monkeypatch):
    monkeypatch.setattr(trainer, "count_workers", lambda _: 2)
    monkeypatch.setattr(batches, "_MAX_MEMORY_FRACTION", 0)
    stop_training(train, task, "run", 2, iterations=12)
    resumed = train(task, "run", iterations=12, resume=True)
    monkeypatch.setattr(trainer, "count_workers", lambda _: 0)
    monkeypatch.setattr(batches, "_MAX_MEMORY_FRACTION", 1)
    monkeypatch.setattr(graph, "_can_capture", lambda _: False)
    assert_same_weights(resumed, train(task, "eager", iterations=12))


def test_running_out_of_memory_in_a_capture_changes_no_weight(device, train, monkeypatch, caplog):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    replayed = train("denoise", "replayed")
    monkeypatch.setattr(graph, "_capture_graph", raise_out_of_memory)
    assert_same_weights(train("denoise", "eager"), replayed)
    assert "without CUDA graphs: CUDA out of memory" in caplog.text


def test_a_step_among_several_processes_is_two_replays(fake_gpu, train, monkeypatch):
    """Here the other process has the same batch, so the mean gradient is this one's."""
    alone, step = train("denoise", "alone"), trainer.TrainingStep
    processes = SimpleNamespace(size=2, broadcast_tensors=lambda _: None, average_tensor=lambda x: x)
    launched = []

    class CountingStep(step):
        def __call__(self, *arguments):
            before = gpu.counts.copy()
            loss = super().__call__(*arguments)
            launched.append(gpu.counts - before)
            return loss

    monkeypatch.setattr(trainer, "TrainingStep", lambda *arguments: CountingStep(*arguments[:-1], processes))
    assert_same_weights(train("denoise", "shared"), alone)
    assert launched[-1]["replays"] == 2 and launched[-1]["ops"] < 30 < launched[0]["ops"]


def test_a_long_run_is_checked_and_keeps_its_plan(fake_gpu, train, tmp_path, monkeypatch):
    seconds, used = {"torch": 2.0, "cudnn": 1.0}, set()
    monkeypatch.setattr(plan, "VALIDATION_THRESHOLD", 0.1)
    monkeypatch.setattr(
        runner,
        "benchmark_in_child",
        lambda t, _: BenchmarkResult(seconds.get(t.config.backend, 9.0), 0.0, has_run=True),
    )
    # The interpreter has no bf16, so torch computes in the plan's place.
    use_backend = plan.use_backend
    monkeypatch.setattr(
        plan, "use_backend", lambda c: used.add(str(c)) or use_backend(c._replace(backend="torch"))
    )
    stop_training(train, "denoise", "run", 2)
    assert json.loads((tmp_path / "run/training/run.json").read_text())["plan"] == "cudnn bf16"

    seconds["torch"] = 0.5  # on another machine
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    used.clear()
    train("denoise", "run", resume=True)
    assert used == {"cudnn bf16", "auto fp16", "native fp32", "native int16"}  # int16 is checked on the CPU


def test_a_gpu_without_bf16_trains_in_float32(train, tmp_path):
    with use_fake_gpu((7, 5)):
        assert train("denoise", "run").plan.choice == ("torch", "fp16")
    assert json.loads((tmp_path / "run/training/run.json").read_text())["plan"] == "torch fp32"


def test_a_gpu_that_torch_cannot_use_gives_way_to_the_cpu_unless_it_was_named(caplog):
    with use_fake_gpu((6, 1), has_kernels=False):
        assert choose_device(None).type == "cpu"
        assert "Using the CPU" in caplog.text and "no kernel image" in caplog.text
        with pytest.raises(fastdiff.InputError, match="device cuda: cannot be used"):
            choose_device("cuda")


def test_tf32_leaves_muon_alone(device, tf32):
    weights = []
    for name in ("cpu", device):
        torch.manual_seed(0)
        net = UNet(1, 1, SMALL).to(name)
        optimiser = Optimiser(net, Hyperparameters(batch_size=1, crop=8, adam_rate=0.0, muon_rate=1.0))
        for weight in net.parameters():
            weight.grad = torch.randn(weight.shape).to(name)
        optimiser.set_rates(99, 0.0)
        optimiser.update_weights()
        weights.append(net.middle[0].first.weight.cpu())
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_a_model_takes_cpu_tensors_and_may_be_moved(device, train, tmp_path):
    condition, noise = torch.randn(2, 1, 1, 16, 16)
    result = train("denoise", "run").sampler(condition, noise=noise)
    sampler = fastdiff.load(tmp_path / "run", "cpu").sampler
    assert not result.is_cuda
    torch.testing.assert_close(result, sampler(condition, noise=noise), atol=5e-3, rtol=0)
    torch.testing.assert_close(result, sampler.to(device)(condition, noise=noise), atol=5e-3, rtol=0)


def test_a_model_on_a_gpu_is_exported_from_a_copy_on_the_cpu(device, train, tmp_path, monkeypatch):
    model = train("denoise", "run", iterations=1)

    def trace_module(module, **examples):
        raise LookupError({x.device.type for x in (*module.buffers(), *module.plan.net.parameters())})

    monkeypatch.setattr(onnx_export, "_trace_module", trace_module)
    with pytest.raises(LookupError, match=r"\{'cpu'\}"):
        onnx_export.export_onnx(model, tmp_path / "model.onnx")
    assert model.net.head.weight.is_cuda


def test_volumes_of_six_sizes_are_not_captured_and_a_long_one_is(fake_gpu, train):
    model = train("denoise", "run", iterations=1)
    gpu.counts.clear()
    for shape in [*((16 + i, 20, 3) for i in range(6)), (16, 20, 12)]:
        assert gpu.counts["captures"] == 0
        volume = np.random.default_rng(0).normal(500, 200, shape).astype("f4")
        model.predict(fastdiff.Scan(volume, np.diag([0.9, 0.9, 2.5, 1])), batch_size=3, unchecked=True)
    assert (gpu.counts["captures"], gpu.counts["replays"]) == (1, 4)


class Foreign(nn.Module):
    """Like the official Fast-DDPM network, it makes its frequencies on the CPU in every call."""

    scale = 1.0

    def forward(self, x, t):
        return self.scale * x[:, :1] + 0 * (t[:, None] * torch.arange(4.0).to(t.device)).sum()


def test_a_graph_follows_the_keywords_for_the_network(device, caplog):
    sampler = fastdiff.Sampler(
        lambda x, t, fill: 0 * x + fill, fastdiff.Schedule.uniform(2), "x0", graph=True
    )
    noise = torch.ones(1, 1, 2, 2, device=device)
    for value in (1.0, 2.0, 3.0, 4.0):
        for fill in (value, value * noise):
            assert sampler(noise=noise, fill=fill).mean().item() == pytest.approx(value)
    assert not caplog.messages


def test_a_foreign_network_is_captured_only_when_requested(device, caplog):
    net, x = Foreign(), torch.ones(1, 1, 2, 2, device=device)
    sampler = fastdiff.Sampler(net, fastdiff.Schedule.uniform(2), "x0")
    for net.scale in (1.0, 1.0, 1.0, 3.0):
        assert sampler(x).mean().item() == pytest.approx(net.scale)
    assert not caplog.messages

    requested = fastdiff.Sampler(net, fastdiff.Schedule.uniform(2), "x0", graph=True)
    assert [requested(x).mean().item() for _ in range(3)] == pytest.approx([3, 3, 3])
    assert "without CUDA graphs" in caplog.text

    subclass = type("Guided", (UNet,), {})
    assert [fastdiff.Sampler(cls(2, 1, SMALL), sampler.schedule).graph for cls in (UNet, subclass)] == [
        True,
        False,
    ]


def test_tune_reports_each_plan_beside_its_peers(cli, train, tmp_path, monkeypatch):
    train("denoise", "run", iterations=1, device="cpu")
    monkeypatch.setattr(candidates, "get_benchmark_size", lambda _: (2, 16, 16))
    monkeypatch.setattr(runner, "benchmark_in_child", lambda work, _: validation.benchmark_candidate(work))
    monkeypatch.setitem(tune.BASELINES, "compiled torch", tune.TorchBaseline)  # compiling takes a minute
    status, printed, _ = cli("tune", tmp_path / "run", "--json", "--device", "cpu")
    assert status == 0 and str(tmp_path) not in printed
    for job in map(json.loads(printed).get, ("sampling", "training")):
        assert job["chosen"] == "native fp32"
        assert list(job["results"]) == ["native fp32", "eager torch", "compiled torch"]
        assert all(row["seconds"] > 0 and row["error"] < 1e-4 for row in job["results"].values())

    monkeypatch.setitem(tune.BASELINES, "compiled torch", lambda *_: 1 / 0)
    status, printed, _ = cli("tune", tmp_path / "run", "--device", "cpu")
    assert status == 0 and "chosen" in printed and "failed: ZeroDivisionError" in printed


def test_a_library_network_is_captured_with_its_batch_norms(device, train, monkeypatch, caplog):
    import segmentation_models_pytorch as library

    create, small = library.create_model, {"encoder_name": "tu-test_resnet", "encoder_weights": None}
    monkeypatch.setattr(library, "create_model", lambda *a, **k: create(*a, **k | small))
    assert train("segment", "run", recipe="paper", iterations=3).plan.choice == ("torch", "fp16")
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
