import sys
from types import SimpleNamespace

import pytest
import torch

from fastdiff import InputError, ops
from fastdiff.ops.backends.registry import BACKENDS, OPS, Backend, load_op_module


@pytest.mark.parametrize("name", BACKENDS)
def test_every_op_resolves_to_the_back_end_that_declares_it(name):
    for op in OPS:
        module = load_op_module(name, op)
        assert callable(getattr(module, op))
        assert (module.__name__ == BACKENDS[name].module) == (op in BACKENDS[name].ops)


def test_an_unknown_op_is_an_error():
    with pytest.raises(ValueError, match="got 'norm_cov'"):
        load_op_module("torch", "norm_cov")


@pytest.mark.parametrize(("declared", "defined"), [("heat", "haet"), ("haet", "heat")])
def test_a_misspelt_op_in_a_back_end_is_an_error(declared, defined, monkeypatch):
    module = SimpleNamespace(BACKEND=Backend("fake.backend", (declared,), ("fp32",)), **{defined: print})
    monkeypatch.setitem(sys.modules, "fake.backend", module)
    with pytest.raises(TypeError, match=r"differ in .*heat"):
        load_op_module("fake.backend", "heat")


def test_an_undeclared_precision_is_rejected():
    with pytest.raises(InputError, match=r"precision fp16: expected backend torch or .*, got native"):
        ops.using("native", "fp16")


def test_an_undeclared_device_is_rejected(monkeypatch):
    monkeypatch.setitem(BACKENDS, "triton", BACKENDS["triton"]._replace(device_types=("cuda",)))
    with pytest.raises(InputError, match="expected tensors on cuda, got cpu"), ops.using("triton"):
        ops.ddim_step(torch.ones(1), torch.ones(1), 0.1, 0.2)
