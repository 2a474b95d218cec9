"""The 3×3 convolution as an implicit matrix product: (pixels, taps·C_in) @ (taps·C_in, C_out).

A program owns a rectangle of pixels and a block of output channels. Each step of its reduction reads
that rectangle, moved by one tap; what falls outside the image reads as zero, which is the padding.

    none   3×3 taps at offsets −1 … 1
    down   3×3 taps at offsets 0 … 2, reading every other pixel
    up     four phases, one for each pixel of a 2×2 square of the result, each of 2×2 taps

Weights come from `packing`.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fastdiff.kernels import device
from fastdiff.kernels.sums import store_tile_sums
from fastdiff.kernels.tiling import ConvTile, choose_conv_tile, get_register_limit, to_row_tile


@triton.jit
def _locate_tile(
    height: tl.tensor, width: tl.tensor, UPSAMPLING: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's sample, phase, top and left. Height and width are the result's, before upsampling."""
    column_count, row_count = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS)
    phase, tile = tl.program_id(0) % (UPSAMPLING * UPSAMPLING), tl.program_id(0) // (UPSAMPLING * UPSAMPLING)
    return (
        tile // (column_count * row_count),
        phase,
        tile // column_count % row_count * ROWS,
        tile % column_count * COLUMNS,
    )


