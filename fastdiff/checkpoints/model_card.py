"""A model's description: for `fastdiff info`, and for the model card in its directory."""

from fastdiff.config.layout import Fingerprint
from fastdiff.config.spec import CUSTOM_NETWORK, Cleanup, ModelSpec
from fastdiff.tasks.parts.roles import TARGET, list_input_roles


def format_cleanup(cleanup: Cleanup) -> str:
    fraction = cleanup.min_fraction
    kept = "the largest component" if fraction == 1 else f"components over {fraction:.0%} of the largest"
    return f"keeps {kept}{' of each label' if cleanup.by_label else ''}"


def _format_fingerprint(fingerprint: Fingerprint) -> str:
    spacing = (
        "×".join(f"{step:.3g}" for step in fingerprint.spacing[::-1]) + " mm" if fingerprint.spacing else None
    )
    low, median, high = fingerprint.percentiles
    modality = " or ".join(fingerprint.modalities) or "modality not stored"
    return f"{modality}; {spacing or 'no spacing'}; values {low:.4g} to {high:.4g}, median {median:.4g}"


def describe_model(spec: ModelSpec) -> dict[str, str]:
    levels, config, layout, calibration = spec.levels, spec.task_config, spec.layout, spec.calibration
    window = getattr(config, "target_window", None)
    roles = [*list_input_roles(len(layout.inputs)), TARGET]
    rows = {
        "task": spec.task,
        "recipe": spec.recipe,
        "network": spec.size,
        "inputs": str(len(layout.inputs)),
        "intensity": ", ".join(channel.intensity for channel in layout.channels),
        **{
            role: channel.fingerprint and _format_fingerprint(channel.fingerprint)
            for role, channel in zip(roles, layout.channels, strict=False)
        },
        "axis": config.axis,
        "slices seen": str(len(layout.offsets)),
        "levels": ", ".join(map(str, levels)) if len(levels) <= 20 else f"{len(levels)}, up to {levels[-1]}",
        "default steps": str(spec.steps),
        "pixel size": config.pixel_size and "{:.3g}×{:.3g} mm".format(*config.pixel_size),
        "slice size": config.slice_size and f"{config.slice_size}×{config.slice_size}",
        "labels": ", ".join(map(str, layout.labels)),
        "network in use": calibration.strength == 0 and "no, as validation showed no gain",
        "clean-up": calibration.cleanup and format_cleanup(calibration.cleanup),
        "result window": window and "{:g} to {:g}".format(*window),
        "int16": calibration.int16 and "passed its check",
        "fp8": calibration.min_fp8_level is not None
        and f"passed its check from level {calibration.min_fp8_level} up",
    }
    return {name: str(value) for name, value in rows.items() if value}


def format_model_card(spec: ModelSpec) -> str:
    rows = "\n".join(f"| {name} | {value} |" for name, value in describe_model(spec).items())
    arguments = " ".join(["INPUT"] * len(spec.layout.inputs)) + (
        " --coarse MASKS" if spec.layout.has_coarse else ""
    )
    usage = f"fastdiff predict MODEL {arguments} --out RESULT"
    if spec.network == CUSTOM_NETWORK:
        usage = "model = fastdiff.load(MODEL, network=make_network)  # the function that it was trained with"
    return f"""---
library_name: fastdiff
pipeline_tag: {"image-segmentation" if spec.layout.labels else "image-to-image"}
tags: [medical, diffusion]
---

# A fastdiff {spec.task} model

For research only. A generated image can show anatomy that is not there, and hide anatomy that is.

```
{usage}
```

| Setting | Value |
|---|---|
{rows}
"""
