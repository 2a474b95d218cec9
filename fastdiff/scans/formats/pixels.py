"""An image's decoded samples as a scan: grey, colour or a palette, with or without transparency."""

from pathlib import Path

import numpy as np

from fastdiff.scans.scan import Scan

_STORAGE_RANGES = {"uint8": (0, 255), "uint16": (0, 65535)}


def make_image_scan(
    path: Path,
    data: np.ndarray,
    *,
    colour: bool,
    alpha: np.ndarray | None = None,
    indices: np.ndarray | None = None,
) -> Scan:
    """`palette_indices` holds the image's labels as a mask, if they differ from its values."""
    if indices is not None and colour and _is_grey(data):
        data, colour = data[..., 0], False
    if indices is None and alpha is not None:
        indices = _extract_painted_labels(data if colour else data[..., None], alpha)
    scan = Scan(data, colour=colour, path=path, palette_indices=indices)
    scan.storage_range = _STORAGE_RANGES.get(scan.data.dtype.name)
    return scan


def _is_grey(samples: np.ndarray) -> bool:
    return bool((samples == samples[..., :1]).all())


def _extract_painted_labels(samples: np.ndarray, alpha: np.ndarray) -> np.ndarray | None:
    """On a transparent layer, the background is what is not painted, whatever colour lies under it."""
    opaque = alpha.max()
    if alpha.min() == opaque:
        is_empty_layer = not opaque and (samples == samples.flat[0]).all()
        return np.zeros(alpha.shape, np.uint8) if is_empty_layer else None
    painted = alpha > opaque / 2
    paint = samples[painted]
    if (paint == paint[0]).all() and not (_is_grey(paint[0]) and paint[0].any()):
        return painted * np.uint8(255)  # one colour, or black, is no label's value
    return painted * samples[..., 0] if _is_grey(paint) else None
