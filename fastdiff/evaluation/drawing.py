"""Previews of one slice: input, result, truth and error. Pillow and matplotlib load on first use.

A slice is (H, W), or (H, W, 3) in colour. A panel's pixels are an array of bytes of either shape.
`aspect` is a pixel's height over its width.
"""

import colorsys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdiff.evaluation.metrics import check_same_shape, to_unit_range
from fastdiff.evaluation.overlap import extract_surface, find_bounding_box
from fastdiff.evaluation.windows import Window
from fastdiff.files import stage_output

Colour = tuple[int, ...]

PANEL_SIDE = 512
ERROR_COLOURMAP = "RdBu_r"
INVALID_GREY = 128
# From Okabe and Ito's palette, which stays distinct with every common colour blindness.
ERROR_COLOURS = {"missed": (86, 180, 233), "extra": (213, 94, 0), "wrong label": (240, 228, 66)}
_BACKGROUND_BRIGHTNESS = 0.8  # so that a white contour shows on a white lesion
_CROP_SIDE = 1.4  # times the masks' longer side
_MIN_CROP_PIXELS = 64  # so that a small lesion keeps some anatomy around it


class Panel(NamedTuple):
    title: str
    pixels: np.ndarray
    scale: str = ""  # the values that its grey levels represent
    key: Sequence[tuple[str, Colour]] = ()
    error_limit: float | None = None  # at which the colours of an error end


def _resize_to_panel(values: np.ndarray, aspect: float, resampling: str) -> np.ndarray:
    """With square pixels and a longer side of PANEL_SIDE."""
    from PIL import Image

    extent = np.array([values.shape[1], values.shape[0] * aspect])
    width, height = np.maximum(extent * PANEL_SIDE / extent.max(), 1).round().astype(int).tolist()
    pixels = Image.fromarray(np.ascontiguousarray(values))
    return np.array(pixels.resize((width, height), Image.Resampling[resampling]))


def _to_grey_levels(values: np.ndarray, window: Window) -> np.ndarray:
    shades = np.rint(255 * to_unit_range(values, (window.low, window.high))).astype(np.uint8)
    return 255 - shades if window.inverted else shades


def make_image_panel(title: str, values: np.ndarray, window: Window, aspect: float = 1.0) -> Panel:
    # A box filter averages when it shrinks and repeats when it enlarges, so it invents no detail.
    return Panel(title, _resize_to_panel(_to_grey_levels(values, window), aspect, "BOX"), str(window))


def make_error_panel(
    result: np.ndarray,
    truth: np.ndarray,
    window: Window,
    aspect: float = 1.0,
    valid_mask: np.ndarray | None = None,
) -> Panel:
    """Result − truth, and grey outside `valid_mask`."""
    from matplotlib import colormaps

    check_same_shape(result, truth)
    error = np.subtract(result, truth, dtype=np.float64)
    if error.ndim == 3:  # the worst channel, since a mean would let opposite errors cancel
        error = np.take_along_axis(error, np.abs(error).argmax(2, keepdims=True), 2)[..., 0]
    valid_mask = np.ones(error.shape, bool) if valid_mask is None else valid_mask
    sizes = np.abs(error[np.isfinite(error) & (error != 0) & valid_mask])
    limit = float(np.percentile(sizes, 99)) if sizes.size else window.high - window.low
    pixels = colormaps[ERROR_COLOURMAP](to_unit_range(error, (-limit, limit)), bytes=True)[..., :3]
    pixels[~valid_mask] = INVALID_GREY
    key = [] if valid_mask.all() else [("not scored", (INVALID_GREY,) * 3)]
    scale = f"±{float(f'{limit:.3g}'):g}{window.units}"
    return Panel("error", _resize_to_panel(pixels, aspect, "BOX"), scale, key, limit)


def assign_label_colours(labels: Sequence[int]) -> dict[int, Colour]:
    """Bright, to show on any grey. Steps of the golden ratio keep any number of hues apart."""
    shades = (colorsys.hsv_to_rgb((0.33 + 0.618 * rank) % 1, 0.8, 1) for rank in range(len(labels)))
    return {label: tuple(round(255 * x) for x in rgb) for label, rgb in zip(labels, shades, strict=True)}


