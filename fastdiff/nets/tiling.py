"""Running a local network on a large image in overlapping tiles, with the same result as untiled."""

from collections.abc import Callable, Iterator
from itertools import product

from torch import Tensor

# A tile's side without its margins. Its features take about 1 kB a pixel, so a slice of 768² is one tile.
TILE_SIDE = 768


def _iterate_spans(length: int, margin: int, stride: int) -> Iterator[tuple[slice, slice, slice]]:
    """For each tile along one axis: its input range, the valid range of its output, and the destination."""
    count = -(-length // max(TILE_SIDE, 2 * margin))
    step = -(-length // (count * stride)) * stride
    for start in range(0, length, step):
        first, stop = max(start - margin, 0), min(start + step, length)
        yield slice(first, stop + margin), slice(start - first, stop - first), slice(start, stop)


def apply_in_tiles(function: Callable[[Tensor], Tensor], x: Tensor, radius: int, stride: int) -> Tensor:
    """function(x), where an output pixel depends only on input pixels within `radius` of it.

    Tiles start at multiples of the network's `stride`, so that it pools the same pixels.
    """
    if max(x.shape[2:]) <= TILE_SIDE:
        return function(x)
    margin, result = -(-radius // stride) * stride, None
    for rows, columns in product(*(list(_iterate_spans(length, margin, stride)) for length in x.shape[2:])):
        tile = function(x[:, :, rows[0], columns[0]])
        if result is None:
            result = tile.new_empty(*tile.shape[:2], *x.shape[2:])
        result[:, :, rows[2], columns[2]] = tile[:, :, rows[1], columns[1]]
    assert result is not None
    return result
