"""Rounds activations to FP8 under dynamic scales, as `formats.precisions` defines them."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels.mainloop import GROUP

MAX_CODE = tl.constexpr(448.0)
LEAST_SCALE = tl.constexpr(2.0**-126)


@triton.jit
def _scale_for(largest: tl.tensor) -> tl.tensor:
    return tl.maximum(largest * (1 / MAX_CODE), tl.full((), LEAST_SCALE, tl.float32))


@triton.jit
def triton_quantize_tokens(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    row_routes: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    """A scale for each token. It reads a row twice, the second time from the cache."""
    is_listed = tokens == 0
    count = tl.load(row_count, mask=is_listed, other=tokens)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        row = tl.load(row_routes + index, mask=is_listed, other=index).to(tl.int64)
        largest = tl.zeros((block,), tl.float32)
        for start in range(0, width, block):
            along = start + tl.arange(0, block)
            values = tl.load(x + row * x_stride + along, mask=along < width, other=0.0)
            largest = tl.maximum(largest, tl.abs(values.to(tl.float32)))
        scale = _scale_for(tl.max(largest))
        tl.store(scales + row, scale)
        for start in range(0, width, block):
            along = start + tl.arange(0, block)
            values = tl.load(x + row * x_stride + along, mask=along < width, other=0.0)
            scaled = values.to(tl.float32) * tl.div_rn(1.0, scale)
            tl.store(codes + row * width + along, scaled.to(tl.float8e4nv), mask=along < width)


@triton.jit
def triton_quantize_groups(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    """An odd power of two for each group of each sorted row."""
    groups = tl.cdiv(width, GROUP)
    for index in range(tl.program_id(0), tl.load(row_count), tl.num_programs(0)):
        row = tl.cast(index, tl.int64)
        for first in range(0, groups, block // GROUP):
            group = first + tl.arange(0, block // GROUP)
            along = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
            values = tl.load(x + row * width + along, mask=along < width, other=0.0).to(tl.float32)
            bits = _scale_for(tl.max(tl.abs(values), 1)).to(tl.int32, bitcast=True)
            bits = (tl.minimum(bits, 0x7F000000) + 0xFFFFFF) & 0x7F000000
            scale = bits.to(tl.float32, bitcast=True)
            tl.store(scales + row * groups + group, scale, mask=group < groups)
            scaled = values * tl.div_rn(1.0, scale)[:, None]
            tl.store(codes + row * width + along, scaled.to(tl.float8e4nv), mask=along < width)
