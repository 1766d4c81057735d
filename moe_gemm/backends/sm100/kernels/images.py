"""Where a row's codes and scales lie in an image, and where FC1's output keeps its images."""

from cutlass import Int32, Int64

from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.backends.cutedsl.kernels.specs import GemmArgs
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.formats.geometry import (
    CHUNK_ROW_BYTES,
    IMAGE_SCALE_BYTES,
    STAGE_STEPS,
    STEP_SCALE_BYTES,
)


def stage_count(chunks: Int32) -> Int32:
    """The last stage may be short."""
    return (chunks + STAGE_STEPS - 1) >> 2


def scale_offset(row: Int32, step: Int32) -> Int32:
    """The offset of the word that holds a row's four scales of one step."""
    return step * STEP_SCALE_BYTES + (row & 31) * 16 + (row >> 5) * 4


def code_offset(row: Int32, byte: Int32) -> Int32:
    """The offset of a byte of a row's codes, under the 128-byte swizzle."""
    return IMAGE_SCALE_BYTES + row * CHUNK_ROW_BYTES + (byte ^ (row & 7) << 4)


def hidden_images(spec: Sm100Spec, args: GemmArgs, work: Work) -> tuple[Int64, Int32]:
    """The first of a part's images, one per stage of FC2, and the size of each."""
    # Where K is split, one CTA has all of a tile's rows, and `work.part` is a part of K.
    part = work.tile if spec.splits_k else work.part
    before = Int64(part) * IMAGE_SCALE_BYTES + Int64(work.first_row) * CHUNK_ROW_BYTES
    size = IMAGE_SCALE_BYTES + work.padded_rows * CHUNK_ROW_BYTES
    return args.hidden + before * stage_count(args.hidden_chunks), size
