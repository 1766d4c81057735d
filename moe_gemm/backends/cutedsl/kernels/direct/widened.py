"""Strips of weights that are packed for FP8 tensor cores, widened to meet unrounded tokens.

Rounding so few tokens to e4m3 would take a launch of its own, and would only lose accuracy. Within
each 64 of K, a thread holds 16 consecutive weights, so it reads the same 16 values of its token.
"""

from cutlass import Float32, Int32, Uint32, cute

from moe_gemm.backends.cutedsl.kernels import fp8, ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import A8Decoder
from moe_gemm.backends.cutedsl.kernels.direct import operands
from moe_gemm.backends.cutedsl.kernels.direct.spec import DirectArgs, DirectSpec
from moe_gemm.backends.cutedsl.kernels.direct.steps import Piece
from moe_gemm.backends.cutedsl.kernels.gather import PIECE_BYTES
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.specs import GROUP_BYTES
from moe_gemm.formats.geometry import (
    FP8_PANEL_CHUNK_BYTES,
    MATRIX_SCALE_SLOTS,
    PANEL_ROWS,
    UNIT_ROWS,
)

FLOATS_PER_PIECE = PIECE_BYTES // 4


def _decoder(spec: DirectSpec) -> A8Decoder:
    assert isinstance(spec.decoder, A8Decoder)
    return spec.decoder


def _code_bytes(spec: DirectSpec) -> int:
    return spec.warp_units * _decoder(spec).unit_bytes


def locate(
    spec: DirectSpec, args: DirectArgs, expert: Int32, strip: Int32, chunk: Int32
) -> tuple[Int32, ...]:
    """Where the codes lie, and the block scales or the rows' factors, in pieces of 16 bytes."""
    panel, within = divide(strip, spec.panel_strips)
    first = (expert * args.panels + panel) * args.k_chunks + chunk
    first *= spec.decoder.panel_chunk_bytes // PIECE_BYTES
    codes = first + within * (_code_bytes(spec) // PIECE_BYTES)
    if _decoder(spec).has_block_scales:
        return codes, first + FP8_PANEL_CHUNK_BYTES // PIECE_BYTES
    factor = expert * (args.panels * PANEL_ROWS + MATRIX_SCALE_SLOTS)
    return codes, divide(factor + strip * (spec.warp_units * UNIT_ROWS), FLOATS_PER_PIECE)[0]


def copy_weights(spec: DirectSpec, args: DirectArgs, piece: Piece, stage: Int32) -> None:
    """In the stage, the scales follow the codes."""
    (codes, scales), size, wanted = piece.weights, _code_bytes(spec), piece.tokens != 0
    operands.stream(stage, args.weights, codes, PIECE_BYTES, size, wanted)
    base = args.weights if _decoder(spec).has_block_scales else args.global_scales
    operands.stream(stage + size, base, scales, PIECE_BYTES, spec.strip_bytes - size, wanted)


def _load_scales(spec: DirectSpec, stage: Int32, unit: int) -> list[Float32]:
    """Loads the scales of this thread's two rows of a unit."""
    first = stage + _code_bytes(spec)
    if _decoder(spec).has_block_scales:
        return ptx.load(first, 2, Float32)
    first += 4 * (unit * UNIT_ROWS + (cute.arch.lane_idx() >> 2))
    return [ptx.load(first + 4 * row, kind=Float32)[0] for row in (0, 8)]


def _load_tokens(spec: DirectSpec, stage: Int32, half: int) -> list[Uint32]:
    token, quarter = divide(cute.arch.lane_idx(), 4)
    starts = (operands.token_address(spec, stage, token, 2 * quarter + part) for part in range(2))
    return [word for at in starts for word in ptx.load(at + half * GROUP_BYTES, 4, Uint32)]


def multiply_piece(
    spec: DirectSpec, stage: Int32, table: Int32, acc: list[list[Float32]]
) -> list[list[Float32]]:
    """Adds one chunk's products, scaled in float32, to each unit's accumulators."""
    decoder, units = spec.decoder.code, range(spec.warp_units)
    offsets = decoder.weight_offsets(spec, Int32(0), Int32(0))
    places = [decoder.load_places(spec, stage, offsets, unit) for unit in units]
    products = [[Float32(0.0)] * operands.LANE_ACCS for _ in units]
    for half in range(2):
        tokens = _load_tokens(spec, stage, half)
        for unit in units:
            loaded = decoder.load_half(spec, stage, offsets, table, places[unit], unit, half)
            words = [word for fragment in decoder.make_fragments(loaded) for word in fragment]
            for at in range(0, len(words), 2):
                upper, lower = (fp8.widen_to(word, spec.math_dtype) for word in words[at : at + 2])
                fragment = [upper[0], lower[0], upper[1], lower[1]]
                products[unit] = operands.multiply(
                    spec, products[unit], fragment, tokens[at : at + 2]
                )
    scales = [_load_scales(spec, stage, unit) for unit in units]
    return [
        [
            ptx.fma(value, scales[unit][i // 2], acc[unit][i])
            for i, value in enumerate(products[unit])
        ]
        for unit in units
    ]
