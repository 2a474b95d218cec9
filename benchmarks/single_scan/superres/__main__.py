"""`fastdiff superres` against its baselines: python -m benchmarks.single_scan.superres DATA RESULTS [PART...]

The command sees one scan, and is not told its profile. Results are cached in the directory RESULTS.
The baselines need the package eclare.
"""

import functools
from itertools import islice
from pathlib import Path

import numpy as np
from scipy import ndimage

import fastdiff
from benchmarks.single_scan.common import (
    BASELINE_SECONDS,
    SPLIT,
    ResultCache,
    compute_gain_db,
    iterate_brains,
    run_parts,
)
from benchmarks.single_scan.superres import baselines, cases
from fastdiff import Scan

# One thread's work for about 45 seconds. Unlike a time, it gives the same result on a busy machine.
BUDGET = "--iterations", 1500


def compute_brain_gain_db(scan: Scan, thick: Scan, result: Scan) -> float:
    truth = scan.data[..., : result.shape[2]]
    cubic = baselines.interpolate_cubic(thick, np.arange(truth.shape[2]))
    return compute_gain_db((cubic - truth)[truth > 0], (result.data - truth)[truth > 0])


def benchmark_brains(data_directory: Path, cache: ResultCache) -> None:
    name, scan = next(iterate_brains(data_directory, SPLIT))
    for slicing, parameters in cases.SLICINGS.items():
        thick = cases.simulate_thick_slices(scan, *parameters)
        result = cache.run_command(f"{slicing} {name}", thick, "superres", *BUDGET)
        print(f"  {compute_brain_gain_db(scan, thick, result):+.2f} dB over cubic")


def benchmark_fusion(data_directory: Path, cache: ResultCache) -> None:
    """With the network that the part `brains` trained on the first stack."""
    name, scan = next(iterate_brains(data_directory, SPLIT))
    slicing, rng = "5 mm, square, 1 mm gap", np.random.default_rng(0)
    *stacks, moved = (
        cases.simulate_thick_slices(
            cases.move_scan(scan, rng) if index else scan, *cases.SLICINGS[slicing], axis
        )
        for index, axis in enumerate((2, 1, 0, 2))
    )
    cache.run_command(f"{slicing} {name}", stacks[0], "superres", *BUDGET)
    model = fastdiff.load(cache.directory / f"{slicing} {name} model")
    is_displaced = np.arange(moved.shape[2]) % 10 == 5
    displaced = moved.with_data(np.where(is_displaced, moved.data, stacks[0].data))
    for title, inputs in {
        "two stacks": stacks[:2],
        "three stacks": stacks,
        "three, with every tenth slice of the first displaced": [displaced, *stacks[1:]],
    }.items():
        result = model.predict(*inputs, fuse=True)
        assert isinstance(result, Scan)
        print(f"  {title}: {compute_brain_gain_db(scan, stacks[0], result):+.2f} dB over cubic", flush=True)


def benchmark_phantom(data_directory: Path, cache: ResultCache) -> None:
    thick, thin = (fastdiff.read(data_directory / f"phantom/{name}.nii.gz") for name in ("5mm", "1mm"))
    first = np.linalg.solve(thin.affine, thick.affine[:, 3])[2]  # in thin slices
    result = cache.run_command("phantom", thick, "superres", "--spacing", 1, *BUDGET).data
    positions = np.arange(result.shape[2])
    truth = ndimage.shift(thin.data.astype(np.float32), (0, 0, -first), mode="nearest")[..., positions]
    before, after = baselines.interpolate_cubic(thick, positions) - truth, result - truth
    fastdiff_error, cubic_error = (np.sqrt(np.mean(error**2)) for error in (after, before))
    gain = compute_gain_db(before, after)
    print(f"  error {fastdiff_error:.1f} HU, cubic's {cubic_error:.1f}: {gain:+.2f} dB")


def benchmark_clinical(data_directory: Path, cache: ResultCache) -> None:
    """Draw clinical.png. Striping shows as in-plane detail that varies between input slices."""
    from matplotlib.figure import Figure

    thick = fastdiff.read(next(data_directory.glob(f"clinical/{SPLIT}/*/flair.nii.gz")))
    result = cache.run_command("clinical", thick, "superres", "--spacing", 1, *BUDGET).data
    volumes, figure = (
        {"cubic": baselines.interpolate_cubic(thick, np.arange(result.shape[2])), "fastdiff": result},
        Figure((16, 8), layout="tight"),
    )
    for column, (name, volume) in zip(figure.subplots(2, 2).T, volumes.items(), strict=True):
        detail = np.diff(volume, axis=0).std((0, 1))[:-1].reshape(-1, round(thick.spacing[2])).mean(0)
        print(f"  {name}: detail at each position between input slices {np.round(detail / detail.max(), 2)}")
        for axes, plane in zip(column, (volume[140, 30:-30], volume[50:-50, 160]), strict=True):
            axes.imshow(
                plane.T,
                "gray",
                vmin=0,
                vmax=np.percentile(thick.data, 99.8),
                origin="lower",
                aspect=1 / thick.spacing[0],
            )
            axes.set(title=name, xticks=[], yticks=[])
    figure.savefig(cache.directory / "clinical.png")


def benchmark_eclare(data_directory: Path, cache: ResultCache) -> None:
    """At 4 mm, in a central column of the first brain, since it would take many minutes to predict one."""
    for name, scan in islice(iterate_brains(data_directory, SPLIT), 1):
        thick = cases.simulate_thick_slices(scan, 4, 4)
        column = tuple(slice(side // 2 - 20, side // 2 + 20) for side in scan.shape[:2])
        eclare_result = cache.run_baseline(
            f"eclare {name}",
            functools.partial(baselines.run_eclare_baseline, thick, column, BASELINE_SECONDS),
        )
        fastdiff_result = cache.run_command(f"4 mm {name}", thick, "superres", *BUDGET).data[column]
        count = min(fastdiff_result.shape[2], eclare_result.shape[2])
        cubic = baselines.interpolate_cubic(thick, np.arange(count))[column]
        truth, cubic, eclare_result, fastdiff_result = (
            x[4:-4, 4:-4, :count] for x in (scan.data[column], cubic, eclare_result, fastdiff_result)
        )
        gains = [
            compute_gain_db((cubic - truth)[truth > 0], (x - truth)[truth > 0])
            for x in (eclare_result, fastdiff_result)
        ]
        print("  over cubic: ECLARE {:+.2f} dB, fastdiff {:+.2f} dB".format(*gains))


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "brains": benchmark_brains,
            "fusion": benchmark_fusion,
            "phantom": benchmark_phantom,
            "clinical": benchmark_clinical,
            "eclare": benchmark_eclare,
        },
    )
