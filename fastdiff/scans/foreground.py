"""Separating anatomy from air and padding, in a scan of any modality and units."""

import numpy as np
from scipy import ndimage

_WORKING_SIDE = 96  # larger slices are subsampled to between this and twice this
_SMOOTHING_WIDTH = 5
_MIN_FILL_FRACTION = 0.2  # of the border pixels, for their most frequent value to be a fill value
_MAX_SAMPLE_COUNT = 2**17
# Both are fractions of the contrast between air and tissue.
_THRESHOLD, _MAX_AIR_TAIL = 0.2, 0.35
_MAX_AIR_TO_TISSUE, _MAX_AIR_TO_NOISE = 0.15, 5
_MIN_AIR_BORDER_FRACTION = 0.6


def find_foreground(stack: np.ndarray) -> np.ndarray:
    """A boolean mask of the anatomy, with the shape of `stack`, which is (..., rows, columns).

    It excludes air, noisy or not, a constant fill value at any level, and isolated voxels. It includes
    cavities that a slice's anatomy encloses, such as lungs. It is all true if the scan has no background.
    """
    rows, columns = stack.shape[-2:]
    step = max(1, min(rows, columns) // _WORKING_SIDE)
    planes = stack[..., step // 2 :: step, step // 2 :: step].astype(np.float32)
    planes = planes.reshape(-1, *planes.shape[-2:])
    fill_value = _find_fill_value(planes)
    is_measured = np.ones(planes.shape, bool) if fill_value is None else planes != fill_value
    mask = is_measured & ~_find_air(planes, is_measured, fill_value) if is_measured.any() else is_measured
    mask = fill_holes(_remove_specks(mask))
    if not mask.any():
        return np.ones(stack.shape, bool)
    row_indices = np.minimum(np.arange(rows) // step, mask.shape[1] - 1)
    column_indices = np.minimum(np.arange(columns) // step, mask.shape[2] - 1)
    return mask[:, row_indices][:, :, column_indices].reshape(stack.shape)


def fill_holes(masks: np.ndarray) -> np.ndarray:
    """Fill the enclosed background of each slice of (slices, rows, columns)."""
    in_plane = ndimage.generate_binary_structure(3, 1) & np.array([False, True, False])[:, None, None]
    components, count = ndimage.label(~masks, in_plane)
    is_enclosed = np.ones(count + 1, bool)
    is_enclosed[_get_border(components)] = False
    return masks | is_enclosed[components]


def _get_border(planes: np.ndarray) -> np.ndarray:
    return np.concatenate([planes[:, [0, -1]].ravel(), planes[:, :, [0, -1]].ravel()])


def _find_fill_value(planes: np.ndarray) -> float | None:
    values, counts = np.unique(_get_border(planes), return_counts=True)
    return float(values[counts.argmax()]) if counts.max() >= _MIN_FILL_FRACTION * counts.sum() else None


def _remove_specks(masks: np.ndarray) -> np.ndarray:
    """A morphological opening of each slice."""
    return ndimage.maximum_filter(ndimage.minimum_filter(masks, (1, 3, 3)), (1, 3, 3))


def _estimate_mode(values: np.ndarray) -> float:
    """The centre of the narrowest interval that holds a tenth of the sorted `values`."""
    count = len(values) // 10
    start = (values[count:] - values[: len(values) - count]).argmin()
    return float(values[start + count // 2])


def _find_air(planes: np.ndarray, is_measured: np.ndarray, fill_value: float | None) -> np.ndarray:
    """After smoothing, air is a narrow peak at one end of the histogram. A scan may have no such peak."""
    size = (1, _SMOOTHING_WIDTH, _SMOOTHING_WIDTH)
    measured = planes[is_measured]
    stride = len(measured) // _MAX_SAMPLE_COUNT | 1
    low, high = np.percentile(measured[::stride], [0.1, 99.9]).tolist()
    weights = ndimage.uniform_filter(is_measured.astype(np.float32), size).clip(1e-3)
    smoothed = ndimage.uniform_filter(planes.clip(low, high) * is_measured, size) / weights
    values = np.sort(smoothed[is_measured][::stride])
    if fill_value is None and low >= 0 and np.median(_get_border(smoothed)) > low + 0.9 * (high - low):
        smoothed, values = -smoothed, -values[::-1]  # a transmission image, in which air is brightest

    mean, lowest = float(values.mean(dtype=np.float64)), float(values[len(values) // 100])
    if not values[0] < mean < values[-1]:
        return ~is_measured
    air, tissue = _estimate_mode(values[values < mean]), float(np.median(values[values >= mean]))
    if air - lowest > _MAX_AIR_TAIL * (tissue - air):  # the peak is tissue, such as muscle; air may lie below
        air, tissue = _estimate_mode(values[values <= (lowest + air) / 2]), air
    is_air = smoothed < air + _THRESHOLD * (tissue - air)
    has_tail = air - lowest > _MAX_AIR_TAIL * (tissue - air)
    # A peak well above 0 is dark tissue, unless it surrounds the rest, as noise or a detector's offset does.
    is_surrounding = _get_border(is_air & is_measured).mean() > _MIN_AIR_BORDER_FRACTION
    noise = np.median(abs(measured[::stride] - air))
    is_tissue = air > min(_MAX_AIR_TO_TISSUE * tissue, _MAX_AIR_TO_NOISE * noise) >= 0 and not is_surrounding
    return ~is_measured if has_tail or is_tissue or tissue - air < 1e-3 * (high - low) else is_air
