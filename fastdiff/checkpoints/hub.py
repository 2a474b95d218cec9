"""Finding a model's directory, on disk or on the Hugging Face Hub."""

import re
from pathlib import Path

from fastdiff.checkpoints.store import SPEC_FILE, WEIGHTS_FILE
from fastdiff.errors import InputError, get_first_line, import_extra

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate_model(model: str | Path) -> Path:
    path = Path(model).expanduser()
    if (path / SPEC_FILE).is_file():
        return path
    if path.exists():
        hint = "; for an official checkpoint, run `fastdiff import` first" if path.suffix == ".pth" else ""
        raise InputError(f"{path}: expected a model directory with a {SPEC_FILE}{hint}")
    # A mistyped path under a directory that exists is not sent to the Hub.
    if isinstance(model, Path) or not _HUB_ID.fullmatch(model) or path.parent.exists():
        raise InputError(f"{path}: no such model directory")
    hub = import_extra("huggingface_hub", "hub", f"{model} is not a directory, and fetching it from the Hub")
    try:
        return Path(hub.snapshot_download(model, allow_patterns=[SPEC_FILE, WEIGHTS_FILE]))
    except Exception as error:  # the client also raises the errors of whichever HTTP library it uses
        raise InputError(
            f"{model}: no such model directory, and the download from the Hugging Face Hub failed: "
            f"{type(error).__name__}: {get_first_line(error)}"
        ) from error
