"""Rigid registration of real scans whose headers were moved: python -m benchmarks.quality.alignment DATA"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from fastdiff import InputError, Scan, read
from fastdiff.scans.registration import measure_displacement, register_rigid
from fastdiff.scans.scan import LPS_TO_RAS

MAX_SHIFT_MM, MAX_DEGREES, TOLERANCE_MM = 100, 20, 2
Pair = tuple[Path, Path, np.ndarray]  # the moving scan, the fixed one, and the true motion


def read_published_motion(path: Path) -> np.ndarray:
    """From a point of the FLAIR to the other sequence, in RAS+ mm."""
    transform, matrix = sitk.ReadTransform(path), np.eye(4)
    matrix[:3, 3] = transform.TransformPoint((0, 0, 0))
    matrix[:3, :3] = (
        np.array([transform.TransformPoint(step) for step in np.eye(3).tolist()]).T - matrix[:3, 3:]
    )
    return LPS_TO_RAS @ matrix @ LPS_TO_RAS


def iterate_pairs(data: Path, split: str) -> Iterator[Pair]:
    for case in sorted(data.glob(f"clinical/{split}/*")):
        for name in ("t1", "t2"):
            yield (
                case / f"{name}.nii.gz",
                case / "flair.nii.gz",
                read_published_motion(case / f"{name}_to_flair.txt"),
            )
    for case in sorted(data.glob(f"brats/{split}/*")):
        yield case / "t1.nii.gz", case / "t2.nii.gz", np.eye(4)
    for low_dose in sorted(data.glob(f"ct/{split}/low/*")):
        yield low_dose, low_dose.parents[1] / "full" / low_dose.name, np.eye(4)
    yield data / "phantom/5mm.nii.gz", data / "phantom/1mm.nii.gz", np.eye(4)


def draw_motion(scan: Scan, rng: np.random.Generator) -> np.ndarray:
    """A rotation about the scan's centre and a shift, each of a uniform size and direction."""
    axis, direction = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
    centre = (scan.affine @ [*(np.array(scan.shape[:3]) - 1) / 2, 1])[:3]
    motion = np.eye(4)
    motion[:3, :3] = Rotation.from_rotvec(axis * rng.uniform(0, MAX_DEGREES), degrees=True).as_matrix()
    motion[:3, 3] = centre - motion[:3, :3] @ centre + direction * rng.uniform(0, MAX_SHIFT_MM)
    return motion


def measure_error(moving: Scan, fixed: Scan, true_motion: np.ndarray, extra_motion: np.ndarray) -> float:
    """The mean error in mm over the fixed scan, after `extra_motion` of the header. NaN if it is rejected."""
    try:
        motion = register_rigid(replace(moving, affine=extra_motion @ moving.affine), fixed)
    except InputError:
        return np.nan
    expected = extra_motion @ true_motion
    return measure_displacement(np.linalg.solve(expected, np.eye(4) if motion is None else motion), fixed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="*", help="train, test or *")
    parser.add_argument("--repeats", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, errors, start = np.random.default_rng(options.seed), [], time.process_time()
    print("Mean error in mm, as scanned and after each random motion; nan is a rejection")
    for *paths, true_motion in iterate_pairs(options.data, options.split):
        moving, fixed = map(read, paths)
        motions = [np.eye(4), *(draw_motion(moving, rng) for _ in range(options.repeats))]
        errors.append([measure_error(moving, fixed, true_motion, motion) for motion in motions])
        print(paths[0].relative_to(options.data), np.round(errors[-1], 2), flush=True)
    moved = np.array(errors)[:, 1:]
    print(
        f"Of {moved.size} moved scans, {np.sum(moved <= TOLERANCE_MM)} are within {TOLERANCE_MM} mm, "
        f"{np.isnan(moved).sum()} rejected and {np.sum(moved > TOLERANCE_MM)} wrong; "
        f"{(time.process_time() - start) / np.size(errors):.1f} s each"
    )

    for pattern, other in (
        ("clinical/{}/*/flair.nii.gz", "t1"),
        ("brats/{}/*/t2.nii.gz", "t1"),
        ("sarcoma/{}/*/mr.nii.gz", "ct"),
    ):
        paths = sorted(options.data.glob(pattern.format(options.split)))
        pairs = list(combinations(paths, 2) if len(paths) < 5 else pairwise(paths))
        errors = [
            measure_error(read(a.with_name(f"{other}.nii.gz")), read(b), np.eye(4), np.eye(4))
            for a, b in pairs
        ]
        print(f"{pattern}: {np.isnan(errors).sum()} of {len(pairs)} pairs of two patients are rejected")


if __name__ == "__main__":
    main()
