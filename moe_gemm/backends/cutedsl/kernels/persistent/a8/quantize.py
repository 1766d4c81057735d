"""The first launch with 8-bit activations: some CTAs sort, while the others quantise x.

A few warps share a token and hold it in registers, so x is read once. Within each 64 values, word
`4q + p` is written as word `4p + q`, which is the order of the packed weights.
"""

from functools import reduce
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import fp8, ptx
from moe_gemm.backends.cutedsl.kernels.padding import places_to_visit, token_at
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import A8QuantizeArgs, A8QuantizeSpec
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.sort import await_inputs, sort_routes, start_with_sort
from moe_gemm.backends.cutedsl.kernels.specs import WARP, SortArgs
from moe_gemm.formats.geometry import FP8_CHUNK_K

PIECE = A8QuantizeSpec.piece_values
CTA_WARPS = A8QuantizeSpec.threads // WARP
STARTS = range(0, A8QuantizeSpec.warp_values, WARP * PIECE)
"""Of a lane's pieces, from its first."""


class Piece(NamedTuple):
    """Eight values as they were loaded: in 16 bits, or in e4m3 with a scale."""

    words: list[Uint32]
    dtype: str
    scale: Float32 | None = None

    @property
    def pairs(self) -> list[Uint32]:
        """The values as pairs of `dtype`. Codes are widened at each use: registers are scarce."""
        if self.scale is None:
            return self.words
        return [pair for word in self.words for pair in fp8.widen(word)]

    def scaled(self, value: Float32) -> Float32:
        """The true size of one of its values."""
        return value if self.scale is None else value * self.scale


