"""Each command's arguments."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fastdiff.cli.process import set_up_process
from fastdiff.errors import InputError

app = typer.Typer(
    help="Few-step diffusion for medical images. For research only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.callback()(set_up_process)

DATASET = "a file, a directory or a quoted glob"
ModelName = Annotated[
    str, Argument(metavar="MODEL", help="A model directory, a run, or a Hugging Face Hub id.")
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Backend = Annotated[
    str, Option(help="auto, native (the CPU engine), torch, or on a GPU cudnn, triton or cuda.")
]
Seed = Annotated[int, Option(help="On a CPU, the same seed gives the same result.")]
Axis = Annotated[str | None, Option(help="axial, coronal or sagittal. Default: chosen from the voxel size.")]
ALIGN = (
    "For scans on different grids: exact (reject), header (resample), rigid or deformable (also register)."
)
Region = Annotated[str | None, Option(help=f"Count only these masks' voxels: {DATASET}; or body, for a CT.")]
SkipUnpaired = Annotated[bool, Option("--skip-unpaired", help="Skip the cases that a dataset lacks.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace results that exist.")]
Spacing = Annotated[float | None, Option(help="Between the new slices, in mm. Default: the pixel size.")]
Thickness = Annotated[
    float | None, Option(help="Of the measured slices, in mm. Default: the header's, else estimated.")
]
Fuse = Annotated[bool, Option("--fuse", help="Make one volume of several stacks, on the first one's grid.")]
Removed = Annotated[bool, Option("--removed", help="Also write the noise that was removed, as NAME_removed.")]
NoiseRegion = Annotated[
    str | None, Option(help=f"Measure and score the noise in these masks: {DATASET}; or body, for a CT.")
]
Sigma = Annotated[
    str | None,
    Option(metavar="VALUE|MAP", help="The noise's standard deviation, or maps of it. Default: measured."),
]
Noise = Annotated[
    str | None, Option(help="auto (the default), gaussian, poisson, or rician, which subtracts its bias.")
]
NoiseMap = Annotated[bool, Option("--noise-map", help="Also write the noise level, as NAME_sigma.")]
Scans = Annotated[str, Argument(help=f"The scans: {DATASET}.")]
Out = Annotated[Path, Option(help="A file for one case, or a directory.")]
Minutes = Annotated[float | None, Option(help="How long to train, for all the scans together. Default: 1.")]
Iterations = Annotated[
    int | None, Option(help="Train this many steps instead; on a CPU, repeatable to the bit.")
]
Keep = Annotated[Path | None, Option(metavar="MODEL", help="Keep the model in this directory, for predict.")]
Report = Annotated[Path | None, Option(help="Also write this HTML file, with previews in three planes.")]
Resume = Annotated[bool, Option("--resume", help="Keep the finished cases, and continue a kept model.")]
TaskOptions = Annotated[
    list[str] | None,
    Option("--task-option", metavar="NAME=JSON", help="An option that an added task declares. May repeat."),
]


def _parse_task_options(texts: list[str] | None) -> dict[str, object]:
    try:
        return {name: json.loads(value) for name, value in (text.split("=", 1) for text in texts or ())}
    except ValueError:
        raise InputError(f"--task-option: expected NAME=JSON, such as gain=2.5; got {texts}") from None


@app.command()
def denoise(
    scans: Scans,
    out: Out,
    minutes: Minutes = None,
    iterations: Iterations = None,
    keep: Keep = None,
    region: NoiseRegion = None,
    sigma: Sigma = None,
    noise: Noise = None,
    strength: Annotated[
        float | None, Option(help="0 to 1: the fraction of the noise to remove. Default: 1.")
    ] = None,
    removed: Removed = False,
    noise_map: NoiseMap = False,
    report: Report = None,
    axis: Axis = None,
    seed: Seed = 0,
    device: Device = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Remove noise, learning from these scans alone."""
    arguments: dict[str, Any] = dict(locals())
    from fastdiff.cli.jobs import run_single_scan

    run_single_scan("denoise", [scans], arguments)


