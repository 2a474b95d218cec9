"""The default recipes on the test cases: python -m benchmarks.quality.recipes DATA [--parts PART...]"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.stats import spearmanr
from torch import nn

import fastdiff
from benchmarks.common.datasets import (
    IMAGE_DATASETS,
    make_parser,
    pair_paths,
    print_row,
    resolve_dataset,
    train_or_resume,
)
from fastdiff import Model, Scan, scans
from fastdiff.evaluation import texture_distance, to_unit_range

Train = Callable[..., Model]  # of a run's name, the task, the inputs, the target and further options


def iterate_image_cases(data: Path, task: str, split: str = "test") -> Iterator[tuple[Scan, Scan]]:
    """Each input and truth. Super-resolution is given every other slice, and must find the rest."""
    inputs, target = resolve_dataset(data, task, split)
    for paths in pair_paths(*inputs, target).values():
        source, truth = fastdiff.read(paths[0]), fastdiff.read(paths[-1])
        if not inputs:
            source = Scan(truth.data[..., ::2], truth.affine @ np.diag([1, 1, 2, 1]))
            truth = Scan(truth.data[..., 1:-1:2], source.affine)
        yield source, truth


def _select_new_slices(task: str, result: Scan, truth: Scan) -> Scan:
    return truth.with_data(result.data[..., 1::2]) if task == "superres" else result


def _scale_to_unit_range(task: str, result: Scan, truth: Scan) -> tuple[np.ndarray, np.ndarray, float]:
    """Both as `evaluate` scales them, and the width of the result's window."""
    rule = scans.Intensity.parse("ct" if task == "denoise" else "relative")
    values, expected = (scans.to_stack(scan, "axial")[0, :, 0] for scan in (result, truth))
    low, high = rule.compute_window(values if task == "translate" else expected)
    return (
        to_unit_range(values, (low, high), False),
        to_unit_range(expected, rule.compute_window(expected), False),
        high - low,
    )


def format_image_scores(data: Path, task: str, model: Model | None, **options: int) -> str:
    rows = []
    for source, truth in iterate_image_cases(data, task):
        if model:
            result = _select_new_slices(task, model.predict(source, **options), truth)
        else:
            between = (source.data[..., 1:].astype(np.float32) + source.data[..., :-1]) / 2
            result = truth.with_data(between) if task == "superres" else source
        scores = fastdiff.evaluate(result, truth, intensity="shared" if task == "superres" else None)["mean"]
        rows.append(
            (scores["psnr"], scores["ssim"], texture_distance(*_scale_to_unit_range(task, result, truth)[:2]))
        )
    return "{:.2f} / {:.3f} / {:.2f}".format(*np.mean(rows, 0))


def measure_calibration(task: str, model: Model, source: Scan, truth: Scan) -> tuple[float, float]:
    """In the foreground: the coverage of result ± 1.645·std, and the rank correlation of error and std."""
    result, std = (
        _select_new_slices(task, x, truth) for x in model.predict_with_uncertainty(source, samples=4)
    )
    values, expected, width = _scale_to_unit_range(task, result, truth)
    inside = scans.to_stack(truth, "axial")[0, :, 0] > (-500 if task == "denoise" else 0)
    error, deviation = abs(values - expected)[inside], scans.to_stack(std, "axial")[0, :, 0][inside] / width
    return float(np.mean(error <= 1.645 * deviation)), spearmanr(error, deviation)[0]


def benchmark_image_task(data: Path, train_model: Train, task: str) -> Model:
    model = train_model(task, task, *resolve_dataset(data, task, "train"))
    print_row(task, "input", format_image_scores(data, task, None))
    for steps in (1, 2, 4, 10):
        default = " (default)" * (steps == model.spec.steps)
        print_row(task, f"{steps} steps{default}", format_image_scores(data, task, model, steps=steps))
    coverages, ranks = np.transpose(
        [measure_calibration(task, model, *case) for case in iterate_image_cases(data, task)]
    )
    print_row(
        task,
        f"coverage {coverages.mean():.1%}, by case {coverages.round(2)}; rank correlation {ranks.mean():.2f}",
    )
    return model


def benchmark_denoise(data: Path, train_model: Train) -> None:
    model = benchmark_image_task(data, train_model, "denoise")
    for gain in (0.25, 1, 4):
        for low, full in iterate_image_cases(data, "denoise"):
            noisy = low.with_data(full.data + gain * (low.data.astype(np.float32) - full.data))
            scores = fastdiff.evaluate(model.predict(noisy), full, baseline=noisy)["mean"]
            print_row(f"{gain} times the noise", f"{scores['psnr'] - scores['baseline']['psnr']:+.2f} dB")


def _resolve_study(data: Path, study: str, split: str, *names: str) -> list[str]:
    return [str(data / study / split / f"*/{name}.nii.gz") for name in names]


def _predict_all(model: Model, inputs: list[str], **masks: str) -> list[Scan]:
    results = model.predict(*inputs, **masks)
    return results if isinstance(results, list) else [results]


