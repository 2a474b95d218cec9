"""The check of fp8 and int16, with fakes whose errors are known."""

import pytest
import torch

import fastdiff
from fastdiff import ops
from fastdiff.errors import InputError
from fastdiff.inference.model import Model
from fastdiff.nets import UNet
from fastdiff.ops import devices
from fastdiff.ops.dispatch import get_backend_config
from tests.phantoms import get_datasets


@pytest.fixture
def fp8_state(monkeypatch):
    """Calls run on the CPU engine, and are noted. In fp8, those at the levels in `spoiled` go wrong."""
    state, forward = {"calls": [], "spoiled": ()}, UNet.forward

    def run_network(net, x, level):
        narrow = get_backend_config().precision == "fp8"
        state["calls"].append((int(level[0]), narrow))
        with ops.using("native", "fp32"):
            return forward(net, x, level) + 50 * (narrow and int(level[0]) in state["spoiled"])

    monkeypatch.setattr(UNet, "forward", run_network)
    monkeypatch.setattr(devices, "get_capability", lambda _: 90)
    return state


@pytest.mark.parametrize(("spoiled", "min_level"), [((), 249), ((249,), 499), ((499,), 749), ((999,), None)])
def test_training_stores_the_lowest_level_that_passes(fp8_state, phantoms, tmp_path, spoiled, min_level):
    fp8_state["spoiled"] = spoiled
    options = {"recipe": "paper", "steps": 4, "iterations": 1, "batch_size": 1, "crop": 8, "device": "cpu"}
    model = fastdiff.train(
        "denoise", **get_datasets("denoise", phantoms), out=tmp_path, backend="triton", **options
    )
    assert model.spec.calibration.min_fp8_level == min_level


def test_fp8_is_the_default_only_as_it_was_checked(fp8_state, trained):
    plain = fastdiff.load(trained("denoise"), "cpu")
    checked = plain.spec.replace(steps=10).with_calibration(min_fp8_level=799)

    def list_fp8_levels(spec, backend, precision=None, steps=None):
        fp8_state["calls"].clear()
        Model(spec, plain.net, backend, precision).sampler_with(steps)(torch.zeros(1, 1, 8, 8))
        return [level for level, narrow in fp8_state["calls"] if narrow]

    assert list_fp8_levels(checked, "triton") == [999, 899, 799]
    assert list_fp8_levels(checked, "triton", steps=4) == []
    assert list_fp8_levels(checked, "triton", "fp32") == []
    assert list_fp8_levels(checked, "auto") == []
    assert list_fp8_levels(plain.spec, "triton") == []


@pytest.mark.parametrize("task", ["denoise", "segment"])
@pytest.mark.parametrize("spoiled", [False, True])
def test_int16_is_stored_only_if_it_loses_nothing(monkeypatch, phantoms, trained, tmp_path, task, spoiled):
    forward = UNet.forward
    sign = {"int16": -1 if spoiled else 1}
    monkeypatch.setattr(
        UNet, "forward", lambda *call: sign.get(get_backend_config().precision, 1) * forward(*call)
    )
    options = {"init": trained(task), "iterations": 1, "batch_size": 1, "device": "cpu"}
    model = fastdiff.train(task, **get_datasets(task, phantoms), out=tmp_path, **options)
    assert model.spec.calibration.int16 is not spoiled


@pytest.mark.skipif(ops.instruction_set() == "portable", reason="int16 is no faster here")
def test_int16_is_the_default_only_as_it_was_checked(trained):
    model = fastdiff.load(trained("denoise"), "cpu")
    condition, noise = torch.randn(2, 1, 1, 32, 32, generator=torch.Generator().manual_seed(0))

    def is_int16(int16, steps=None, **settings):
        spec = model.spec.replace(steps=1).with_calibration(int16=int16)
        result, wide, narrow = (
            Model(spec, model.net, **own).sampler_with(steps)(condition, noise)
            for own in (settings, {"precision": "fp32"}, {"precision": "int16"})
        )
        assert not torch.equal(wide, narrow)
        return torch.equal(result, narrow)

    assert is_int16(True)
    assert not is_int16(True, steps=2)
    assert not is_int16(True, precision="fp32")
    assert not is_int16(True, backend="torch")
    assert not is_int16(False)
    with pytest.raises(InputError, match="int16: expected backend native, got torch"):
        Model(model.spec, model.net, "torch", "int16")


def test_int16_follows_a_change_of_the_weights(trained):
    model, fresh = (fastdiff.load(trained("denoise"), "cpu", precision="int16") for _ in range(2))
    condition, noise = torch.randn(2, 1, 1, 32, 32)
    before = model.sampler(condition, noise)
    for one in (model, fresh):
        one.net.head.weight.data *= 2
    after = model.sampler(condition, noise)
    assert torch.equal(after, fresh.sampler(condition, noise)) and not torch.equal(after, before)
