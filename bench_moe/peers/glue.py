"""The steps round a peer's GEMMs. In its favour, they skip the routes of other ranks."""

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
    """Sums each token's weighted rows. There is a row for each route, but others' are not read."""
    (tokens, top_k), width = ids.shape, rows.shape[1]
    out = rows.new_empty(tokens, width)
    _sum_slots[(tokens * triton.cdiv(width, COLUMNS),)](
        rows, ids, weights, out, experts, top_k, width, COLUMNS
    )
    return out


@triton.jit
def _prepare_rows(
    rows: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    experts: tl.constexpr,
    width: tl.constexpr,
    group: tl.constexpr,
    groups: tl.constexpr,
    gated: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if gated:  # noqa: SIM102 - without it, there are no ids to load
        if tl.load(ids + row) >= experts:
            return
    own = tl.program_id(1) * groups + tl.arange(0, groups)
    columns = own[:, None] * group + tl.arange(0, group)[None, :]
    source = rows + row * (2 * width if gated else width) + columns
    values = tl.load(source, columns < width, 0.0).to(tl.float32)
    if gated:
        values *= tl.sigmoid(values) * tl.load(source + width, columns < width, 0.0)
    if scales is not None:
        scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-10) / 448
        tl.store(scales + row * tl.cdiv(width, group) + own, scale, own * group < width)
        values *= (1 / scale)[:, None]
    tl.store(out + row * width + columns, values.to(out.dtype.element_ty), columns < width)


def gemm_input(
    rows: torch.Tensor, group: int | None, ids: torch.Tensor | None = None, experts: int = 0
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Returns a GEMM's input, and its scales if it is rounded to FP8 in groups of channels.

    With `ids`, `rows` are FC1's, and SwiGLU comes first.
    """
    gated = ids is not None
    if not group and not gated:
        return rows, None
    count, width = len(rows), rows.shape[1] // (2 if gated else 1)
    span = triton.next_power_of_2(min(group or COLUMNS, width))
    out = rows.new_empty(count, width, dtype=torch.float8_e4m3fn if group else rows.dtype)
    scales = rows.new_empty(count, triton.cdiv(width, span), dtype=torch.float32) if group else None
    groups = max(COLUMNS // span, 1)
    _prepare_rows[count, triton.cdiv(width, groups * span)](
        rows, ids, out, scales, experts, width, span, groups, gated
    )
    return out, scales
