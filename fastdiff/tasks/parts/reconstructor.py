"""The reconstructor: how a case becomes a result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Generic, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from fastdiff.errors import InputError, raise_all
from fastdiff.scans import Scan
from fastdiff.scans.case import Alignment, Case, load_case
from fastdiff.scans.discovery import UNCERTAINTY_DIRECTORY
from fastdiff.scans.formats.bids import prepare_derivative
from fastdiff.scans.pairing import ScanCollection, Sources, collect_cases, get_source_path, split_channels
from fastdiff.tasks.parts.examples import ConfigT
from fastdiff.tasks.parts.resizing import Sample, Size
from fastdiff.tasks.parts.roles import COARSE, list_input_roles


class Reconstruction(NamedTuple):
    result: Scan
    maps: Mapping[str, Scan] = {}  # by the suffix of their file names


class SliceRunner(Protocol):
    """Runs a model's sampler on its device. Only `download` waits for the device."""

    device: torch.device

    def upload(self, array: np.ndarray) -> Tensor:
        """A contiguous copy on the device, of the same type."""

    def download(self, tensors: Sequence[Tensor], destinations: Sequence[np.ndarray]) -> None:
        """Copy each tensor into its destination."""

    def run_batches(
        self, function: Callable[[slice, Sample], None], indices: range, size: Size, work_fraction: float
    ) -> None:
        """Call function(batch, sample) for consecutive batches of the slices `indices`, which are of `size`.

        `batch` counts from `indices.start`. The noise restarts at index 0, and otherwise continues from the
        previous call. `work_fraction` is these slices' part of the case, for the progress bar.
        """


class Reconstructor(ABC, Generic[ConfigT]):
    stacks_images = False  # a directory of numbered 2-D images is one volume

    def __init__(self, config: ConfigT, map_suffixes: Mapping[str, bool]) -> None:
        """`map_suffixes` names every map that the task can write, and tells whether it is requested."""
        self.config, self.layout, self.map_suffixes = config, config.layout, map_suffixes
        self.input_roles = list_input_roles(len(self.layout.inputs))

    def assign_roles(
        self, inputs: Sequence[ScanCollection], coarse: ScanCollection | None
    ) -> dict[str, ScanCollection]:
        if len(inputs) != len(self.input_roles):
            raise InputError(f"inputs: this model was trained on {len(self.input_roles)}, got {len(inputs)}")
        if self.layout.has_coarse and coarse is None:
            raise InputError("coarse: a refine model needs the masks to refine")
        if coarse is not None and not self.layout.has_coarse:
            raise InputError("coarse: only a refine model takes it")
        return dict(zip(self.input_roles, inputs, strict=True)) | ({} if coarse is None else {COARSE: coarse})

    def collect_cases(
        self, inputs: Sequence[ScanCollection], coarse: ScanCollection | None, skip_unpaired: bool
    ) -> tuple[dict[str, Sources], list[str]]:
        """The cases of these datasets, and a note for each that was skipped."""
        inputs = split_channels(inputs, count=len(self.input_roles))
        cases, errors, notes = collect_cases(
            self.assign_roles(inputs, coarse), self.stacks_images, skip_unpaired
        )
        raise_all(errors)
        return cases, notes

    def load(self, sources: Sources, alignment: Alignment) -> Case:
        """Read and check a case. This runs in a thread, while the previous case is reconstructed."""
        return load_case(sources, [COARSE], alignment)

    def locate_results(self, cases: Mapping[str, Sources], out: Path, task_name: str) -> Mapping[str, Path]:
        """The path, without a suffix, of each case's result that is not simply named after its case."""
        inputs = {name: get_source_path(next(iter(sources.values()))) for name, sources in cases.items()}
        return prepare_derivative(inputs, out, task_name, UNCERTAINTY_DIRECTORY) or {}

    def check_before_training(self, sources: Sources) -> None:
        """For a command that trains and then predicts: raise an InputError now if `load` would."""

    def needs_training(self, sources: Sources) -> bool:
        """For such a command: whether this case's result depends on the network."""
        return True

    def assign_training_roles(
        self, inputs: Sequence[ScanCollection], cases: Mapping[str, Sources]
    ) -> dict[str, ScanCollection]:
        """For such a command: the datasets to train on. `cases` are those of `inputs`."""
        return self.assign_roles(inputs, None)

    @abstractmethod
    def reconstruct(self, case: Case, runner: SliceRunner) -> Reconstruction: ...

    def list_report_scans(self, case: Case, reconstruction: Reconstruction) -> dict[str, Scan]:
        """By title, the scans that a report shows. They lie on the result's grid; maps come last."""
        return {"input": case.grid, "result": reconstruction.result}


def as_map(scan: Scan) -> Scan:
    """A map has its source's geometry, but not its range of values."""
    return replace(scan, storage_range=None, padding=None)
