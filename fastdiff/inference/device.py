"""Where this process computes, and its rank among those that torchrun started."""

import logging
import os

import torch

from fastdiff.errors import InputError, get_first_line


def get_torchrun_variable(name: str, default: int) -> int:
    """RANK, LOCAL_RANK or WORLD_SIZE. Job scripts also set these, so they count only under torchrun."""
    return int(os.environ.get(name, default)) if "TORCHELASTIC_RUN_ID" in os.environ else default


def choose_device(name: str | torch.device | None) -> torch.device:
    """By default a GPU if torch can use one, and under torchrun this process's own."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", get_torchrun_variable("LOCAL_RANK", 0))
        torch.ones(1, device=device).add(1).item()  # zeros would need no kernel
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        if name or get_torchrun_variable("WORLD_SIZE", 1) > 1:  # processes cannot mix CPUs and GPUs
            raise InputError(f"device {name or 'cuda'}: cannot be used: {get_first_line(error)}") from error
        logging.getLogger(__name__).warning(
            f"Using the CPU, as torch cannot use the GPU: {get_first_line(error)}"
        )
        return torch.device("cpu")
    return device
