"""`fastdiff tune`: every plan checked and timed, beside eager and compiled torch."""

import json
from functools import partial
from typing import Any

import torch

from fastdiff import __version__, ops
from fastdiff.api import load
from fastdiff.config.layout import Channel, Layout
from fastdiff.errors import InputError
from fastdiff.inference.device import choose_device
from fastdiff.methods import create_method
from fastdiff.nets import UNet
from fastdiff.nets.plain import TorchBaseline
from fastdiff.tasks import TASKS
from fastdiff.tasks.recipe import DEFAULT_RECIPE

BASELINES: dict[str, Any] = {
    "eager torch": TorchBaseline,
    "compiled torch": partial(TorchBaseline, mode="default"),
}


def _get_network_spec(model: str | None, device: torch.device) -> ops.NetworkSpec:
    if model is None:
        recipe, channel = TASKS["denoise"].get_recipe(DEFAULT_RECIPE), Channel(intensity="relative")
        method = create_method(
            recipe.method, Layout(inputs=(channel,), target=channel, context=recipe.context)
        )
        with torch.device("meta"):
            return UNet(
                *method.channel_counts, recipe.sizes[recipe.choose_size(device, recipe.budget)]
            ).network_spec
    if (network_spec := ops.get_network_spec(load(model, "cpu").net)) is None:
        raise InputError(f"{model}: expected a UNet; this network has no plan but torch's own ops")
    return network_spec


def _print_table(job: str, comparison: dict[str, Any]) -> None:
    rows, compiled = comparison["results"], comparison["results"].get("compiled torch", {}).get("seconds")
    print(f"\n{job.capitalize()}, {'×'.join(map(str, comparison['size']))}")
    print(f"  {'':16}{'ms':>10}{'over compiled':>15}{'error':>9}")
    for name, row in rows.items():
        if row["failure_reason"]:
            print(f"  {name:16}failed: {row['failure_reason']}")
            continue
        ratio = f"{compiled / row['seconds']:.2f}×" if compiled else "-"
        mark = "  chosen" if name == comparison["chosen"] else ""
        print(f"  {name:16}{1000 * row['seconds']:10.2f}{ratio:>15}{row['error']:9.0e}{mark}", flush=True)


def run_tuning(model: str | None, device_name: str | None, as_json: bool) -> None:
    """The report names no user, host, path or scan, so it can be shared."""
    device = choose_device(device_name)
    network_spec, machine = _get_network_spec(model, device), ops.describe_machine(device)
    report: dict[str, Any] = {
        "fastdiff": __version__,
        "machine": machine,
        "network": repr(network_spec.arguments),
    }
    if not as_json:
        print("; ".join(f"{name} {value}" for name, value in machine.items()), flush=True)
    for job in ("sampling", "training"):
        report[job] = ops.compare_plans(network_spec, device, job == "training", BASELINES)
        if not as_json:
            _print_table(job, report[job])
    if as_json:
        print(json.dumps(report, indent=1, allow_nan=False))
