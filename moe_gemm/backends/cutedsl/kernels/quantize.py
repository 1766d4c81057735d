"""W4A4's first launch: some CTAs sort the routes, while the others quantise x to NVFP4."""

from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import fp4, ptx
from moe_gemm.backends.cutedsl.kernels.padding import places_to_visit, token_at
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.sort import await_inputs, sort_routes, start_with_sort
from moe_gemm.backends.cutedsl.kernels.specs import X_ENCODE, QuantizeArgs, QuantizeSpec, SortArgs
from moe_gemm.formats.geometry import SCALE_BLOCK

BLOCKS_IN_FLIGHT = 2


class Block(NamedTuple):
    """16 values of x in pairs, and their number among all blocks if they are to be stored."""

    words: list[Uint32]
    number: Int32
    is_used: Boolean


def load_block(sort: SortArgs, args: QuantizeArgs, index: Int32, places: Int32) -> Block:
    """A row's padding is zeros."""
    place, block = divide(index, args.row_blocks)
    token, is_used = token_at(sort, place, places)
    exists = is_used & (block < args.blocks)
    first = ptx.row_address(args.x + Int64(block * 2 * SCALE_BLOCK), token, args.x_stride_bytes)
    words = [word for at in (0, 16) for word in ptx.load_if(exists, first + at, [Uint32(0)] * 4)]
    return Block(words, token * args.row_blocks + block, is_used)


def store_block(spec: QuantizeSpec, args: QuantizeArgs, block: Block, encode: Float32) -> None:
    """Quantises what `load_block` gave."""
    values = [value * encode for word in block.words for value in ptx.unpack_pair(word, spec.dtype)]
    codes, scale = fp4.quantize_block(values, native=spec.converts_in_hardware)
    ptx.store_if(block.is_used, args.codes + Int64(block.number) * (SCALE_BLOCK // 2), *codes)
    ptx.store_bytes_if(block.is_used, args.block_scales + Int64(block.number), scale, 1)


@cute.jit
def quantize_rows(spec: Constexpr[QuantizeSpec], sort: SortArgs, args: QuantizeArgs) -> None:
    """A thread takes a block at a time."""
    cta, ctas = cute.arch.block_idx()[0] - args.sort_ctas, cute.arch.grid_dim()[0] - args.sort_ctas
    own, step = cta * spec.threads + cute.arch.thread_idx()[0], ctas * spec.threads
    encode = ptx.load(args.input_scales + X_ENCODE, kind=Float32)[0]
    places = places_to_visit(sort, args.tokens)
    for first in cutlass.range(own, places * args.row_blocks, step * BLOCKS_IN_FLIGHT, unroll=1):
        blocks = [load_block(sort, args, first + i * step, places) for i in range(BLOCKS_IN_FLIGHT)]
        for i in cutlass.range_constexpr(BLOCKS_IN_FLIGHT):
            store_block(spec, args, blocks[i], encode)


@cute.kernel
def sort_and_quantize(
    spec: Constexpr[QuantizeSpec], sort: SortArgs, args: QuantizeArgs, share: Int32
) -> None:
    """Each sorting CTA places `share` routes."""
    await_inputs()
    if cute.arch.block_idx()[0] < args.sort_ctas:
        sort_routes(sort, share, args.sort_ctas)
    else:
        quantize_rows(spec, sort, args)


@cute.jit
def launch(
    spec: Constexpr[QuantizeSpec], sort_values: tuple, values: tuple, grid: Int32, stream: CUstream
) -> None:
    """Launches the kernel."""
    sort, args = SortArgs(*sort_values), QuantizeArgs(*values)
    start_with_sort(sort_and_quantize, spec, sort, args, grid, stream)
