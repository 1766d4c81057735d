"""The one table of the formats that are decoded in registers, for every family that does so."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from moe_gemm.backends.cutedsl.kernels.decoders import specs as decoders
from moe_gemm.formats.packings.base import Packing
from moe_gemm.formats.packings.bf16_rows import BF16_ROWS
from moe_gemm.formats.packings.folded_fragments import FOLDED_MXFP4, FOLDED_NVFP4
from moe_gemm.formats.packings.fp8_fragments import (
    FP8_BLOCK_FRAGMENTS,
    FP8_CHANNEL_FRAGMENTS,
    FP8_TENSOR_FRAGMENTS,
)
from moe_gemm.formats.packings.fp8_pairs import FP8_PAIRS
from moe_gemm.formats.packings.fp12_fragments import FP12_FRAGMENTS
from moe_gemm.formats.packings.int4_fragments import INT4_FRAGMENTS
from moe_gemm.formats.packings.mxfp4_fragments import MXFP4_FRAGMENTS
from moe_gemm.formats.packings.nvfp4_fragments import NVFP4_FRAGMENTS
from moe_gemm.ops.moe import Problem


class Decoding(NamedTuple):
    """The order in which the host lays the bytes out, and the device code that reads them so."""

    packing: Packing[Any]
    decoder: decoders.Decoder


DECODINGS: Mapping[tuple[str, str], Decoding] = MappingProxyType(
    {
        ("nvfp4", "w4a16"): Decoding(NVFP4_FRAGMENTS, decoders.NVFP4),
        ("nvfp4", "w4a4"): Decoding(NVFP4_FRAGMENTS, decoders.NVFP4),
        ("nvfp4", "w4a8"): Decoding(FOLDED_NVFP4, decoders.FOLDED_NVFP4),
        ("mxfp4", "w4a16"): Decoding(MXFP4_FRAGMENTS, decoders.MXFP4),
        ("mxfp4", "w4a8"): Decoding(FOLDED_MXFP4, decoders.FOLDED_MXFP4),
        **{
            (name, "w4a16"): Decoding(packing, decoders.int4(packing.layout))
            for name, packing in INT4_FRAGMENTS.items()
        },
        ("fp8", "w8a8"): Decoding(FP8_BLOCK_FRAGMENTS, decoders.FP8_BLOCKS),
        ("fp8_channel", "w8a8"): Decoding(FP8_CHANNEL_FRAGMENTS, decoders.FP8_ROWS),
        ("fp8_tensor", "w8a8"): Decoding(FP8_TENSOR_FRAGMENTS, decoders.FP8_ROWS),
        ("fp12", "w12a16"): Decoding(FP12_FRAGMENTS, decoders.FP12),
        **{
            (name, "w8a16"): Decoding(packing, decoders.FP8_PAIRS[packing.has_row_scales])
            for name, packing in FP8_PAIRS.items()
        },
        ("bf16", "bf16"): Decoding(BF16_ROWS, decoders.BF16),
    }
)
"""By weight format and precision."""
PACKINGS = MappingProxyType({key: decoding.packing for key, decoding in DECODINGS.items()})


def decoder_of(problem: Problem) -> Any:
    """A layer's `Decoder`, which for 8-bit activations is an `A8Decoder`."""
    return DECODINGS[problem.weights, problem.precision].decoder
