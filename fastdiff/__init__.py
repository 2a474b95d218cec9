"""Few-step diffusion for medical images. Names load on first use, so importing this is instant."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastdiff import ops
    from fastdiff.api import denoise, load, superres, train
    from fastdiff.diffusion import Sampler, Schedule
    from fastdiff.errors import InputError
    from fastdiff.evaluation import evaluate
    from fastdiff.inference.model import Model
    from fastdiff.nets import from_diffusers
    from fastdiff.scans import Scan, read, write

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Model",
    "Sampler",
    "Scan",
    "Schedule",
    "denoise",
    "evaluate",
    "from_diffusers",
    "load",
    "ops",
    "read",
    "superres",
    "train",
    "write",
]

_MODULES = {
    "InputError": "errors",
    "Model": "inference.model",
    "Sampler": "diffusion",
    "Scan": "scans",
    "Schedule": "diffusion",
    "denoise": "api",
    "evaluate": "evaluation",
    "from_diffusers": "nets",
    "load": "api",
    "read": "scans",
    "superres": "api",
    "train": "api",
    "write": "scans",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("fastdiff.ops")
    if name in _MODULES:
        return getattr(importlib.import_module(f"fastdiff.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'fastdiff' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
