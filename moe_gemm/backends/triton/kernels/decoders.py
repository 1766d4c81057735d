"""A decoder is how one packing gets from memory into the MMA's A operand."""

from dataclasses import dataclass

from moe_gemm.formats.geometry import CHUNK_K, FP12_UNIT_BYTES, INT4_LAYOUTS, UNIT_ROWS

FP8 = "float8e4nv"
"""Triton's name for e4m3."""


@dataclass(frozen=True)
class TritonDecoder:
    """What the host needs to know of a decoder, and where its device code is.

    Attributes:
        name: The device code is `decode_<name>.py`, which has `locate_rows`, `load_stage`,
            `IN_REGISTERS` and `SCALE`.
        bits: What a weight takes in memory, with its share of the block scales.
        pointee: The dtype in which the weights are read, or None for that of x.
        granularity: What one of the packing's float32 scales covers: a `tensor`, a `channel` or
            a `block`.
        variant: Tells apart the packings that one module reads.
    """

    name: str
    bits: float
    pointee: str | None = None
    granularity: str = "tensor"
    variant: str = ""

    def __str__(self) -> str:
        if self.variant:
            return self.variant
        return self.name if self.granularity == "tensor" else f"{self.name}_{self.granularity}"

    @property
    def is_plain(self) -> bool:
        """Whether the weights are a row-major tensor that is multiplied as it is."""
        return self.name == "plain"

    @property
    def takes_fp8(self) -> bool:
        """Whether the other operand is FP8, with scales of its own."""
        return self.pointee == FP8

    @property
    def promotes(self) -> bool:
        """Whether each stage has sums of its own, which are scaled and added to the tile's."""
        return self.takes_fp8 or self.granularity == "block"


def _of_units(name: str, unit_bytes: int, variant: str = "") -> TritonDecoder:
    # Each pair of rows stages whole words, though it has only two bytes of a last section.
    staged_bytes = unit_bytes + unit_bytes % (2 * UNIT_ROWS)
    return TritonDecoder(name, 8 * staged_bytes / (UNIT_ROWS * CHUNK_K), "uint32", variant=variant)


PLAIN = TritonDecoder("plain", 16)
_FP8_SCALES = {"fp8": "block", "fp8_channel": "channel", "fp8_tensor": "tensor"}
DECODERS = {
    ("nvfp4", "w4a16"): TritonDecoder("nvfp4", 4.5, "uint32"),
    ("mxfp4", "w4a16"): TritonDecoder("mxfp4", 4.25, "uint32"),
    **{(name, "w8a16"): TritonDecoder("fp8", 8, "int8", per) for name, per in _FP8_SCALES.items()},
    **{(name, "w8a8"): TritonDecoder("plain", 8, FP8, per) for name, per in _FP8_SCALES.items()},
    **{
        (layout.name, "w4a16"): _of_units("int4", layout.unit_bytes, layout.packed.name)
        for layout in INT4_LAYOUTS
    },
    ("fp12", "w12a16"): _of_units("fp12", FP12_UNIT_BYTES),
    ("bf16", "bf16"): PLAIN,
}
"""The decoder for each weight format and precision."""
