"""Versioned JSON files and checksummed tensor files, written atomically."""

import json
import operator
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fastdiff.checkpoints.migration import FORMAT
from fastdiff.config.base import format_validation_error
from fastdiff.errors import InputError
from fastdiff.files import stage_output

_METADATA_KEY = "fastdiff"  # the only key of a tensor file's metadata, as several are written in any order


@contextmanager
def wrap_damage_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RuntimeError,
        SafetensorError,
    ) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else str(error)
        raise InputError(
            f"{path}: is missing, truncated or damaged: {' '.join(cause.split())[:300]}"
        ) from error


def write_json(path: Path, fields: Mapping[str, Any]) -> None:
    with stage_output(path) as staging_path:
        staging_path.write_text(json.dumps({"format": FORMAT, **fields}, indent=1) + "\n", "utf-8")


def read_json(path: Path) -> dict[str, Any]:
    with wrap_damage_errors(path):
        fields = json.loads(path.read_bytes())
        if (version := operator.index(fields["format"])) > FORMAT:
            raise InputError(
                f"{path}: has format {version}, and this fastdiff reads up to {FORMAT}; upgrade it"
            )
        return fields


def compute_checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> str:
    total = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].cpu().reshape(-1).view(torch.uint8).numpy().data, total)
    return str(total)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> None:
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # safetensors rejects tensors that share memory, as a custom network's tied weights do.
    use_counts = Counter(x.untyped_storage().data_ptr() for x in tensors.values())
    tensors |= {
        name: x.clone() for name, x in tensors.items() if use_counts[x.untyped_storage().data_ptr()] > 1
    }
    header = {_METADATA_KEY: json.dumps({**metadata, "checksum": compute_checksum(tensors, metadata)})}
    with stage_output(path) as staging_path:
        try:
            safetensors.torch.save_file(tensors, staging_path, header)
        except SafetensorError as error:
            raise OSError(str(error)) from error
        staging_path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private to its owner


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and the metadata. They are copies: a memory map would change with the file."""
    with wrap_damage_errors(path), safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = file.metadata() or {}
        metadata = json.loads(header[_METADATA_KEY]) if _METADATA_KEY in header else header
        if (stored := metadata.pop("checksum", None)) is None:
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise ValueError("it holds NaN or infinity")
        elif stored != compute_checksum(tensors, metadata):
            raise ValueError("its checksum does not match")
    return tensors, metadata