def benchmark_sarcoma(data: Path, train_model: Train) -> None:
    (*inputs, target), (*test_inputs, truth) = (
        _resolve_study(data, "sarcoma", s, "mr", "ct") for s in ("train", "test")
    )
    results = _predict_all(train_model("sarcoma", "translate", inputs, target), test_inputs)
    water = [result.with_data(0 * result.data) for result in results]
    scores = fastdiff.evaluate(
        results, truth, baseline=water, region="body", align="deformable", image=test_inputs[0]
    )
    for name, case in (scores["cases"] | {"mean": scores["mean"]}).items():
        print_row(name, f"{case['mae']:.1f} HU", f"water: {case['baseline']['mae']:.1f} HU")


def benchmark_clinical(data: Path, train_model: Train) -> None:
    studies = (_resolve_study(data, "clinical", split, "t1", "t2", "flair") for split in ("train", "test"))
    (*inputs, target), (*test_inputs, truth) = studies
    results = _predict_all(train_model("clinical", "translate", inputs, target), test_inputs)
    for name, result in {"the model": results, "the T1": test_inputs[0], "the T2": test_inputs[1]}.items():
        scores = fastdiff.evaluate(result, truth, align="rigid", region="overlap")["mean"]
        print_row(name, f"{scores['psnr']:.2f} / {scores['ssim']:.3f}")


def measure_tumour_contrast(image: np.ndarray, tumour: np.ndarray, brain: np.ndarray) -> float:
    """The tumour's mean over that of the brain within 8 voxels of it, less 1."""
    surroundings = (ndimage.distance_transform_edt(~tumour) <= 8) & brain & ~tumour
    return float(image[tumour].mean() / image[surroundings].mean() - 1)


def benchmark_tumour(data: Path, train_model: Train) -> None:
    *inputs, target = _resolve_study(data, "brats", "train", "t1", "t2", "flair")
    model, ratios = train_model("tumour", "translate", inputs, target), []
    for paths in pair_paths(*_resolve_study(data, "brats", "test", "t1", "t2", "flair", "seg")).values():
        t1, t2, flair, labels = map(fastdiff.read, paths)
        actual, expected = (
            measure_tumour_contrast(scan.data, labels.data > 0, flair.data > 0)
            for scan in (model.predict(t1, t2), flair)
        )
        ratios.append(actual / expected)
    print_row("tumour contrast kept", f"{np.mean(ratios):.0%}", f"by case {np.round(ratios, 2)}")


def load_manual_networks() -> dict[str, Callable[[int, int], nn.Module]]:
    """The network factories that docs/python.md defines."""
    manual, names = (Path(__file__).parents[2] / "docs/python.md").read_text(), {}
    exec(re.findall(r"(from monai\.networks.*?)fastdiff\.train", manual, re.DOTALL)[0], names)
    return {name: value for name, value in names.items() if name.startswith("make_")}


def benchmark_custom(data: Path, train_model: Train) -> None:
    print_row("input", format_image_scores(data, "denoise", None))
    for name, factory in load_manual_networks().items():
        model = train_model(
            name, "denoise", *resolve_dataset(data, "denoise", "train"), network=factory, minutes=1
        )
        print_row(name, format_image_scores(data, "denoise", model))


def _select_largest_component(mask: Scan) -> Scan:
    components, _ = ndimage.label(mask.data)
    return mask.with_data(
        mask.data * (components == np.bincount(components[components > 0], minlength=1).argmax())
    )


def benchmark_brains(data: Path, train_model: Train) -> None:
    studies = (_resolve_study(data, "brains", split, "flair", "seg", "tool") for split in ("train", "test"))
    (flair, target, coarse), (test_inputs, truth, tool) = studies
    model = train_model("brains", "refine", [flair], target, coarse=coarse)
    print_row(f"strength {model.spec.calibration.strength}; clean-up: {model.spec.calibration.cleanup}")
    masks = [fastdiff.read(path) for (path,) in pair_paths(tool).values()]
    results = {"the tool": masks, "its largest component": [*map(_select_largest_component, masks)]}
    for name, result in (results | {"refined": _predict_all(model, [test_inputs], coarse=tool)}).items():
        print_row(name, f"{fastdiff.evaluate(result, truth, masks=True)['mean']['dice']:.4f}")


def main() -> None:
    parts = {
        task: lambda data, train_model, task=task: benchmark_image_task(data, train_model, task)
        for task in IMAGE_DATASETS
    }
    parts |= {
        part.__name__.removeprefix("benchmark_"): part
        for part in (
            benchmark_denoise,
            benchmark_sarcoma,
            benchmark_clinical,
            benchmark_tumour,
            benchmark_custom,
            benchmark_brains,
        )
    }
    parser = make_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--parts", nargs="+", choices=parts, default=[*parts])
    args = parser.parse_args()

    def train_model(name: str, *arguments: object, minutes: float = args.minutes, **options: object) -> Model:
        return train_or_resume(args.out / f"{name}-{minutes:g}", *arguments, minutes=minutes, **options)

    for name in args.parts:
        parts[name](args.data, train_model)


if __name__ == "__main__":
    main()
