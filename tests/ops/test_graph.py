"""Graphs, and the copies of weights that they read."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.optim import optimizer as optimizers

from fastdiff import ops
from fastdiff.nets import UNet, UNetShape
from fastdiff.ops import graph
from fastdiff.ops.weight_cache import derive_from_weight
from tests.gpu.fake_gpu import gpu
from tests.gpu.fake_gpu.runtime import FakeGraph


class Doubler(nn.Module):
    """Works from a derived copy of its weight, as the kernels do, and counts the runs of its Python."""

    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, device=device), requires_grad=False)
        self.graphs, self.run_count = ops.GraphCache(), 0

    def forward(self, x):
        self.run_count += 1
        doubled = derive_from_weight(torch.mul, self.weight, 2)
        self.copy = weakref.ref(doubled)
        return x * doubled

    def is_replayed(self, batch=2, key=None):
        """Run a new input through the cache and check the result."""
        x, run_count = torch.randn(batch, 3, device=self.weight.device), self.run_count
        assert torch.equal(self.graphs.run(self, x, watch=self, key=key), x * (2 * self.weight))
        return self.run_count == run_count

    def trace_replays(self, *batches):
        return [self.is_replayed(batch) for batch in batches or (2, 2, 2)]


REPLAYED_FROM_THIRD_CALL = [False, False, True]  # eager, then captured, then no Python at all


def test_each_shape_and_key_has_its_own_graph(device):
    net = Doubler(device)
    assert net.trace_replays(2, 1, 2, 2, 1, 1, 2) == [False, False, False, True, False, True, True]
    assert not net.is_replayed(key="other")


def test_only_a_repeated_shape_is_captured_and_all_share_a_pool(fake_gpu):
    net = Doubler("cuda")
    net.trace_replays(*range(1, 7))
    assert gpu.counts["captures"] == 0
    net.trace_replays(*range(1, 7))
    assert net.trace_replays(*range(1, 7)) == [True] * 6
    assert (gpu.counts["captures"], len(gpu.pools)) == (6, 1)


def test_the_least_recently_used_graph_is_evicted(device, monkeypatch):
    monkeypatch.setattr(graph, "_MAX_GRAPH_COUNT", 2)
    net = Doubler(device)
    net.trace_replays(1, 1, 2, 2, 1, 3, 3)
    assert net.trace_replays(1, 2) == [True, False]


@pytest.mark.parametrize("function", [lambda x: x + 0, lambda x: x[:]], ids=["new", "view"])
def test_results_and_inputs_are_never_overwritten(function, device):
    graphs = ops.GraphCache()
    inputs = [torch.full((2,), float(call), device=device) for call in range(3)]
    results = [graphs.run(function, x, watch=None) for x in inputs]
    assert [x.tolist() for x in results] == [x.tolist() for x in inputs] == [[0, 0], [1, 1], [2, 2]]


def apply_fused_step(net):
    net.weight.grad = torch.ones_like(net.weight)
    torch.optim.SGD([net.weight], 1e-5, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        lambda net: net.weight.add_(1),
        lambda net: net.weight.data.neg_(),
        lambda net: net.half().float(),
        lambda net: setattr(net, "weight", nn.Parameter(net.weight + 1, requires_grad=False)),
        apply_fused_step,
        nn.Module.eval,
    ],
)
def test_a_changed_module_is_packed_and_captured_again(change, device):
    net = Doubler(device)
    net.trace_replays()
    old = net.copy
    change(net)
    assert net.trace_replays() == REPLAYED_FROM_THIRD_CALL
    assert old() is None
    assert not optimizers._global_optimizer_post_hooks


def test_weights_made_in_inference_mode_are_watched_too(device):
    with torch.inference_mode():
        net = Doubler(device)
        assert net.trace_replays() == REPLAYED_FROM_THIRD_CALL
        net.weight.add_(1)
        assert net.trace_replays() == REPLAYED_FROM_THIRD_CALL


def test_a_copy_is_made_once_and_only_of_a_watched_weight(device):
    net, other = Doubler(device), Doubler(device)
    net.is_replayed(1)
    first = net.copy()
    net.is_replayed(2)
    assert first is not None and net.copy() is first
    for _ in range(3):
        other.weight.data.add_(1)
        assert torch.equal(net.graphs.run(other, net.weight, watch=net), 2 * other.weight * net.weight)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, lambda: ops.using("torch", "fp16")])
def test_a_graph_stays_in_its_mode(mode, device):
    net = Doubler(device)
    with mode():
        assert net.trace_replays() == REPLAYED_FROM_THIRD_CALL
    assert not net.is_replayed()


def test_a_copied_module_starts_with_no_graphs(device):
    net = Doubler(device)
    net.trace_replays()
    assert copy.deepcopy(net).trace_replays() == REPLAYED_FROM_THIRD_CALL


def test_an_input_that_needs_gradients_is_not_captured(device):
    graphs, x = ops.GraphCache(), torch.ones(2, device=device, requires_grad=True)
    for _ in range(3):
        graphs.run(torch.square, x, watch=None).sum().backward()
    assert x.grad.tolist() == [6, 6]


def test_a_cache_inside_a_capture_joins_the_outer_graph(device):
    outer, inner = ops.GraphCache(), ops.GraphCache()
    for call in range(3):
        x = torch.full((1,), float(call), device=device)
        assert outer.run(lambda x: inner.run(torch.neg, x, watch=None), x, watch=None).item() == -call


def test_a_graph_does_not_reuse_the_weight_cache_of_autocast(device):
    layer, graphs = nn.Linear(3, 3, device=device), ops.GraphCache()
    x = torch.randn(2, 3, device=device)
    for _ in range(3):
        with torch.autocast("cpu" if torch.cuda.CUDAGraph is FakeGraph else device):
            assert torch.equal(graphs.run(layer, x, watch=None), layer(x))
        layer.weight.detach().add_(1)


@pytest.mark.filterwarnings("ignore:.*capturable")
def test_a_training_step_happens_once_a_call(device):
    def train_layer(run):
        torch.manual_seed(0)
        layer = nn.Linear(3, 1, device=device)
        optimizer = torch.optim.Adam(layer.parameters(), 0.1, fused=True, capturable=device == "cuda")

        def run_step(x):
            optimizer.zero_grad()
            loss = layer(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss

        losses = [
            run(run_step, torch.randn(batch, 3, device=device), watch=None) for batch in (4, 4, 2, 4, 2)
        ]
        return torch.stack(losses), layer.weight

    torch.testing.assert_close(
        train_layer(ops.GraphCache().run), train_layer(lambda run_step, x, watch: run_step(x))
    )


def test_weights_written_by_a_replay_make_other_graphs_stale(device):
    net, training = Doubler(device), ops.GraphCache()

    def run_step(x):
        net.weight.add_(x)
        return net(x)

    for _ in range(4):
        assert torch.equal(training.run(run_step, torch.ones(3, device=device), watch=None), 2 * net.weight)
        assert net.trace_replays() == REPLAYED_FROM_THIRD_CALL


UNCAPTURABLE = {
    "wait": lambda x: x * x.sum().item(),
    "copy": lambda x: x + torch.tensor([1.0, 2], device=x.device),
    "mask": lambda x: x[x > 0],
}


@pytest.mark.parametrize("function", UNCAPTURABLE.values(), ids=UNCAPTURABLE)
def test_a_failed_capture_warns_once_and_runs_eagerly(function, device, caplog):
    graphs, strict = ops.GraphCache(), ops.GraphCache(strict=True)
    for call in range(1, 5):
        x = torch.full((2,), float(call), device=device)
        assert torch.equal(graphs.run(function, x, watch=None), function(x))
    assert len(caplog.messages) == 1 and "without CUDA graphs" in caplog.text
    assert torch.randn(2, device=device).isfinite().all()
    strict.run(function, x, watch=None)
    with pytest.raises(RuntimeError):
        strict.run(function, x, watch=None)


def test_graphs_release_their_memory_for_a_new_shape(device):
    graphs = ops.GraphCache()

    def multiply_by_two(x):
        if len(x) > 2 or (len(x) > 1 and graphs._graphs):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 2 * x

    for size in (1, 1, 2, 1):
        assert graphs.run(multiply_by_two, torch.ones(size, device=device), watch=None).tolist() == [2] * size
    with pytest.raises(torch.OutOfMemoryError):
        graphs.run(multiply_by_two, torch.ones(3, device=device), watch=None)


def test_training_graphs_release_their_memory_for_validation(device):
    training, validation, x = ops.GraphCache(), ops.GraphCache(), torch.ones(1, device=device)

    def run_validation(x):
        if training._graphs:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return 3 * x

    for _ in range(3):
        assert [training.run(torch.neg, x, watch=None).item() for _ in range(2)] == [-1, -1]
        assert training._graphs and validation.run(run_validation, x, watch=None).item() == 3


@pytest.mark.parametrize("is_default", [False, True])
def test_replays_draw_the_same_numbers_as_eager_calls(is_default, device):
    def draw_numbers(capture):
        torch.manual_seed(0)
        generator = None if is_default else torch.Generator(device).manual_seed(1)
        options = {"watch": None, "capture": capture, "generators": [generator] * (not is_default)}
        graphs, x = ops.GraphCache(strict=True), torch.zeros(5, device=device)
        return [
            graphs.run(lambda x: x.clone().normal_(generator=generator), x, **options).tolist()
            for _ in range(4)
        ]

    assert draw_numbers(capture=True) == draw_numbers(capture=False)


def test_weights_are_compared_once_in_a_block_and_again_after_it(fake_gpu):
    net, x = Doubler("cuda"), torch.ones(2, 3, device="cuda")
    net.trace_replays()
    for _ in range(2):
        gpu.counts.clear()
        with net.graphs.check_weights_once():
            results = [net.graphs.run(net, x, watch=net) for _ in range(4)]
        assert gpu.counts["waits"] == 1
        assert torch.equal(results[-1], 2 * net.weight * x)
        net.weight.data.add_(1)


def test_on_the_cpu_the_function_is_simply_called():
    net = Doubler("cpu")
    assert net.trace_replays() == [False] * 3
    assert net.copy() is None


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "cudnn", "triton"])
def test_a_captured_unet_matches_the_eager_one(backend):
    net = UNet(2, 1, UNetShape((64, 128), groups=8, attention=(1,))).cuda()
    graphs, level = ops.GraphCache(), torch.full((3,), 499.0, device="cuda")
    with torch.no_grad(), ops.using(backend, "fp16"):
        for call in range(6):
            x = torch.randn(3, 2, 45, 54, device="cuda")
            assert torch.equal(graphs.run(net, x, level, watch=net), net(x, level))
            if call == 2:
                net.stem.weight.neg_()
