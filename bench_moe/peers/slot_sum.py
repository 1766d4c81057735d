"""A weighted sum over each token's local slots, for a peer whose GEMM leaves that to its caller."""

import torch
import triton
import triton.language as tl

COLUMNS = 1024


@triton.jit
def _sum_slots(
    rows: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (width + block - 1) // block
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * block + tl.arange(0, block)
    total = tl.zeros([block], tl.float32)
    for slot in tl.static_range(top_k):
        route = token * top_k + slot
        wanted = (tl.load(ids + route) < experts) & (columns < width)
        total += tl.load(weights + route) * tl.load(rows + route * width + columns, wanted, 0.0)
    tl.store(out + token * width + columns, total, columns < width)


def sum_slots(
    rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int
) -> torch.Tensor:
    """`rows` has one row per route; those of other ranks are not read."""
    (tokens, top_k), width = ids.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    _sum_slots[(tokens * triton.cdiv(width, COLUMNS),)](
        rows, ids, weights, out, experts, top_k, width, COLUMNS
    )
    return out