@app.command()
def superres(
    scans: Annotated[list[str], Argument(help=f"The scans: {DATASET}. With --fuse, one for each stack.")],
    out: Out,
    fuse: Fuse = False,
    spacing: Spacing = None,
    thickness: Thickness = None,
    report: Report = None,
    minutes: Minutes = None,
    iterations: Iterations = None,
    keep: Keep = None,
    axis: Axis = None,
    seed: Seed = 0,
    device: Device = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Make thick slices thin, learning from these scans alone."""
    arguments: dict[str, Any] = dict(locals())
    from fastdiff.cli.jobs import run_single_scan

    run_single_scan("superres", scans, arguments)


@app.command()
def demo(
    out: Annotated[Path, Option(help="A new directory for the data, a model and previews.")] = Path("demo"),
    minutes: Annotated[float, Option(help="How long to train each of the two models.")] = 0.5,
) -> None:
    """Denoise a phantom with no ground truth, then learn from pairs of a real MRI slice."""
    from fastdiff.cli.demo import run_demo

    run_demo(out.expanduser(), minutes)


@app.command()
def train(
    task: Annotated[str, Argument(help="denoise, translate, superres, segment or refine.")],
    out: Annotated[Path, Option(help="The run's directory, which is also the model.")],
    target: Annotated[
        str | None, Option(help=f"What to learn: {DATASET}. denoise and superres can do without.")
    ] = None,
    input: Annotated[list[str] | None, Option(help=f"What to learn it from: {DATASET}. May repeat.")] = None,
    coarse: Annotated[
        str | None, Option(help="For refine: masks from the tool whose errors to learn.")
    ] = None,
    recipe: Annotated[str | None, Option(help="fast (the default), paper or ddpm.")] = None,
    size: Annotated[
        str | None, Option(help="tiny, small, base or paper. Default: suits the device and the budget.")
    ] = None,
    network: Annotated[str | None, Option(help="unet, or for masks unet++ or deeplabv3+.")] = None,
    steps: Annotated[int | None, Option(help="The number of levels.")] = None,
    schedule: Annotated[str | None, Option(help="uniform or non-uniform.")] = None,
    intensity: Annotated[
        str | None,
        Option(help="ct, relative or LO:HI; with commas, one a dataset. Default: chosen from the scans."),
    ] = None,
    axis: Axis = None,
    align: Annotated[
        str | None,
        Option(help=f"{ALIGN} Default: rigid; for translate, auto, which deforms only the target."),
    ] = None,
    region: Region = None,
    validate: Annotated[str | None, Option(help="The cases to hold out, by name, with commas.")] = None,
    skip_unpaired: SkipUnpaired = False,
    minutes: Annotated[
        float | None, Option(help="How long to train. Default: 10; 1 with no target; or the paper's budget.")
    ] = None,
    iterations: Iterations = None,
    batch_size: Annotated[int | None, Option(help="Examples in a step, over all processes.")] = None,
    crop: Annotated[int | None, Option(help="The side of a training example, in pixels.")] = None,
    learning_rate: Annotated[float | None, Option(help="Adam's; Muon's keeps its ratio to it.")] = None,
    thickness: Thickness = None,
    seed: Seed = 0,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run, or start it if it is absent.")
    ] = False,
    init: Annotated[str | None, Option(help="A model to fine-tune.")] = None,
    backend: Backend = "auto",
    device: Device = None,
    task_options: TaskOptions = None,
) -> None:
    """Train a model."""
    arguments: dict[str, Any] = dict(locals()) | {"task_options": _parse_task_options(task_options)}
    from fastdiff.api import train

    train(**arguments)


@app.command()
def predict(
    model: ModelName,
    inputs: Annotated[
        list[str], Argument(metavar="INPUT...", help=f"For each input of training, {DATASET}.")
    ],
    out: Out,
    spacing: Spacing = None,
    thickness: Thickness = None,
    fuse: Fuse = False,
    region: NoiseRegion = None,
    sigma: Sigma = None,
    noise: Noise = None,
    removed: Removed = False,
    noise_map: NoiseMap = False,
    coarse: Annotated[str | None, Option(help="For a refine model: the masks to refine.")] = None,
    strength: Annotated[
        float | None, Option(help="0 to 1: how far to distrust coarse masks, or how much noise to remove.")
    ] = None,
    steps: Annotated[int | None, Option(help="Network calls. Default: the best in validation.")] = None,
    samples: Annotated[int, Option(help="Average this many draws, and write an uncertainty map.")] = 1,
    seed: Seed = 0,
    batch_size: Annotated[int | None, Option(help="Slices at a time. Default: suits the device.")] = None,
    precision: Annotated[
        str | None,
        Option(help="fp32, int16, fp16, bf16 or fp8. Default: fp16 on a GPU; on a CPU, int16 if checked."),
    ] = None,
    backend: Backend = "auto",
    device: Device = None,
    align: Annotated[str, Option(help=ALIGN)] = "rigid",
    skip_unpaired: SkipUnpaired = False,
    unchecked: Annotated[
        bool, Option("--unchecked", help="Take scans that are unlike those in training.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Keep the finished cases, and do the rest.")] = False,
    overwrite: Overwrite = False,
    task_options: TaskOptions = None,
) -> None:
    """Apply a model to scans. Results keep their source's format and geometry."""
    arguments = dict(locals()) | {"task_options": _parse_task_options(task_options)}
    from fastdiff.api import load
    from fastdiff.cli.jobs import predict_files
    from fastdiff.inference.model import collect_keywords

    for name in ("model", "inputs", "out", "precision", "backend", "device", "resume", "overwrite"):
        del arguments[name]
    loaded = load(model, device, backend=backend, precision=precision)
    predict_files(loaded, inputs, coarse, out, collect_keywords(arguments), overwrite, resume)


@app.command()
def evaluate(
    predicted: Annotated[str, Argument(help=f"The results: {DATASET}.")],
    truth: Annotated[str, Argument(help="What they should be.")],
    masks: Annotated[bool, Option("--masks", help="Score Dice, IoU and HD95.")] = False,
    baseline: Annotated[str | None, Option(help="Score this dataset too, such as the input.")] = None,
    intensity: Annotated[str | None, Option(help="ct, relative, shared or LO:HI.")] = None,
    axis: Axis = None,
    align: Annotated[str, Option(help=f"{ALIGN} deformable needs --image.")] = "header",
    region: Annotated[
        str | None,
        Option(help=f"Score only these masks' voxels: {DATASET}; or body, overlap or body,overlap."),
    ] = None,
    skip_unpaired: SkipUnpaired = False,
    label: Annotated[
        list[str] | None, Option(metavar="NAME=1,4", help="Also score these labels as one. May repeat.")
    ] = None,
    image: Annotated[
        str | None, Option(help=f"The scans that the report draws masks over: {DATASET}.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    report: Annotated[Path | None, Option(help="Also write this HTML file.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Score results against the truth."""
    from fastdiff.cli.tables import print_scores
    from fastdiff.evaluation import evaluate

    options: dict[str, Any] = {"masks": masks, "baseline": baseline, "intensity": intensity, "axis": axis}
    options |= {
        "align": align,
        "region": region,
        "skip_unpaired": skip_unpaired,
        "label": label,
        "image": image,
    }
    scores = evaluate(predicted, truth, **options, report=report, overwrite=overwrite)
    if as_json:
        print(json.dumps(scores, indent=1, allow_nan=False))
    else:
        print_scores(scores)


@app.command("import")
def import_checkpoint(
    checkpoint: Annotated[Path, Argument(help="A .pth file of the official Fast-DDPM code.")],
    task: Annotated[str, Option(help="denoise, translate or superres.")],
    schedule: Annotated[str, Option(help="uniform or non-uniform, as it was trained.")],
    intensity: Annotated[str, Option(help="ct, relative or LO:HI: the range that was mapped to -1:1.")],
    out: Annotated[Path, Option(help="The new model directory.")],
    steps: Annotated[int, Option(help="The number of steps that it was trained with.")] = 10,
    slice_size: Annotated[
        int | None,
        Option(help="The image_size that it was trained with. Default: 256 for the paper's network."),
    ] = None,
) -> None:
    """Convert an official checkpoint, without running any code in it."""
    from fastdiff.checkpoints.fast_ddpm import import_checkpoint

    spec = import_checkpoint(
        checkpoint, out, task=task, schedule=schedule, intensity=intensity, steps=steps, slice_size=slice_size
    )
    print(f"Wrote {out}: {task}, {len(spec.levels)} levels.")


@app.command()
def export(
    model: ModelName,
    out: Annotated[Path, Option(help="The ONNX file.")],
    steps: Annotated[int | None, Option(help="Network calls. Default: the model's own.")] = None,
) -> None:
    """Write the whole sampler as one ONNX file."""
    from fastdiff.api import load
    from fastdiff.inference.onnx_export import export_onnx

    export_onnx(load(model, "cpu"), out, steps)
    print(f"Wrote {out}.")


@app.command()
def tune(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="Default: the default denoiser's network.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    device: Device = None,
) -> None:
    """Check and time each way to run a network here, beside eager and compiled torch."""
    from fastdiff.cli.tune import run_tuning

    run_tuning(model, device, as_json)


@app.command()
def info(subject: Annotated[str | None, Argument(metavar="[MODEL|SCAN]")] = None) -> None:
    """Describe a model, a scan, or this installation."""
    from fastdiff.cli.info import describe_subject
    from fastdiff.cli.tables import print_table

    print_table(None, describe_subject(subject).items(), numbers=False)
