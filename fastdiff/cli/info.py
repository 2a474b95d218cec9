"""What `fastdiff info` prints."""

import platform
from pathlib import Path

import fastdiff


def describe_subject(subject: str | None) -> dict[str, str]:
    if subject is None:
        return describe_installation()
    from fastdiff import scans

    if not any((Path(subject) / name).exists() for name in ("model.json", "training/run.json")):
        return scans.describe_scan(scans.read(subject))
    from fastdiff.checkpoints import store
    from fastdiff.checkpoints.hub import locate_model
    from fastdiff.checkpoints.model_card import describe_model

    directory = locate_model(Path(subject))
    spec, weights = store.read_spec(directory), store.read_weights(directory)
    return describe_model(spec) | {"parameters": f"{sum(x.numel() for x in weights.values()):,}"}


def describe_installation() -> dict[str, str]:
    import torch

    from fastdiff import ops

    gpu_names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    return {
        "fastdiff": fastdiff.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "CPU engine": f"{ops.instruction_set()}, {torch.get_num_threads()} threads",
        "GPU": ", ".join(gpu_names) or "none",
    }
