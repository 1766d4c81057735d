"""What a thread does with its token's sums for some strips of weight rows, from `column` on."""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import activations, fp4, ptx
from moe_gemm.backends.cutedsl.kernels.finalize import emit_if, fc2_alpha, row_factors, row_targets
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import (
    ACTIVATION_INPUTS,
    WARP,
    Fc1Args,
    Fc2Args,
    GemmArgs,
)
from moe_gemm.backends.sm100.kernels.images import code_offset, hidden_images, scale_offset
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.formats.geometry import CHUNK_K, SCALE_BLOCK, STRIP

STEP_BLOCKS = CHUNK_K // SCALE_BLOCK
STRIP_PIECES = 4
"""Of 16 bytes, in a strip of FC2's results."""
ROWS_PER_STORE = WARP // STRIP_PIECES


def scale_acc(
    spec: Sm100Spec,
    args: GemmArgs,
    work: Work,
    acc: list[Float32],
    column: Int32,
    alphas: list[Float32],
) -> list[Float32]:
    """Runs of 16 columns take the alphas in turn."""
    values = [value * alphas[i // SCALE_BLOCK % len(alphas)] for i, value in enumerate(acc)]
    if not spec.biased:
        return values
    first = activations.bias_address(args, work, column, len(acc))
    biases = [bias for i in range(0, len(acc), 4) for bias in ptx.load(first + 4 * i, 4, Float32)]
    return [value + bias for value, bias in zip(values, biases, strict=True)]


class HiddenRow(NamedTuple):
    """A thread's row of FC1's output."""

    row: Int32
    alphas: list[Float32]
    encode: Float32


def find_hidden_row(
    spec: Sm100Spec, args: GemmArgs, fc1: Fc1Args, work: Work, first_row: Int32
) -> HiddenRow:
    """Finds this thread's row. The lanes take consecutive rows."""
    alphas = activations.load_fc1_alphas(spec.epilogue, args, fc1, work, w4a4=True)
    return HiddenRow(first_row + cute.arch.lane_idx(), alphas, activations.load_hidden_encode(fc1))


def activate(spec: Sm100Spec, fc1: Fc1Args, values: list[Float32]) -> list[list[Float32]]:
    """Applies the activation, and returns blocks of FC1's output."""
    runs = [values[at : at + SCALE_BLOCK] for at in range(0, len(values), SCALE_BLOCK)]
    return activations.activate(spec.epilogue, runs, fc1)


def store_hidden(
    spec: Sm100Spec,
    args: GemmArgs,
    fc1: Fc1Args,
    work: Work,
    own: HiddenRow,
    acc: list[Float32],
    column: Int32,
) -> None:
    """FC1's epilogue: activates, quantises, and stores into the images that FC2 stages."""
    blocks = activate(spec, fc1, scale_acc(spec, args, work, acc, column, own.alphas))
    words: list[Uint32] = []
    scales = Uint32(0)
    for index, block in enumerate(blocks):
        codes, scale = fp4.quantize_block([v * own.encode for v in block], native=True)
        words, scales = words + codes, scales | scale << 8 * index
    first_block = column >> (3 + ACTIVATION_INPUTS[spec.epilogue])
    wanted = (own.row < work.stored_rows) & (first_block < args.hidden_chunks * STEP_BLOCKS)
    first_image, image_bytes = hidden_images(spec, args, work)
    image, block = first_image + (first_block >> 4) * image_bytes, first_block & 15
    for at in range(0, len(words), 4):
        ptx.store_if(wanted, image + code_offset(own.row, block * 8 + at * 4), *words[at : at + 4])
    scales_at = image + (scale_offset(own.row, block >> 2) + (block & 3))
    ptx.store_bytes_if(wanted, scales_at, scales, len(blocks))


class OutputRows(NamedTuple):
    """The factor of a thread's row of sums, and the rows of which it stores a piece."""

    factor: Float32
    alphas: list[Float32]
    targets: list[Int64]
    stored: list[Boolean]


def find_output_rows(
    spec: Sm100Spec, args: GemmArgs, fc2: Fc2Args, work: Work, slot: Int32, first_row: Int32
) -> OutputRows:
    """Reads what the routing warp left in the queue's slot."""
    lane = cute.arch.lane_idx()
    factor = ptx.load(row_factors(slot) + (first_row + lane) * 4, kind=Float32)[0]
    rows = [first_row + (lane >> 2) + first for first in range(0, WARP, ROWS_PER_STORE)]
    places = [ptx.load(row_targets(slot, spec.cta_rows) + row * 4)[0] for row in rows]
    piece = fc2.out + Int64((lane & 3) * 16)
    return OutputRows(
        factor,
        [fc2_alpha(args, fc2, work)] if spec.biased else [],
        [ptx.row_address(piece, place, fc2.out_width * 2) for place in places],
        [row < work.stored_rows for row in rows],
    )


def regroup(words: list[Uint32], staging: Int32) -> list[list[Uint32]]:
    """Turns one row per lane into a piece of four rows per lane, so that stores fill sectors."""
    lane = cute.arch.lane_idx()

    def address(row: Int32, piece: Int32 | int) -> Int32:
        # Swizzled, so that eight rows fall into different banks.
        return staging + row * (2 * STRIP) + ((piece ^ row >> 1) & 3) * 16

    cute.arch.sync_warp()
    for piece in range(STRIP_PIECES):
        ptx.store(address(lane, piece), *words[4 * piece : 4 * piece + 4])
    cute.arch.sync_warp()
    source = address(lane >> 2, lane)
    return [ptx.load(source + row * 2 * STRIP, 4, Uint32) for row in range(0, WARP, ROWS_PER_STORE)]


def add_to_output(
    spec: Sm100Spec,
    args: GemmArgs,
    fc2: Fc2Args,
    work: Work,
    own: OutputRows,
    acc: list[Float32],
    column: Int32,
    staging: Int32,
) -> None:
    """FC2's epilogue weighs the accumulators, and adds or stores them."""
    if spec.biased:
        acc = scale_acc(spec, args, work, acc, column, own.alphas)
    values = [value * own.factor for value in acc]
    columns_left = fc2.out_width - column - (cute.arch.lane_idx() & 3) * 8
    for first in range(0, len(values), STRIP):
        starts = range(first, first + STRIP, 2)
        words = [ptx.pack_pair(values[at], values[at + 1], spec.dtype) for at in starts]
        for index, piece in enumerate(regroup(words, staging)):
            address = own.targets[index] + Int64(column * 2) + first * 2
            emit_if(spec, own.stored[index] & (first < columns_left), address, piece)
