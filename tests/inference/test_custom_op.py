"""`torch.compile(model.sampler)` calls the engine."""

import copy

import pytest
import torch

import fastdiff


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def create_inputs(model, height=19, width=24):
    layout = model.spec.layout
    condition = torch.rand(2, layout.image_channels + layout.coarse_channels, height, width)
    return condition, torch.randn(
        2, model.sampler.method.count_noise_channels(model.spec.steps) or layout.state_channels, height, width
    )


@pytest.mark.parametrize("task", ["denoise", "refine"])
def test_the_graph_is_one_op_and_gives_the_engines_bits(trained, task):
    model, graphs = fastdiff.load(trained(task), "cpu"), []
    compiled = torch.compile(
        model.sampler, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for size in ((19, 24), (8, 13)):
        condition, noise = create_inputs(model, *size)
        expected = model.sampler(condition, noise=noise)
        assert torch.equal(compiled(condition, noise=noise), expected)
    calls = [node for node in graphs[0].graph.nodes if node.op.startswith("call")]
    assert [node.target for node in calls] == [torch.ops.fastdiff.sample.default]
    torch.library.opcheck(calls[0].target, (model.sampler._handle, condition, noise, calls[0].args[3]))


def test_a_copy_has_its_own_weights_and_each_call_its_own_noise(trained):
    model = fastdiff.load(trained("denoise"), "cpu")
    sampler, (condition, noise) = model.sampler_with(4), create_inputs(model)
    duplicate = copy.deepcopy(sampler)
    duplicate.plan.net.head.bias.data += 1
    for one in (sampler, duplicate):
        compiled = torch.compile(one, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(condition, noise), one(condition, noise))
    assert not torch.equal(duplicate(condition, noise), sampler(condition, noise))
    assert torch.compile(lambda x: sampler(x) - sampler(x), fullgraph=True, backend="aot_eager")(
        condition
    ).any()
    seeded = [
        call(condition, generator=torch.Generator().manual_seed(1))
        for call in (sampler, torch.compile(sampler, backend="aot_eager"))
    ]
    assert torch.equal(*seeded)


def test_gradients_still_reach_the_condition(trained):
    model = fastdiff.load(trained("denoise"), "cpu")
    condition, noise = create_inputs(model)
    condition.requires_grad_()
    gradients = [
        torch.autograd.grad(call(condition, noise).sum(), condition)[0]
        for call in (model.sampler, torch.compile(model.sampler, fullgraph=True, backend="eager"))
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)
