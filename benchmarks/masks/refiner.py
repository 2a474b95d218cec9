"""The default refiner, trained without coarse masks. Mean Dice over the test images.

correction: on whole STARE images, from an early-stopped segmenter's, corrupted and true masks.
cascade: on the three datasets, from a trained segmenter's masks, against training it twice as long.
"""

import numpy as np

from benchmarks.common.datasets import make_parser, print_row, train_or_resume
from benchmarks.masks.corruptions import CORRUPTIONS
from benchmarks.masks.data import SETUPS, list_cases, prepare_dataset
from fastdiff.evaluation import dice


def compute_mean_dice(masks, cases):
    scores = [dice(mask.data > 0, truth.data > 0) for mask, (_, truth) in zip(masks, cases, strict=True)]
    return f"{np.mean(scores):.3f}"


def refine_masks(refiner, masks, cases):
    return [refiner.predict(image, coarse=mask) for mask, (image, _) in zip(masks, cases, strict=True)]


def make_trainer(directory, out):
    def train_model(task, **budget):
        name = "-".join([directory.name, task, *(f"{key}={value}" for key, value in budget.items())])
        return train_or_resume(
            out / name, task, directory / "train/images", directory / "train/labels", **budget
        )

    return train_model


def benchmark_correction(args):
    train_model, cases = (
        make_trainer(args.data / "stare", args.out / "whole"),
        list_cases(args.data / "stare"),
    )
    refiner = train_model("refine", minutes=args.minutes)
    coarse_masks = {"true": [truth for _, truth in cases]}
    coarse_masks |= {
        name: [truth.with_data(corrupt(truth.data)) for _, truth in cases]
        for name, corrupt in CORRUPTIONS.items()
    }
    for iterations in args.early:
        segmenter = train_model("segment", iterations=iterations)
        coarse_masks[f"segmenter, {iterations} iterations"] = [segmenter.predict(image) for image, _ in cases]
    print_row("coarse masks", "before", "after")
    for name, masks in coarse_masks.items():
        print_row(
            name,
            compute_mean_dice(masks, cases),
            compute_mean_dice(refine_masks(refiner, masks, cases), cases),
        )


def benchmark_cascade(args):
    print_row("data", "segmenter", "then refined", "trained twice as long")
    for name in args.sets:
        directory = prepare_dataset(name, args.data, args.out)
        train_model, cases = make_trainer(directory, args.out), list_cases(directory)
        segmenters = (train_model("segment", minutes=minutes) for minutes in (args.minutes, 2 * args.minutes))
        masks, longer_trained = ([segmenter.predict(image) for image, _ in cases] for segmenter in segmenters)
        refined = refine_masks(train_model("refine", minutes=args.minutes), masks, cases)
        print_row(
            name, *(compute_mean_dice(predictions, cases) for predictions in (masks, refined, longer_trained))
        )


def main():
    parser = make_parser(__doc__)
    parser.add_argument("experiment", choices=["correction", "cascade"])
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument(
        "--early", type=int, nargs="+", default=[150], help="iterations of the early segmenter"
    )
    parser.add_argument("--sets", nargs="+", default=list(SETUPS))
    args = parser.parse_args()
    {"correction": benchmark_correction, "cascade": benchmark_cascade}[args.experiment](args)


if __name__ == "__main__":
    main()