def compute_crop(mask: np.ndarray, aspect: float = 1.0) -> tuple[slice, ...]:
    """A square around the true pixels with a margin, as far as the slice allows."""
    if not mask.any():
        return slice(None), slice(None)
    box, steps = find_bounding_box(mask), (aspect, 1.0)
    longest = max((part.stop - part.start) * step for part, step in zip(box, steps, strict=True))
    side = max(_CROP_SIDE * longest, _MIN_CROP_PIXELS * min(steps))
    crop = []
    for part, step, size in zip(box, steps, mask.shape, strict=True):
        length = min(int(np.ceil(side / step)), size)
        start = min(max((part.start + part.stop - length) // 2, 0), size - length)
        crop.append(slice(start, start + length))
    return tuple(crop)


def _extract_outline(region: np.ndarray, width: int) -> np.ndarray:
    """A line inside the region's edge."""
    line = np.zeros_like(region)
    for _ in range(width):
        line |= extract_surface(region & ~line, (0, 1))
    return line


def make_mask_panels(
    slices: Mapping[str, np.ndarray],
    colours: Mapping[int, Colour],
    scan: tuple[np.ndarray, Window] | None = None,
    aspect: float = 1.0,
) -> list[Panel]:
    """Each mask's contours beside the truth's in white, then the result's errors; cropped to the masks.

    They lie over the `scan`. Without one, the regions are filled.
    """
    crop = compute_crop(np.any([labels != 0 for labels in slices.values()], 0), aspect)
    masks = {
        title: _resize_to_panel(x[crop].astype(np.int32), aspect, "NEAREST") for title, x in slices.items()
    }
    present = {title: [n for n in np.unique(x).tolist() if n] for title, x in masks.items()}
    result, truth = masks["result"], masks["truth"]
    background = np.zeros((*truth.shape, 3), np.uint8)
    if scan is not None:
        background[:] = (
            np.atleast_3d(_resize_to_panel(_to_grey_levels(scan[0][crop], scan[1]), aspect, "BILINEAR"))
            * _BACKGROUND_BRIGHTNESS
        )
    true_lines = np.zeros(truth.shape, bool)
    for label in present["truth"]:
        true_lines |= _extract_outline(truth == label, 1)

    panels = []
    for title, labels in masks.items():
        pixels, key = background.copy(), [(f"label {n}", colours[n]) for n in present[title]]
        for label in present[title]:
            if scan is None:
                pixels[labels == label] = np.array(colours[label]) // 2
            pixels[_extract_outline(labels == label, 2)] = colours[label]
        if title != "truth" and present["truth"]:
            pixels[true_lines] = 255
            key.append(("truth", (255, 255, 255)))
        panels.append(Panel(title, pixels, str(scan[1]) if scan else "", key))

    background[:] = background.mean(2, keepdims=True)  # a colour image's hues would hide those of the errors
    if scan is None:
        background[truth != 0] = 70
    error_masks = {"missed": result == 0, "extra": truth == 0, "wrong label": (result != 0) & (truth != 0)}
    key = []
    for name, error_mask in error_masks.items():
        if (where := error_mask & (result != truth)).any():
            background[where] = ERROR_COLOURS[name]
            key.append((name, ERROR_COLOURS[name]))
    return [*panels, Panel("error", background, key=key)]


def to_channels_last(planes: np.ndarray) -> np.ndarray:
    """A slice of (1, H, W) or (3, H, W) as (H, W) or (H, W, 3). Those shapes are returned unchanged."""
    if planes.ndim == 3 and len(planes) in (1, 3):
        return planes[0] if len(planes) == 1 else np.moveaxis(planes, 0, -1)
    if planes.ndim == 2 or (planes.ndim == 3 and planes.shape[-1] == 3):
        return planes
    raise ValueError(f"expected one slice, (H, W), (1, H, W), (3, H, W) or (H, W, 3); got {planes.shape}")


def save_panels(path: str | Path, panels: Sequence[Panel], title: str) -> None:
    """Write the panels side by side as a PNG, replacing an existing file."""
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import Normalize
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    height, width = panels[-1].pixels.shape[:2]
    figure = Figure(figsize=(3.5 * len(panels), 1.5 + 3.2 * min(height / width, 1.5)), layout="compressed")
    figure.suptitle(title, parse_math=False)
    for axes, panel in zip(figure.subplots(1, len(panels)), panels, strict=True):
        axes.imshow(panel.pixels, cmap="gray", vmin=0, vmax=255)
        axes.set(title=panel.title, xlabel=panel.scale, xticks=[], yticks=[])
        if limit := panel.error_limit:
            shades = ScalarMappable(Normalize(-limit, limit), ERROR_COLOURMAP)
            figure.colorbar(shades, ax=axes, label="result − truth")
    if key := {"error: " * (p.title == "error") + name: colour for p in panels for name, colour in p.key}:
        patches = [Patch(fc=np.divide(colour, 255), ec="grey", label=name) for name, colour in key.items()]
        figure.legend(handles=patches, loc="outside lower center", ncols=10, frameon=False)
    with stage_output(Path(path)) as staging_path:
        figure.savefig(staging_path, format="png", dpi=120, bbox_inches="tight")


def save_comparison(
    path: str | Path,
    input: np.ndarray,
    result: np.ndarray,
    truth: np.ndarray,
    window: tuple[float, float],
    title: str = "",
) -> None:
    """Write a PNG of one slice's input, result, truth and error, replacing an existing file.

    `window` is the (low, high) of values from black to white, in the slices' own units.
    """
    arrays, display_window = {"input": input, "result": result, "truth": truth}, Window(window[0], window[1])
    slices = {name: to_channels_last(np.asarray(values)) for name, values in arrays.items()}
    panels = [make_image_panel(name, values, display_window) for name, values in slices.items()]
    save_panels(path, [*panels, make_error_panel(slices["result"], slices["truth"], display_window)], title)
