"""How the kernels divide their work. Settings are looked up, never tuned at run time.

They follow from the GPUs' registers and shared memory. None has been timed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton

from fastdiff.kernels.device import DeviceProperties

# 4096 values over 8 warps is 16 a thread, which leaves the backward pass room for its several copies.
_PASS_VALUES, _PASS_CHANNELS, _PASS_WARPS = 4096, 128, 8
_PASS_PROGRAMS = 2048  # enough to fill any GPU many times over
_MAX_PASS_STEPS = 16


def choose_pass_tiling(
    shape: Sequence[int], channels: int, steps: int = 1
) -> tuple[int, tuple[int, int], dict[str, int]]:
    """For a pass over `channels` of an (N, H, W, C) image: the tiles a sample, the grid and the settings.

    A tile is `steps` times PIXELS, which depends on C alone, so the parts of an image have the same tiles.
    """
    samples, height, width, all_channels = shape
    block = min(_PASS_CHANNELS, triton.next_power_of_2(int(all_channels)))
    pixels = min(64, _PASS_VALUES // block)
    tiles = triton.cdiv(height * width, pixels * steps)
    grid = samples * tiles, triton.cdiv(channels, block)
    return tiles, grid, {"PIXELS": pixels, "CHANNELS": block, "num_warps": _PASS_WARPS}


def count_pass_steps(shape: Sequence[int]) -> int:
    """A longer tile reads each channel's settings, and writes its sums, less often."""
    programs, _ = choose_pass_tiling(shape, 1)[1]
    return max(1, min(_MAX_PASS_STEPS, programs // _PASS_PROGRAMS))


def choose_group_tiling(group_size: int) -> dict[str, int]:
    """For adding up the tiles of one group."""
    members = triton.next_power_of_2(group_size)
    return {"MEMBERS": members, "TILES": max(1, 1024 // members), "num_warps": 8}


class ConvTile(NamedTuple):
    rows: int
    columns: int
    outputs: int  # output channels
    depth: int  # input channels in one step of the reduction
    warps: int
    stages: int  # steps whose loads are in flight


# By the bytes of an input value: the tile for large layers, then for those too small to fill the GPU.
# A step is 128 bytes deep, the widest swizzle of shared memory, and 64 pixels are the minimum that wgmma
# takes. Three stages of the large tile are 96 KiB: they fit the 99 KiB of sm_86 and sm_89, and
# sm_90's twice. float32 uses no tensor cores, and holds a step's depth in registers.
_CONV_TILES = {
    1: (ConvTile(8, 16, 128, 128, 8, 3), ConvTile(8, 8, 64, 128, 4, 4)),
    2: (ConvTile(8, 16, 128, 64, 8, 3), ConvTile(8, 8, 64, 64, 4, 4)),
    4: (ConvTile(8, 8, 64, 16, 8, 2), ConvTile(8, 8, 64, 16, 8, 2)),
}
_MAX_PADDING = 1.2  # of a row, up to whole tiles
_MIN_BLOCK = 16  # of tl.dot
_MIN_STEPS = 8  # of one split: twice the stages, or filling the pipeline is most of its work


def _fit_block(block: int, channels: int) -> int:
    return max(_MIN_BLOCK, min(block, triton.next_power_of_2(channels)))


def choose_conv_tile(
    properties: DeviceProperties, shape: Sequence[int], inputs: int, taps: int, itemsize: int
) -> tuple[ConvTile, int]:
    """The tile, and the number of parts that the reduction is split into, for (images, H, W, outputs)."""
    images, height, width, outputs = shape
    for tile in _CONV_TILES[itemsize]:
        tile = tile._replace(outputs=_fit_block(tile.outputs, outputs), depth=_fit_block(tile.depth, inputs))
        tiles = triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns)
        programs = images * tiles * triton.cdiv(outputs, tile.outputs)
        if programs >= properties.sm_count and width > tile.columns // 2:
            return tile, 1
    steps = taps * triton.cdiv(inputs, tile.depth)
    return tile, max(1, min(properties.sm_count // max(programs, 1), steps // _MIN_STEPS))


def to_row_tile(tile: ConvTile, width: int) -> ConvTile | None:
    """The same pixels as one row, which is the only shape to load through a descriptor; None if too wasteful.

    Flattening several rows puts wgmma's first operand in registers, and the compiled loop then reloads them
    while a product is still reading them (Triton's issue 9433).
    """
    pixels = tile.rows * tile.columns
    fits = triton.cdiv(width, pixels) * pixels <= _MAX_PADDING * width
    return tile._replace(rows=1, columns=pixels) if fits else None


def get_register_limit(descriptors: bool, itemsize: int) -> int:
    """Registers per thread. Without a limit, ptxas spills some to fit one more program.

    At 128, two large tiles share a multiprocessor, so one's epilogue can overlap the other's products.
    Pointers with their masks, fp8's scaling and the code of older Tritons each need more.
    """
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    return 128 if descriptors and itemsize == 2 and version >= (3, 8) else 255


class HopperTile(NamedTuple):
    rows: int  # of HOPPER_COLUMNS pixels
    consumer_count: int  # blocks of HOPPER_BLOCK outputs that share them
    tile_count: int  # tiles in a sample, each phase counted
    program_count: int


HOPPER_COLUMNS, HOPPER_BLOCK = 8, 64


def choose_hopper_tile(properties: DeviceProperties, shape: Sequence[int], phases: int) -> HopperTile:
    """The CUDA C++ convolution's tile for (N, H, W, outputs)."""
    samples, height, width, outputs = shape
    costs = {}
    for rows in (32, 16, 8):
        for consumer_count in (2, 1)[outputs // HOPPER_BLOCK % 2 :]:
            tile_count = phases * triton.cdiv(height, rows) * triton.cdiv(width, HOPPER_COLUMNS)
            groups = outputs // HOPPER_BLOCK // consumer_count
            tiles, shared_input_count = samples * tile_count * groups, phases * groups
            programs = min(tiles, max(1, properties.sm_count // shared_input_count) * shared_input_count)
            cost = rows * consumer_count + rows / 4 + 4  # a guess at a tile's products, loads and waits
            costs[HopperTile(rows, consumer_count, tile_count, programs)] = (
                triton.cdiv(tiles, programs) * cost
            )
    return min(costs, key=costs.__getitem__)
