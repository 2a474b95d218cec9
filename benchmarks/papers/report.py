"""The results as Markdown tables, each figure beside the paper's, and the curves."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import sem

from benchmarks.papers.fast_ddpm import SCHEDULES, STEPS, format_job_name
from benchmarks.papers.runs import Setup
from benchmarks.papers.scales import MASK_DATASETS, TASKS
from fastdiff.files import stage_output

Results = dict[str, dict]
Row = Sequence[object]

_TASK_TITLES = ("Super-resolution", "Denoising", "Translation")
_DATASET_TITLES = ("LIDC", "STARE", "BraTS")
_NETWORKS = {"unet": "UNet", "unet++": "UNet++", "deeplabv3+": "DeepLabv3+"}
NOT_RUN, BEHIND = "not run", "behind"

# What the papers report, in the order of the titles. PSNR / SSIM:
_PAPER = {
    5: ("26.9 / 0.88", "37.4 / 0.92", "25.8 / 0.91"),
    10: ("27.1 / 0.89", "37.5 / 0.92", "26.3 / 0.91"),
    20: ("26.7 / 0.88", "37.4 / 0.91", "26.5 / 0.91"),
    50: ("26.2 / 0.87", "36.9 / 0.91", "26.5 / 0.92"),
    100: ("25.8 / 0.86", "36.5 / 0.90", "26.6 / 0.92"),
    "DDPM": ("25.3 / 0.83", "35.4 / 0.87", "26.3 / 0.89"),
    "Fast-DDPM": ("27.1 / 0.89", "37.5 / 0.92", "26.3 / 0.89"),
    "uniform": ("26.6 / 0.88", "37.5 / 0.92", "26.3 / 0.91"),
    "non-uniform": ("27.1 / 0.89", "37.3 / 0.91", "26.1 / 0.90"),
}
_PAPER_RATIOS = {
    "training": (26 / 136, 26 / 141, 27 / 135),
    "sampling": (2.3 / (3.7 * 60), 12.5 / (21.4 * 60), 13.2 / (22.2 * 60)),
}
_PAPER_MASKS = {  # IoU / Dice
    "ddpm": ("0.402 / 0.474", "0.351 / 0.493", "0.250 / 0.342"),
    "deeplabv3+": ("0.375 / 0.459", "0.540 / 0.685", "0.518 / 0.644"),
    "deeplabv3+ refined": ("0.439 / 0.526", "0.562 / 0.705", "0.538 / 0.664"),
    "unet++": ("0.427 / 0.512", "0.574 / 0.716", "0.547 / 0.679"),
    "unet++ refined": ("0.460 / 0.548", "0.595 / 0.735", "0.574 / 0.703"),
}


def _format_table(header: Row, rows: Sequence[Row]) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _append_published(cells: Sequence[str], papers: Sequence[str] | None) -> list[str]:
    return [f"{cell} ({paper})" for cell, paper in zip(cells, papers, strict=True)] if papers else [*cells]


def _make_image_row(
    results: Results, title: object, names: Sequence[str], part: str = "", paper: object = None
) -> Row:
    def format_cell(task: str, name: str) -> str:
        if not {name, f"{task}-input"} <= results.keys():
            return NOT_RUN
        scores, start = results[name][part] if part else results[name], results[f"{task}-input"]["input"]
        is_shown = name.endswith("input") or scores["psnr"] > start["psnr"]
        return f"{scores['psnr']:.2f} / {scores['ssim']:.3f}" if is_shown else BEHIND

    return [title, *_append_published([*map(format_cell, TASKS, names)], _PAPER.get(paper))]


def _format_image_tables(results: Results) -> Iterator[str]:
    def list_job_names(suffix: str) -> list[str]:
        return [f"{task}-{suffix}" for task in TASKS]

    def make_fast_row(title: object, paper: object, steps: int = 10, schedule: str | None = None) -> Row:
        return _make_image_row(
            results, title, [format_job_name(task, steps, schedule) for task in TASKS], paper=paper
        )

    means = _make_image_row(results, "The mean of the two input slices", list_job_names("input"), "mean")
    yield _format_table(
        ["PSNR / SSIM", *_TASK_TITLES],
        [
            _make_image_row(results, "The input", list_job_names("input"), "input"),
            [*means[:2], "", ""],
            make_fast_row("Fast-DDPM: N iterations, 10 steps", "Fast-DDPM"),
            _make_image_row(results, "The same, with another seed", list_job_names("reseeded")),
            _make_image_row(results, "DDPM: 5N, 1,000 steps", list_job_names("ddpm"), paper="DDPM"),
            _make_image_row(results, "Control: DDPM at 5N, 10 steps", list_job_names("ddpm"), "control"),
            _make_image_row(results, "DDPM at N, 1,000 steps", list_job_names("ddpm-short")),
            _make_image_row(results, "Control: DDPM at N, 10 steps", list_job_names("ddpm-short"), "control"),
        ],
    )

    def format_time_ratio(phase: str, task: str) -> str:
        if not {format_job_name(task), f"{task}-ddpm"} <= results.keys():
            return NOT_RUN
        slow = results[f"{task}-ddpm"]
        fast = results[format_job_name(task)] if phase == "training" else slow["control"]
        few, many = fast[f"{phase} seconds"], slow[f"{phase} seconds"]
        return f"{few:.3g} s / {many:.3g} s = {few / many:#.2g}"

    yield _format_table(
        ["Fast-DDPM / DDPM", *_TASK_TITLES],
        [
            [
                phase.capitalize(),
                *_append_published(
                    [format_time_ratio(phase, task) for task in TASKS], [f"{x:#.2g}" for x in papers]
                ),
            ]
            for phase, papers in _PAPER_RATIOS.items()
        ],
    )
    yield _format_table(
        ["Table 4: steps", *_TASK_TITLES], [make_fast_row(steps, steps, steps) for steps in STEPS]
    )
    yield _format_table(
        ["Table 5: levels", *_TASK_TITLES], [make_fast_row(x.capitalize(), x, 10, x) for x in SCHEDULES]
    )


def _format_mask_table(results: Results, segmenters: Sequence[str]) -> str:
    def make_row(title: str, name: str, better: str = "", worse: str = "", start: str = "") -> Row:
        """Shown where `better` beats `worse`. With a `start`, it is the gain in Dice from there."""

        def format_cell(scores: dict | None) -> str:
            if not scores:
                return NOT_RUN
            if better and np.mean(scores[better]["dice"]) <= np.mean(scores[worse]["dice"]):
                return BEHIND
            if start:
                gains = np.subtract(scores[name]["dice"], scores[start]["dice"])
                return f"{gains.mean():+.4f} ± {sem(gains):.4f}"
            return " / ".join(f"{np.mean(scores[name][metric]):.3f}" for metric in ("iou", "dice"))

        papers = None if start else _PAPER_MASKS.get(name) or _PAPER_MASKS.get(name.replace("unet", "unet++"))
        return [
            title,
            *_append_published([format_cell(results.get(f"{one}-heat")) for one in MASK_DATASETS], papers),
        ]

    restores = "truth refined", "truth blurred"
    rows = [make_row("One fixed mask", "fixed"), make_row("DDPM Seg", "ddpm", "ddpm", "fixed")]
    for name in segmenters:
        rows += [
            make_row(_NETWORKS[name], name, name, "fixed"),
            make_row("IHDM Seg, from its mask", f"{name} refined", *restores),
            make_row("The gain in Dice, ± its standard error", f"{name} refined", *restores, start=name),
        ]
    rows += [
        make_row("The true mask, blurred", "truth blurred"),
        make_row("IHDM Seg, from that", "truth refined", *restores),
    ]
    return _format_table(["IoU / Dice", *_DATASET_TITLES], rows)


def _plot_curves(results: Results) -> Figure:
    figure = Figure(figsize=(10, 3), layout="constrained")
    for axes, task, title in zip(figure.subplots(1, 3), TASKS, _TASK_TITLES, strict=True):
        runs = {"10 levels, N": format_job_name(task), "1,000 levels, N": f"{task}-ddpm-short"}
        for label, name in (runs | {"1,000 levels, 5N": f"{task}-ddpm"}).items():
            if name in results:
                iterations, scores = zip(*results[name]["curve"], strict=True)
                seconds = results[name]["training seconds"] / iterations[-1]
                axes.plot([seconds * count for count in iterations], scores, ".-", label=label)
        axes.set(title=title, xlabel="training time, s")
    figure.axes[0].set(ylabel="validation PSNR in 10 steps, dB")
    if drawn := [axes for axes in figure.axes if axes.lines]:
        drawn[0].legend()
    return figure


def write_report(results: Results, setup: Setup) -> None:
    minutes = sum(one["job seconds"] for one in results.values()) / 60
    parts = [
        f'The papers\' figures are in brackets. "{BEHIND}": the model did not beat its trivial baseline.',
        *_format_image_tables(results),
        _format_mask_table(results, setup.scale[MASK_DATASETS[0]].segmenters),
        f"{len(results)} jobs took {minutes:.1f} minutes in all, on {setup.device}.",
    ]
    with stage_output(setup.out / "tables.md") as staging_path:
        staging_path.write_text("\n\n".join(parts) + "\n", "utf-8")
    with stage_output(setup.out / "curves.png") as staging_path:
        _plot_curves(results).savefig(staging_path, dpi=100)
    print(*parts, f"Wrote tables.md and curves.png in {setup.out}", sep="\n\n")
