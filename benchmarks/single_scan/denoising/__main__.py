"""`fastdiff denoise` against its baselines: python -m benchmarks.single_scan.denoising DATA RESULTS [PART...]

The command runs with default options and sees one scan. Results are cached in the directory RESULTS.
The baselines need the packages bm3d, bm4d, antspyx and dipy, which are not dependencies of fastdiff.
"""

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage

import fastdiff
from benchmarks.single_scan.common import (
    BASELINE_SECONDS,
    SPLIT,
    ResultCache,
    compute_gain_db,
    run_parts,
)
from benchmarks.single_scan.denoising import baselines, cases


def compute_case_gain(case: cases.NoisyCase, result: np.ndarray) -> float:
    """For a CT, as `evaluate` gives it. For a brain, inside it and in the baselines' slices."""
    if not case.rician:
        scores = fastdiff.evaluate(case.truth.with_data(result), case.truth, baseline=case.scan)["mean"]
        return float(scores["psnr"] - scores["baseline"]["psnr"])
    noisy, denoised, truth = (
        x[..., baselines.SCORED_BRAIN_SLICES] for x in (case.scan.data, result, case.truth.data)
    )
    return compute_gain_db((noisy - truth)[truth > 0], (denoised - truth)[truth > 0])


def iterate_noisy_cases(data_directory: Path) -> Iterator[tuple[str, cases.NoisyCase]]:
    """The first case of each noise type, since the baselines take minutes for each."""
    for iterate_cases in (cases.iterate_low_dose, cases.iterate_correlated, cases.iterate_rician):
        case = next(iterate_cases(data_directory, SPLIT))
        yield f"{iterate_cases.__name__.removeprefix('iterate_')} {case.name}", case


def benchmark_baselines(data_directory: Path, cache: ResultCache) -> None:
    for name, case in iterate_noisy_cases(data_directory):
        methods: dict[str, Callable[[], np.ndarray]] = {
            f"non-local means, h = {h}σ": functools.partial(baselines.run_non_local_means, case, h)
            for h in (0.4, 0.6, 0.9)
        }
        methods["BM3D"] = functools.partial(baselines.run_bm3d, case, False)
        if not case.rician:
            methods["BM3D, true spectrum"] = functools.partial(baselines.run_bm3d, case, True)
        methods["Noise2Void"] = functools.partial(baselines.run_noise2void, case, BASELINE_SECONDS)
        for method, compute in methods.items():
            gain = compute_case_gain(case, cache.run_baseline(f"{name} {method}", compute))
            print(f"{name}, {method}: {gain:+.2f} dB")


def benchmark_gain(data_directory: Path, cache: ResultCache) -> None:
    for name, case in iterate_noisy_cases(data_directory):
        result = cache.run_command(name, case.scan, "denoise").data
        print(f"  fastdiff: {compute_case_gain(case, result):+.2f} dB")
        if case.rician:
            errors = ((x - case.truth.data)[case.truth.data > 0] for x in (case.scan.data, result))
            print(f"  in the whole brain: {compute_gain_db(*errors):+.2f} dB")
            before, after = (x[case.truth.data == 0].mean() / case.sigma for x in (case.scan.data, result))
            print(f"  the mean where there is no signal: {before:.2f}σ, then {after:.2f}σ")


def benchmark_lesions(data_directory: Path, cache: ResultCache) -> None:
    """A lesion's contrast is what it adds to the result of the model that was trained with it in the scan."""
    for name, scan, added, labels, uniform in cases.iterate_lesion_cases(data_directory, SPLIT):
        result = cache.run_command(f"lesions {name}", scan.with_data(scan.data + added), "denoise").data
        without = fastdiff.load(cache.directory / f"lesions {name} model").predict(scan).data
        retained_contrast = [
            (result - without)[labels == n].mean() / added[labels == n].mean() for n in np.unique(labels)[1:]
        ]
        before, after = (np.mean([x[box].std() for box in uniform]) for x in (scan.data, result))
        shifts = np.array([(result - scan.data)[box].mean() for box in uniform])
        print(
            f"  {len(uniform)} uniform squares: standard deviation {before:.1f} to {after:.1f} HU; "
            f"mean moved by {shifts.mean():+.2f} HU, and at most {abs(shifts).max():.2f}\n"
            f"  {len(retained_contrast)} lesions keep {np.mean(retained_contrast):.0%}; "
            f"median {np.median(retained_contrast):.0%}, minimum {min(retained_contrast):.0%}"
        )


def count_specks(result: np.ndarray, noise_std: float) -> int:
    """Blobs in a uniform phantom's `result` whose local contrast exceeds half of `noise_std`."""
    contrast = abs(ndimage.gaussian_filter(result, (1, 1, 0)) - ndimage.gaussian_filter(result, (4, 4, 0)))
    return int(ndimage.label(contrast > noise_std / 2)[1])


def benchmark_specks(data_directory: Path, cache: ResultCache) -> None:
    """In uniform tissue with correlated noise of 20 HU, where every blob is false."""
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((256, 256, 4)), (0.6, 0.6, 0))
    phantom = fastdiff.Scan(50 + 20 * noise / noise.std(), np.diag([1.0, 1, 3, 1]))
    result = cache.run_command("specks", phantom, "denoise", "--iterations", 300).data
    print(f"  {count_specks(phantom.data, 20)} specks, then {count_specks(result, 20)}")


def benchmark_real(data_directory: Path, cache: ResultCache, is_baseline: bool = False) -> None:
    for case in cases.iterate_real_cases(data_directory):
        is_series = case.scan.data.ndim == 4
        select = cases.subtract_pairs if is_series else np.asarray
        methods = (
            {"MP-PCA": baselines.run_mp_pca}
            if is_series
            else {"BM4D": baselines.run_bm4d, "ANTs": baselines.run_ants}
        )
        for method in methods if is_baseline else ["fastdiff"]:
            start = time.process_time()
            if is_baseline:
                result = methods[method](case)
                method += f" ({time.process_time() - start:.1f} s of CPU)"
            else:
                result = cache.run_command(case.name, case.scan, "denoise").data
            errors = ((select(x) - case.reference)[case.mask] for x in (case.scan.data, result))
            print(f"{case.name}, {method}: {compute_gain_db(*errors):+.2f} dB")


if __name__ == "__main__":
    run_parts(
        __doc__,
        {
            "gain": benchmark_gain,
            "baselines": benchmark_baselines,
            "lesions": benchmark_lesions,
            "specks": benchmark_specks,
            "real": benchmark_real,
            "real_baselines": functools.partial(benchmark_real, is_baseline=True),
        },
    )