def load_pieces(
    spec: A8QuantizeSpec, args: A8QuantizeArgs, token: Int32, column: Int32, width: Int32
) -> list[Piece]:
    """A lane's share of a token, with zeros from `width` on."""
    row, wanted = (
        ptx.row_address(args.x, token, args.x_stride_bytes),
        [column + at < width for at in STARTS],
    )
    if spec.dtype != "e4m3":
        first = row + Int64(2 * column)
        return [
            Piece(ptx.load_if(is_wanted, first + 2 * at, [Uint32(0)] * 4), spec.dtype)
            for at, is_wanted in zip(STARTS, wanted, strict=True)
        ]
    scales, pieces = ptx.row_address(args.x_scales, token, args.scale_row_stride), []
    for at, is_wanted in zip(STARTS, wanted, strict=True):
        scale = ptx.row_address(scales, (column + at) // FP8_CHUNK_K, args.scale_column_stride)
        codes = ptx.load_if(is_wanted, row + Int64(column) + at, [Uint32(0)] * 2)
        is_rescaled = is_wanted & (args.scale_column_stride != 0)
        pieces.append(Piece(codes, "float16", ptx.load_if(is_rescaled, scale, [Float32(1.0)])[0]))
    return pieces


def token_largest(pieces: list[Piece], books: Int32, first_warp: Int32, warps: Int32) -> Float32:
    """Finds the largest magnitude over the warps that share a token. The whole CTA calls it."""
    sizes = [each.scaled(fp8.largest_magnitude(each.pairs, each.dtype)) for each in pieces]
    # Floats that are not negative have the order of their bits.
    bits = reduce(cutlass.max, (size.bitcast(Int32) & 0x7FFFFFFF for size in sizes))
    warp, lane = cute.arch.thread_idx()[0] // WARP, cute.arch.lane_idx()
    ptx.store_if(lane == 0, books + 4 * warp, cute.arch.warp_redux_sync(bits, "max"))
    cute.arch.sync_threads()
    other = cutlass.min(first_warp + cutlass.min(lane, warps - 1), CTA_WARPS - 1)
    return cute.arch.warp_redux_sync(ptx.load(books + 4 * other)[0], "max").bitcast(Float32)


def choose_scale(
    spec: A8QuantizeSpec, args: A8QuantizeArgs, token: Int32, is_used: Boolean, largest: Float32
) -> tuple[Float32, Float32]:
    """The token's scale, and what its values are multiplied by. A scale per token is kept."""
    scale = fp8.scale_for(largest)
    if spec.dtype != "e4m3":
        return scale, reciprocal(scale)
    given = ptx.row_address(args.x_scales, token, args.scale_row_stride)
    first = ptx.load_if(is_used, given, [scale])[0]
    scale, is_kept = fp8.shifted_above(first, scale), args.scale_column_stride == 0
    factor = cutlass.select_(is_kept, Float32(1.0), reciprocal(scale))
    return Float32(cutlass.select_(is_kept, first, scale)), Float32(factor)


def reciprocal(value: Float32) -> Float32:
    """The correctly rounded reciprocal, as torch computes it."""
    return ptx.asm("rcp.rn.f32 $0, $1;", [value], [Float32])[0]


def store_piece(piece: Piece, factor: Float32, wanted: Boolean, target: Int64) -> None:
    """Lanes two apart swap a word, which gives each two words that are neighbours."""
    values = [
        piece.scaled(v) * factor for p in piece.pairs for v in ptx.unpack_pair(p, piece.dtype)
    ]
    first, second = fp8.encode(values[:4]), fp8.encode(values[4:])
    is_odd = cute.arch.lane_idx() & 2 != 0
    swapped = cute.arch.shuffle_sync_bfly(Uint32(cutlass.select_(is_odd, first, second)), 2)
    words = cutlass.select_(is_odd, swapped, first), cutlass.select_(is_odd, second, swapped)
    ptx.store_if(wanted, target, *map(Uint32, words))


def quantize_token(
    spec: A8QuantizeSpec, args: A8QuantizeArgs, token: Int32, is_used: Boolean, books: Int32
) -> None:
    """Quantises one warp's share of a token. Rows are padded with zeros to whole chunks."""
    warp, lane = cute.arch.thread_idx()[0] // WARP, cute.arch.lane_idx()
    share = divide(warp, args.token_warps)[1]
    column = share * spec.warp_values + lane * PIECE
    width = Int32(cutlass.select_(is_used, args.width, Int32(0)))
    pieces = load_pieces(spec, args, token, column, width)
    largest = token_largest(pieces, books, warp - share, args.token_warps)
    scale, factor = choose_scale(spec, args, token, is_used, largest)
    ptx.store_if(is_used & (column == 0), args.scales + Int64(token) * 4, scale)
    row_bytes = (width + FP8_CHUNK_K - 1) & -FP8_CHUNK_K
    permuted = (column & -64) + (lane & 1) * 32 + (lane & 2) * 8 + (lane & 4) * 2
    target = ptx.row_address(args.codes + Int64(permuted), token, row_bytes)
    for at, piece in zip(STARTS, pieces, strict=True):
        store_piece(piece, factor, column + at < row_bytes, target + at)


@cute.jit
def quantize_tokens(spec: Constexpr[A8QuantizeSpec], sort: SortArgs, args: A8QuantizeArgs) -> None:
    """Consecutive tokens go to different CTAs, so that even a few use many SMs."""
    cta, ctas = cute.arch.block_idx()[0] - args.sort_ctas, cute.arch.grid_dim()[0] - args.sort_ctas
    team = divide(cute.arch.thread_idx()[0] // WARP, args.token_warps)[0]
    teams = divide(Int32(CTA_WARPS), args.token_warps)[0]
    base, turn = ptx.shared_base(), Int32(0)
    places = places_to_visit(sort, args.tokens)
    for first in cutlass.range(cta, places, ctas * teams, unroll=1):
        token, is_used = token_at(sort, first + team * ctas, places)
        quantize_token(spec, args, token, is_used & (team < teams), base + turn)
        # With two sets of books in turn, one barrier a pass is enough.
        turn ^= 4 * CTA_WARPS


@cute.kernel
def sort_and_quantize(
    spec: Constexpr[A8QuantizeSpec], sort: SortArgs, args: A8QuantizeArgs, share: Int32
) -> None:
    """Each sorting CTA places `share` routes."""
    ptx.keep_parameters(args)
    await_inputs()
    if cute.arch.block_idx()[0] < args.sort_ctas:
        sort_routes(sort, share, args.sort_ctas)
    else:
        quantize_tokens(spec, sort, args)


@cute.jit
def launch(
    spec: Constexpr[A8QuantizeSpec], sort: tuple, values: tuple, grid: Int32, stream: CUstream
) -> None:
    """Launches the kernel."""
    start_with_sort(sort_and_quantize, spec, SortArgs(*sort), A8QuantizeArgs(*values), grid, stream)
