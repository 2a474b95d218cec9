"""What int16 costs a trained model of each task on the test cases: python -m benchmarks.quality.int16 DATA"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage

import fastdiff
from benchmarks.common.datasets import make_parser, print_row, resolve_dataset, train_or_resume
from benchmarks.quality.recipes import iterate_image_cases
from benchmarks.single_scan.common import iterate_brains
from benchmarks.single_scan.superres.cases import simulate_thick_slices
from fastdiff import Model, Scan


def inject_metal(low: Scan, full: Scan, hounsfield: float) -> tuple[Scan, Scan, Scan]:
    """A rod and a wire in the body, padding round it, and a mask of the tissue within 8 pixels of them."""
    i, j, _ = np.indices(low.shape) - np.array(low.shape)[:, None, None, None] // 2
    metal = (np.hypot(i - 5, j + 40) < 7) | ((i == 10) & (j == -10))
    outside = np.hypot(i, j) > low.shape[0] / 2
    near_metal = ndimage.binary_dilation(metal, np.ones((17, 17, 1))) & ~metal
    corrupted = (
        np.select([metal, outside], [hounsfield, -3024], x.data).astype(np.float32) for x in (low, full)
    )
    return *(Scan(values, low.affine) for values in corrupted), Scan(near_metal.astype(np.uint8), low.affine)


def compute_psnr(
    cases: list[tuple[Scan, ...]], model: Model, new: slice = slice(None), **options: Any
) -> float:
    """A case is an input, its truth and perhaps a region. `new` picks the slices that are scored."""
    scores = []
    for source, truth, *region in cases:
        values = model.predict(source, **options).data[..., new][..., : truth.shape[2]]
        result, expected = (Scan(x[..., : values.shape[2]], truth.affine) for x in (values, truth.data))
        scores.append(fastdiff.evaluate(result, expected, region=region or None)["mean"]["psnr"])
    return float(np.mean(scores))


def compute_dice(scans: str, truth: str, model: Model, **options: Any) -> float:
    return fastdiff.evaluate(model.predict(scans, **options), truth, masks=True)["mean"]["dice"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=0.3)
    args = parser.parse_args()

    def compare_precisions(
        name: str, task: str, inputs: Any, target: Any, scores: dict[str, Callable], **options: Any
    ):
        model = train_or_resume(args.out / name, task, inputs, target, minutes=args.minutes, **options)
        for label, score in scores.items():
            fp32_score, int16_score = (
                score(Model(model.spec, model.net, precision=p)) for p in ("fp32", "int16")
            )
            print_row(
                name,
                label,
                f"{fp32_score:.4f}",
                f"{fp32_score - int16_score:+.5f}",
                "passed" if model.spec.calibration.int16 else "failed",
            )

    print_row("Model", "Score", "fp32", "Lost in int16", "Validation")
    data, ct = args.data, [*iterate_image_cases(args.data, "denoise")]
    denoising = {"PSNR": partial(compute_psnr, ct)} | {
        f"PSNR beside {value} HU": partial(
            compute_psnr, [inject_metal(*case, value) for case in ct], unchecked=True
        )
        for value in (3071, 30000)
    }
    compare_precisions("denoise", "denoise", *resolve_dataset(data, "denoise", "train"), denoising)
    compare_precisions("self-denoise", "denoise", [ct[0][0]], None, denoising)
    for task, new in (("translate", slice(None)), ("superres", slice(1, None, 2))):
        score = partial(compute_psnr, [*iterate_image_cases(data, task)], new=new)
        compare_precisions(task, task, *resolve_dataset(data, task, "train"), {"PSNR": score})
    _, thin = next(iterate_brains(data, "test"))
    thick = simulate_thick_slices(thin, 4, 4)
    compare_precisions(
        "self-superres", "superres", [thick], None, {"PSNR": partial(compute_psnr, [(thick, thin)])}
    )

    (flair, seg, tool), (test_flair, truth, coarse) = (
        [str(data / f"brains/{split}/*/{name}.nii.gz") for name in ("flair", "seg", "tool")]
        for split in ("train", "test")
    )
    compare_precisions("segment", "segment", [flair], seg, {"Dice": partial(compute_dice, test_flair, truth)})
    refined = partial(compute_dice, test_flair, truth, coarse=coarse, strength=0.9)
    compare_precisions("refine", "refine", [flair], seg, {"Dice": refined}, coarse=tool)


if __name__ == "__main__":
    main()