@triton.jit
def _compute_window(
    sample: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    channel: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A rectangle of an image: its 64-bit start, its 32-bit (pixels, channels) offsets, and two masks."""
    pixel = tl.arange(0, ROWS * COLUMNS)
    y, x = pixel // COLUMNS * STRIDE, pixel % COLUMNS * STRIDE
    is_pixel = (top + y >= 0) & (top + y < height) & (left + x >= 0) & (left + x < width)
    start = ((sample.to(tl.int64) * height + top) * width + left) * channels
    offsets = ((y * width + x) * channels)[:, None] + channel[None, :]
    return start, offsets, is_pixel, is_pixel[:, None] & (channel < channels)[None, :]


@triton.jit
def _accumulate_taps(
    total: tl.tensor,
    image: tl.tensor,
    weights: tl.tensor,  # (phases·taps, C_out, C_in)
    sample: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    first_tap: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    SIDE: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
) -> tl.tensor:
    """Add this split's part of a SIDE × SIDE convolution whose first tap reads from (top, left)."""
    first_output = tl.program_id(1) * OUTPUTS
    blocks = tl.cdiv(inputs, DEPTH)
    steps, split, splits = SIDE * SIDE * blocks, tl.program_id(2), tl.num_programs(2)
    begin, end = steps * split // splits, steps * (split + 1) // splits
    if SIDE > 1:
        # Only a shortcut's part can be empty. Allowing for an empty loop makes ptxas serialise fp8's wgmma.
        tl.assume(begin < end)
    for step in range(begin, end):
        tap, first_input = step // blocks, step % blocks * DEPTH
        y, x = top + tap // SIDE, left + tap % SIDE
        if DESCRIPTORS:
            values = image.load([sample, y, x, first_input]).reshape(ROWS * COLUMNS, DEPTH)
            matrix = weights.load([first_tap + tap, first_output, first_input]).reshape(OUTPUTS, DEPTH)
        else:
            channel, output = first_input + tl.arange(0, DEPTH), first_output + tl.arange(0, OUTPUTS)
            start, offsets, _is_pixel, inside = _compute_window(
                sample, y, x, channel, height, width, inputs, STRIDE, ROWS, COLUMNS
            )
            values = tl.load(image + start + offsets, inside, 0.0)
            entries = ((first_tap + tap) * outputs + output[:, None]) * inputs + channel[None, :]
            matrix = tl.load(
                weights + entries, (output[:, None] < outputs) & (channel[None, :] < inputs), 0.0
            )
        if values.dtype == tl.float32:
            total = tl.dot(values, matrix.T, total, input_precision="ieee")
        else:
            total = tl.dot(values, matrix.T, total)
    return total


@triton.jit
def _conv_kernel(
    image: tl.tensor | None,  # None: add up `parts` instead
    weights: tl.tensor | None,
    shortcut: tl.tensor | None,
    shortcut_weights: tl.tensor | None,
    skip: tl.tensor | None,  # the shortcut's second input
    skip_weights: tl.tensor | None,
    weight_scale: tl.tensor | None,
    parts: tl.tensor | None,  # (splits, tiles, pixels of a tile, C_out), in float32
    bias: tl.tensor | None,
    residual: tl.tensor | None,
    result: tl.tensor | None,  # None: write one of `parts` instead
    tile_sums: tl.tensor | None,
    image_height: tl.tensor,
    image_width: tl.tensor,
    inputs: tl.tensor,
    shortcut_inputs: tl.tensor,
    skip_inputs: tl.tensor,
    outputs: tl.tensor,
    bias_stride: tl.tensor,
    splits: tl.tensor,
    DOWNSAMPLING: tl.constexpr,  # 2 for "down"
    UPSAMPLING: tl.constexpr,  # 2 for "up"
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SHORTCUT_DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A whole convolution, or either half of one whose reduction is split."""
    device.wait_for_previous_kernel(USE_PDL)
    SIDE: tl.constexpr = 4 - UPSAMPLING
    sample, phase, top, left = _locate_tile(
        image_height // DOWNSAMPLING, image_width // DOWNSAMPLING, UPSAMPLING, ROWS, COLUMNS
    )
    height, width = image_height // DOWNSAMPLING * UPSAMPLING, image_width // DOWNSAMPLING * UPSAMPLING
    result_top, result_left = top * UPSAMPLING + phase // UPSAMPLING, left * UPSAMPLING + phase % UPSAMPLING
    output = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_output = output < outputs

    total = tl.zeros((ROWS * COLUMNS, OUTPUTS), tl.float32)
    # fmt: off
    if image is not None:
        padding = 2 - DOWNSAMPLING
        y = top * DOWNSAMPLING + phase // UPSAMPLING - padding
        x = left * DOWNSAMPLING + phase % UPSAMPLING - padding
        total = _accumulate_taps(
            total, image, weights, sample, y, x, phase * SIDE * SIDE, image_height, image_width,
            inputs, outputs, SIDE, DOWNSAMPLING, ROWS, COLUMNS, OUTPUTS, DEPTH, DESCRIPTORS,
        )
        if weight_scale is not None:
            total *= tl.load(weight_scale + output, is_output, 0.0)[None, :]
        if shortcut is not None:
            total = _accumulate_taps(
                total, shortcut, shortcut_weights, sample, result_top, result_left, 0, height, width,
                shortcut_inputs, outputs, 1, UPSAMPLING, ROWS, COLUMNS, OUTPUTS, SHORTCUT_DEPTH, DESCRIPTORS,
            )
        if skip is not None:
            total = _accumulate_taps(
                total, skip, skip_weights, sample, result_top, result_left, 0, height, width,
                skip_inputs, outputs, 1, UPSAMPLING, ROWS, COLUMNS, OUTPUTS, SHORTCUT_DEPTH, DESCRIPTORS,
            )
    # fmt: on

    if parts is not None:
        # Only small layers are split, so these offsets fit 32 bits.
        row = tl.program_id(0) * ROWS * COLUMNS + tl.arange(0, ROWS * COLUMNS)
        part = parts + row[:, None] * outputs + output[None, :]
        part_size = tl.num_programs(0) * ROWS * COLUMNS * outputs
        if result is None:
            tl.store(part + tl.program_id(2) * part_size, total, is_output[None, :])
        else:
            for split in range(splits):
                total += tl.load(part + split * part_size, is_output[None, :], 0.0)

    if result is not None:
        start, offsets, is_pixel, inside = _compute_window(
            sample, result_top, result_left, output, height, width, outputs, UPSAMPLING, ROWS, COLUMNS
        )
        total += tl.load(bias + sample * bias_stride + output, is_output, 0.0).to(tl.float32)[None, :]
        if residual is not None:
            total += tl.load(residual + start + offsets, inside, 0.0).to(tl.float32)
        rounded = total.to(result.dtype.element_ty)
        tl.store(result + start + offsets, rounded, inside)
        if tile_sums is not None:
            store_tile_sums(tile_sums, rounded.to(tl.float32), is_pixel, output, outputs)


def _get_resampling_factors(resample: str) -> tuple[int, int]:
    """What the height and width are divided and multiplied by."""
    return 2 if resample == "down" else 1, 2 if resample == "up" else 1


def get_result_pixels(image: Tensor, resample: str) -> tuple[int, int, int]:
    samples, height, width, _ = image.shape
    downsampling, upsampling = _get_resampling_factors(resample)
    return samples, height // downsampling * upsampling, width // downsampling * upsampling


def _supports_descriptor(tensor: Tensor) -> bool:
    """The copy engine needs rows on 16-byte boundaries; float32 tiles go to registers, and gain nothing."""
    return tensor.shape[-1] * tensor.itemsize % 16 == 0 and tensor.itemsize < 4 and tensor.numel() > 0


def choose_layout(
    image: Tensor, weights: Tensor, shortcuts: Sequence[Tensor], resample: str
) -> tuple[ConvTile, int, int, bool]:
    """The tile, how many a sample has, the splits, and whether it loads through descriptors."""
    properties, (downsampling, upsampling) = (
        device.get_properties(image.device),
        _get_resampling_factors(resample),
    )
    samples, height, width, inputs = image.shape
    phases, height, width = upsampling * upsampling, height // downsampling, width // downsampling
    shape = samples * phases, height, width, int(weights.shape[1])
    tile, splits = choose_conv_tile(
        properties, shape, int(inputs), weights.shape[0] // phases, image.itemsize
    )
    strided = downsampling == 2 or (upsampling == 2 and len(shortcuts) > 0)
    supports_descriptors = (
        properties.capability == 90 and not strided and all(map(_supports_descriptor, (image, *shortcuts)))
    )
    row = to_row_tile(tile, width) if supports_descriptors else None
    tile = row or tile
    return tile, phases * triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns), splits, bool(row)


def allocate_results(
    image: Tensor, weights: Tensor, resample: str, tiles: int, with_sums: bool
) -> list[Tensor]:
    dtype, outputs = torch.float16 if image.dtype == device.FP8 else image.dtype, weights.shape[1]
    result = image.new_empty(*get_result_pixels(image, resample), outputs, dtype=dtype)
    sums = image.shape[0], tiles, outputs, 2
    return [result, image.new_empty(sums, dtype=torch.float64)] if with_sums else [result]


def compute_conv(
    image: Tensor,
    weights: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor,
    residual: Tensor | None,
    shortcuts: Sequence[Tensor],
    shortcut_weights: Sequence[Tensor],
    resample: str,
    with_sums: bool,
) -> list[Tensor]:
    """conv(image)·weight_scale + Σ shortcut @ its weights + bias + residual, then its sums if `with_sums`."""
    tile, tiles, splits, descriptors = choose_layout(image, weights, shortcuts, resample)
    results = allocate_results(image, weights, resample, tiles, with_sums)
    result, tile_sums = results[0], results[1] if with_sums else None
    (samples, _, _, outputs), (downsampling, upsampling) = result.shape, _get_resampling_factors(resample)
    shortcut_depth = tile.depth * image.itemsize // result.itemsize  # the same bytes a step

    products = [(device.align_tensor(image), weights, tile.depth)]
    products += [
        (device.align_tensor(x), w, shortcut_depth) for x, w in zip(shortcuts, shortcut_weights, strict=True)
    ]
    operands: list[Tensor | TensorDescriptor | None] = [None] * 6
    for index, (x, matrix, depth) in enumerate(products):
        if descriptors:
            operands[2 * index] = TensorDescriptor.from_tensor(x, [1, tile.rows, tile.columns, depth])
            operands[2 * index + 1] = TensorDescriptor.from_tensor(matrix, [1, tile.outputs, depth])
        else:
            operands[2 * index : 2 * index + 2] = x, matrix

    reduction = *operands, weight_scale
    epilogue = bias.contiguous(), None if residual is None else residual.contiguous(), result, tile_sums
    shortcut_inputs = (*(x.shape[3] for x in shortcuts), 0, 0)[:2]
    sizes = *image.shape[1:], *shortcut_inputs, outputs, outputs if len(bias) > 1 else 0

    def launch_pass(
        reduction: Sequence[object], parts: Tensor | None, epilogue: Sequence[object], split_count: int
    ) -> None:
        device.launch_kernel(
            _conv_kernel,
            (samples * tiles, triton.cdiv(outputs, tile.outputs), split_count),
            *reduction,
            parts,
            *epilogue,
            *sizes,
            splits,
            DOWNSAMPLING=downsampling,
            UPSAMPLING=upsampling,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            OUTPUTS=tile.outputs,
            DEPTH=tile.depth,
            SHORTCUT_DEPTH=shortcut_depth,
            DESCRIPTORS=descriptors,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=get_register_limit(descriptors, image.itemsize),
        )

    if splits == 1:
        launch_pass(reduction, None, epilogue, 1)
    else:
        parts = result.new_empty(
            splits, samples * tiles, tile.rows * tile.columns, outputs, dtype=torch.float32
        )
        launch_pass(reduction, parts, [None] * len(epilogue), splits)
        launch_pass([None] * len(reduction), parts, epilogue, 1)
    return results
