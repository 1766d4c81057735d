"""A decoder is how one weight format gets from memory into wgmma's A operand."""

import importlib
from dataclasses import dataclass
from typing import Any

from moe_gemm.formats.geometry import (
    BLOCK_SCALE_BYTES,
    CHUNK_K,
    CHUNK_ROW_BYTES,
    FP8_CHUNK_K,
    FP8_PANEL_CHUNK_BYTES,
    MXFP4_FOLDING,
    MXFP4_UNIT_BYTES,
    NVFP4_FOLDING,
    PANEL_CHUNK_BYTES,
    PANEL_ROWS,
    PANEL_UNITS,
    Folding,
)


@dataclass(frozen=True)
class Decoder:
    """What the host needs to know of a decoder, and where its device code is.

    Attributes:
        module: In this folder. It has `weight_offsets`, `load_chunk` and `make_fragment`.
        suffix: Ends its kernels' names.
        panel_chunk_bytes: The size of one chunk of one panel.
        weight_scale: Weights are decoded to their value divided by this.
        is_plain: Whether the weights are a row-major tensor with no scales. A tensor map then
            loads them, and a dense product's bias has their dtype.
        chunk_k: The K of a chunk.
    """

    module: str
    suffix: str
    panel_chunk_bytes: int
    weight_scale: float = 1.0
    is_plain: bool = False
    chunk_k: int = CHUNK_K

    @property
    def code(self) -> Any:
        """The device module. Importing it loads the compiler."""
        return importlib.import_module(f"{__package__}.{self.module}")


DECODERS = {
    "nvfp4": Decoder("decode_nvfp4", "", PANEL_CHUNK_BYTES, weight_scale=256.0),
    "mxfp4": Decoder("decode_mxfp4", "_mxfp4", PANEL_UNITS * MXFP4_UNIT_BYTES, weight_scale=0.5),
    "bf16": Decoder("decode_bf16", "_plain", PANEL_ROWS * CHUNK_ROW_BYTES, is_plain=True),
}
"""By weight format, those that feed the 16-bit tensor cores."""


@dataclass(frozen=True)
class A8Decoder(Decoder):
    """One that feeds the FP8 tensor cores.

    Its module has `weight_offsets`, `load_places`, `load_half` and `make_fragments`.

    Attributes:
        folding: The table of a 4-bit format.
        has_block_scales: Whether each chunk brings its scales. If not, each row has a factor.
    """

    chunk_k: int = FP8_CHUNK_K
    folding: Folding | None = None
    has_block_scales: bool = False


def _folded(name: str, folding: Folding) -> A8Decoder:
    return A8Decoder("decode_folded", f"_{name}", folding.panel_chunk_bytes, folding=folding)


_FP8_ROWS = A8Decoder("decode_fp8", "_fp8_rows", FP8_PANEL_CHUNK_BYTES)
A8_DECODERS = {
    "nvfp4": _folded("nvfp4", NVFP4_FOLDING),
    "mxfp4": _folded("mxfp4", MXFP4_FOLDING),
    "fp8": A8Decoder(
        "decode_fp8", "_fp8", FP8_PANEL_CHUNK_BYTES + BLOCK_SCALE_BYTES, has_block_scales=True
    ),
    "fp8_channel": _FP8_ROWS,
    "fp8_tensor": _FP8_ROWS,
}
