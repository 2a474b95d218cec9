"""The heat paper's three datasets, written as directories of PNGs: OUT/NAME/{train,test}/{images,labels}."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common.datasets import pair_paths
from fastdiff import scans
from fastdiff.evaluation import to_unit_range
from fastdiff.files import stage_output

Pairs = Iterator[tuple[str, np.ndarray, np.ndarray]]  # split, 8-bit image, boolean mask


def _resize_pair(image: np.ndarray, mask: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    planes = (Image.fromarray(x).resize((side, side), Image.BILINEAR) for x in (image, np.uint8(255) * mask))
    image, soft = map(np.asarray, planes)
    return image, soft > 127


def iterate_lidc(data: Path) -> Pairs:
    """64×64 crops, masked where two or more of four raters agree. Every fifth patient is a test case."""
    archive, rng = np.load(data / "lidc_64.npz"), np.random.default_rng(0)
    for index, (image, raters) in enumerate(zip(archive["image"], archive["raters"], strict=True)):
        top, left = rng.integers(25, size=2)  # the nodules are centred, which would leak their position
        padded = np.pad(image, 12, "reflect"), np.pad(np.bitwise_count(raters) >= 2, 12, "reflect")
        yield "train" if index % 5 else "test", *(x[top : top + 64, left : left + 64] for x in padded)


def iterate_stare(data: Path) -> Pairs:
    """Resized to 512×512 and split into 16 tiles."""
    for split in ("train", "test"):
        for paths in pair_paths(*(data / "stare" / split / role for role in ("images", "labels"))).values():
            image, mask = _resize_pair(scans.read(paths[0]).data, scans.read(paths[1]).data > 0, 512)
            for top, left in np.ndindex(4, 4):
                tile = np.s_[128 * top : 128 * top + 128, 128 * left : 128 * left + 128]
                yield split, image[tile], mask[tile]


def iterate_brats(data: Path) -> Pairs:
    """T1 slices that hold tumour, resized to 128×128."""
    for split in ("train", "test"):
        for paths in pair_paths(
            *(data / f"brats/{split}/*/{role}.nii.gz" for role in ("t1", "seg"))
        ).values():
            volume, masks = (scans.to_stack(scans.read(path), "axial")[0, :, 0] for path in paths)
            volume = (
                255 * to_unit_range(volume, scans.Intensity.parse("relative").compute_window(volume))
            ).round()
            for image, mask in zip(volume.astype(np.uint8), masks > 0, strict=True):
                if mask.any():
                    yield split, *_resize_pair(image, mask, 128)


SETUPS = {"lidc": iterate_lidc, "stare": iterate_stare, "brats": iterate_brats}


def prepare_dataset(name: str, data: Path, out: Path) -> Path:
    if not (out / name).exists():
        with stage_output(out / name) as directory:
            for index, (split, image, mask) in enumerate(SETUPS[name](data)):
                for role, pixels in {"images": image, "labels": np.uint8(255) * mask}.items():
                    (directory / split / role).mkdir(parents=True, exist_ok=True)
                    Image.fromarray(pixels).save(directory / split / role / f"{index:04}.png")
    return out / name


def list_cases(directory: Path) -> list[list[scans.Scan]]:
    """Each test case's image and true mask."""
    paths = pair_paths(directory / "test/images", directory / "test/labels")
    return [[scans.read(path) for path in pair] for pair in paths.values()]
