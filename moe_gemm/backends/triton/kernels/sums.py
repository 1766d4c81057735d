"""Sums in a fixed order, in float32."""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels.sort import load_counts, load_experts

IN_FLIGHT = tl.constexpr(8)


@triton.jit
def triton_combine(
    ids: tl.tensor,
    id_words: tl.tensor,
    expert_offset: tl.tensor,
    expert_map: tl.tensor,
    mapped_ids: tl.tensor,
    capacity: tl.tensor,
    local_experts: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    zero_unused: tl.tensor,
    top_k: tl.tensor,
    width: tl.tensor,
    block: tl.constexpr,
) -> None:
    """A CTA takes a block of one token's columns. Rows of other ranks' routes are never read."""
    blocks = tl.cdiv(width, block)
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * block + tl.arange(0, block)
    total, inside = tl.zeros((block,), tl.float32), columns < width
    if capacity > 0:
        count = load_counts(ids, id_words, token // capacity, capacity > 0, capacity)
        wanted = inside & (token % capacity < count)
        total += tl.load(rows + token * width + columns, mask=wanted, other=0.0).to(tl.float32)
        inside &= (token % capacity < count) | (zero_unused != 0)
    routing = ids, id_words, expert_offset, expert_map, mapped_ids
    for first in range(0, tl.where(capacity > 0, 0, top_k), IN_FLIGHT):
        for step in tl.static_range(IN_FLIGHT):
            route, exists = token * top_k + first + step, first + step < top_k
            wanted = inside & (load_experts(routing, route, exists, local_experts) < local_experts)
            total += tl.load(rows + route * width + columns, mask=wanted, other=0.0).to(tl.float32)
    tl.store(out + token * width + columns, total.to(out.dtype.element_ty), mask=inside)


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
