"""Fast-DDPM's three data sets at a scale, as volumes in [0, 1]: DIRECTORY/{train,test}/{input,target}."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.common.datasets import IMAGE_DATASETS, pair_paths
from benchmarks.papers.runs import Setup, subsample_evenly
from benchmarks.papers.scales import ImageData
from fastdiff import scans
from fastdiff.evaluation import to_unit_range
from fastdiff.files import stage_output
from fastdiff.scans.intensity import suggest_intensity

# The authors' processed data, which is used where DATA holds it.
_OFFICIAL = {
    "denoise": (["LD_FD_CT_{}/**/*_ld.png"], "LD_FD_CT_{}/**/*_fd.png"),
    "translate": (["Brats_{}/A"], "Brats_{}/B"),
    "superres": ([], "PMUB-{}"),
}


def _resolve_datasets(data: Path, task: str, split: str) -> list[Path]:
    is_official = (data / Path(_OFFICIAL[task][1].format(split)).parts[0]).exists()
    inputs, target = (_OFFICIAL if is_official else IMAGE_DATASETS)[task]
    return [data / pattern.format(split) for pattern in (*inputs, target)]


def _to_stack(scan: scans.Scan) -> np.ndarray:
    return scans.to_stack(scan, "axial")[0, :, 0].astype(np.float32)


def _load_scaled_case(paths: tuple[Path, ...], task: str, scale: ImageData) -> list[np.ndarray]:
    """A case's input, if it has one, and its target; each (S, H, W)."""
    read = [scans.read(path) for path in paths]
    stacks = [F.avg_pool2d(torch.from_numpy(_to_stack(scan)), scale.binning).numpy() for scan in read]
    windows = [
        scale.ct_window if rule.mode == "ct" and scale.ct_window else rule.compute_window(stack)
        for rule, stack in zip(map(suggest_intensity, read), stacks, strict=True)
    ]
    if task == "denoise":
        stacks[0], windows[0] = stacks[1] + scale.noise_gain * (stacks[0] - stacks[1]), windows[1]
    return [to_unit_range(stack, window) for stack, window in zip(stacks, windows, strict=True)]


def prepare_dataset(setup: Setup, task: str) -> Path:
    """A case is CASE-0.nii. Where one slice in n is kept, the other slices make n − 1 more volumes."""
    scale = setup.scale[task].data
    directory, step = setup.get_cache_path("data", task, scale), scale.slice_step
    if not directory.exists():
        with stage_output(directory) as staging_path:
            for split in ("train", "test"):
                cases = pair_paths(*_resolve_datasets(setup.data, task, split), stacks=task == "superres")
                for index, paths in enumerate(cases.values()):
                    stacks = _load_scaled_case(paths, task, scale)
                    for role, stack in zip(("input", "target")[-len(stacks) :], stacks, strict=True):
                        for first in range(step):
                            path = staging_path / split / role / f"{index:05}-{first}.nii"
                            scans.write(scans.Scan(stack[first::step].T), path)
    return directory


def select_validation_cases(setup: Setup, task: str) -> tuple[str, ...] | None:
    """The trainer cannot know which volumes are one patient's, so it is given two patients to validate on."""
    directory = prepare_dataset(setup, task) / "train/target"
    names = sorted(path.stem for path in directory.glob("0000[01]-*"))
    return tuple(names) if len(names) > 2 else None


def load_test_slices(setup: Setup, task: str) -> list[tuple[Tensor, Tensor]]:
    """Test conditions (C, H, W) and truths (1, H, W), in [−1, 1]."""
    directory, pairs = prepare_dataset(setup, task) / "test", []

    def read_volume(path: Path) -> Tensor:
        return 2 * torch.from_numpy(_to_stack(scans.read(path))) - 1

    for path in sorted((directory / "target").iterdir()):
        truth = read_volume(path)
        if task == "superres":
            pairs += [(truth[i - 1 : i + 2 : 2], truth[i : i + 1]) for i in range(1, len(truth) - 1)]
        else:
            pairs += zip(read_volume(directory / "input" / path.name).split(1), truth.split(1), strict=True)
    return subsample_evenly(pairs, pairs[0][1].numel(), setup.scale[task].pixels)
