"""The readers, and which of them takes a projection."""

from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.projection import Projection
from moe_gemm.checkpoint.readers.base import Reader
from moe_gemm.checkpoint.readers.floats import FloatReader
from moe_gemm.checkpoint.readers.fp8 import FP8Reader
from moe_gemm.checkpoint.readers.int4 import (
    AWQReader,
    CompressedTensorsReader,
    GPTQReader,
    QuarkReader,
)
from moe_gemm.checkpoint.readers.mxfp4 import MXFP4Reader
from moe_gemm.checkpoint.readers.nvfp4 import NVFP4Reader

READERS: list[type[Reader]] = [
    *(CompressedTensorsReader, GPTQReader, AWQReader, QuarkReader),
    *(FloatReader, FP8Reader, MXFP4Reader, NVFP4Reader),
]
"""The first that claims a projection reads it."""

FOREIGN_PARTS = {"pre_quant_scale": "AWQ with scaling at run time"}
"""Formats that have no reader, by a part that only they have."""
_FOREIGN_CODES = {"I32": "another tool's INT4 or INT8", "U32": "MLX's formats", "I8": "INT8"}


def reader_for(
    projection: Projection, expert: int | None = None, half: int | None = None
) -> Reader:
    """The reader of one matrix. Its headers are checked when its shape is first asked for."""
    if part := projection.first(*FOREIGN_PARTS):
        kind = FOREIGN_PARTS[part]
        raise CheckpointError(f"{projection.name(part)} belongs to {kind}, which is not supported")
    for reader in READERS:
        if reader.claims(projection):
            return reader(projection, expert, half)
    name, dtype = projection.name(projection.codes), projection.header(projection.codes).dtype
    kind = _FOREIGN_CODES.get(dtype, "another format")
    raise CheckpointError(f"{name} is {dtype}, as in {kind}, which is not supported")
