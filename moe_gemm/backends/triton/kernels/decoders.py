"""A decoder is how one packing gets from memory into the MMA's A operand."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TritonDecoder:
    """What the host needs to know of a decoder, and where its device code is.

    Attributes:
        name: Stands in its kernels' names. The device code is `decode_<name>.py`, which has
            `locate_rows`, `load_stage`, `IN_REGISTERS` and `SCALE`.
        bits: What a weight takes in memory, with its share of the block scales.
        pointee: The dtype in which the weights are read, or None for that of x.
    """

    name: str
    bits: float
    pointee: str | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the weights are a row-major tensor that is multiplied as it is."""
        return self.pointee is None


PLAIN = TritonDecoder("plain", 16)
DECODERS = {"nvfp4": TritonDecoder("nvfp4", 4.5, "uint32"), "bf16": PLAIN}
"""By weight format."""
