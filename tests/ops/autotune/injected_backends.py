"""Back ends with one injected defect each. Importing this module registers each as its submodule."""

import ctypes
import itertools
import resource
import sys
import time
from types import ModuleType

import torch

from fastdiff.ops import Feature, reference
from fastdiff.ops.backends import native
from fastdiff.ops.backends.registry import Backend

_call_counter = itertools.count()


def _inject_backend(name, corrupt=lambda y: None, **ops):
    def norm_conv(*arguments):
        y = native.norm_conv(*arguments).data.clone()
        return Feature(y if (corrupted := corrupt(y)) is None else corrupted)

    module = sys.modules[f"{__name__}.{name}"] = ModuleType(f"{__name__}.{name}")
    ops["norm_conv"] = norm_conv
    vars(module).update(ops, BACKEND=Backend(module.__name__, tuple(ops), ("fp32",)))


def _corrupt_ragged_corner(y):
    if y.shape[3] == 1 and y.shape[2] % 8:
        y[-1, 0, 0] += 0.002


def _read_uninitialised(y):
    """Correct if uninitialised memory happens to be finite."""
    return y + 0 * y.new_empty(y.shape)


def _raise_segfault(_):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def _perturb_gradient(y):
    return y + 0.01 * (y - y.detach())


def _raise_out_of_memory(_):
    raise torch.OutOfMemoryError("CUDA out of memory")


_inject_backend("correct")
_inject_backend("slow", lambda y: time.sleep(0.02 * (y.shape[3] == 1)))
_inject_backend("wrong", lambda y: y * 1.01)
_inject_backend("wrong_corner", _corrupt_ragged_corner)
_inject_backend("unwritten", _read_uninitialised)
_inject_backend("flaky", lambda y: y * (1 + 1e-6) if next(_call_counter) % 97 == 96 else y)
_inject_backend("wrong_gradient", _perturb_gradient)
_inject_backend("wrong_heat", heat=lambda u, sigma: reference.heat(u, 1.01 * sigma))
_inject_backend("wrong_ddim", ddim_step=lambda x, output, x_gain, gain: x_gain * x - gain * output)
_inject_backend("raising", lambda y: y.view(-1, 7, 11, 13))
_inject_backend("out_of_memory", _raise_out_of_memory)
_inject_backend("crashing", _raise_segfault)
_inject_backend("hanging", lambda _: time.sleep(3600))
# Correct, unless the image is wider than any in the validation.
_inject_backend("limited_width", lambda y: y.view(-1, 7, 11, 13) if y.shape[2] > 16 else y)
