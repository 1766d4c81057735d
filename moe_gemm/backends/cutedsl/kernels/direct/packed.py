"""Strips of weights that are packed for 16-bit tensor cores."""

from cutlass import Float32, Int32, cute

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.decoders.specs import CHUNK_STEPS
from moe_gemm.backends.cutedsl.kernels.direct import operands
from moe_gemm.backends.cutedsl.kernels.direct.spec import MAX_TOKENS, DirectArgs, DirectSpec
from moe_gemm.backends.cutedsl.kernels.direct.steps import Piece
from moe_gemm.backends.cutedsl.kernels.scheduler import divide


def locate(
    spec: DirectSpec, args: DirectArgs, expert: Int32, strip: Int32, chunk: Int32
) -> tuple[Int32, ...]:
    """Counts the chunks of strips before this one, from the first expert's."""
    panel, strip = divide(strip, spec.panel_strips)
    return (((expert * args.panels + panel) * args.k_chunks + chunk) * spec.panel_strips + strip,)


def copy_weights(spec: DirectSpec, args: DirectArgs, piece: Piece, stage: Int32) -> None:
    """A chunk of a strip is contiguous."""
    size = spec.strip_bytes
    operands.stream(stage, args.weights, piece.weights[0], size, size, piece.tokens != 0)


def multiply_piece(
    spec: DirectSpec, stage: Int32, table: Int32, acc: list[list[Float32]]
) -> list[list[Float32]]:
    """Adds one chunk's products to each unit's accumulators."""
    decoder, (part, token) = spec.decoder.code, divide(cute.arch.lane_idx(), MAX_TOKENS)
    weights = decoder.load_chunk(spec, stage, decoder.weight_offsets(spec, Int32(0), Int32(0)), 0)
    acc = list(acc)
    for step in range(CHUNK_STEPS):
        if step % 2 == 0:
            tokens = ptx.load_matrices(operands.token_address(spec, stage, token, 2 * step + part))
        for unit, before in enumerate(acc):
            fragment = decoder.make_fragment(spec, weights, step, unit)
            acc[unit] = operands.multiply(spec, before, fragment, tokens[step % 2 * 2 :][:2])
    return acc
