"""Sums in a fixed order, in float32."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels.sort import load_experts

IN_FLIGHT = tl.constexpr(8)


@triton.jit
def triton_combine(
    rows: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    id_words: tl.tensor,
    top_k: tl.tensor,
    expert_offset: tl.tensor,
    local_experts: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    """A CTA takes a block of one token's columns. Rows of other ranks' routes are never read."""
    blocks = tl.cdiv(width, block)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for first in range(0, top_k, IN_FLIGHT):
        for step in tl.static_range(IN_FLIGHT):
            route, exists = token * top_k + first + step, first + step < top_k
            expert = load_experts(ids, route, exists, id_words, expert_offset, local_experts)
            wanted = (expert < local_experts) & (columns < width)
            total += tl.load(rows + route * width + columns, mask=wanted, other=0.0).to(tl.float32)
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), mask=columns < width)


@triton.jit
def triton_reduce(
    parts: tl.tensor, out: tl.tensor, size: tl.tensor, splits: tl.tensor, block: tl.constexpr
) -> None:
    """A CTA takes a block of the output."""
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for first in range(0, splits, IN_FLIGHT):
        for step in tl.static_range(IN_FLIGHT):
            wanted = (at < size) & (first + step < splits)
            total += tl.load(parts + size * (first + step) + at, mask=wanted, other=0.0)
    tl.store(out + at, total.to(out.dtype.element_ty), mask=at < size)
