"""Groups the routes by local expert and lists the token tiles.

Each expert's CTAs count all routes for themselves. That repeats work, but needs no barrier, no
atomics and no scratch that someone has cleared, and sets no limit on the number of experts.
"""

import triton
import triton.language as tl

from moe_gemm.backends.triton.kernels import arguments

ENTRY_WORDS = tl.constexpr(arguments.TILE_ENTRY_WORDS)
ENTRIES_AT_ONCE = tl.constexpr(256)


@triton.jit
def load_experts(
    ids: tl.tensor,
    route: tl.tensor,
    exists: tl.tensor,
    id_words: tl.tensor,
    expert_offset: tl.tensor,
    local_experts: tl.tensor,
) -> tl.tensor:
    """The routes' local experts, with `local_experts` for those that have none."""
    address = ids + route.to(tl.int64) * id_words
    expert = tl.load(address, mask=exists, other=-1) - expert_offset
    high_word = tl.load(address + 1, mask=exists & (id_words == 2), other=0)
    is_local = (expert >= 0) & (expert < local_experts) & (high_word == 0)
    return tl.where(is_local, expert, local_experts)


@triton.jit
def read_tile(tiles: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert, the first row and the rows from there on, which an unused slot lacks."""
    entry = tiles + slot * ENTRY_WORDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _most_tiles(rows: tl.tensor, experts: tl.tensor, token_tile: tl.tensor) -> tl.tensor:
    """That so many rows of so many experts can need."""
    active = tl.minimum(rows, experts)
    return active + (rows - active) // token_tile


@triton.jit
def _list_tiles(
    tiles: tl.tensor, expert: tl.tensor, first_row: tl.tensor, rows: tl.tensor, tile: tl.tensor
) -> tl.tensor:
    """Fills this expert's slots, and returns their end.

    They start after the most that the experts before can need, so their true need is not asked.
    """
    first = _most_tiles(first_row, expert, tile)
    end = _most_tiles(first_row + rows, expert + 1, tile)
    for start in range(first, end, ENTRIES_AT_ONCE):
        slot = start + tl.arange(0, ENTRIES_AT_ONCE)
        entry, done = tiles + slot * ENTRY_WORDS, (slot - first) * tile
        tl.store(entry, expert, mask=slot < end)
        tl.store(entry + 1, first_row + done, mask=slot < end)
        tl.store(entry + 2, rows - done, mask=slot < end)
    return end


@triton.jit
def _clear(words: tl.tensor, count: tl.tensor, index: tl.tensor, block: tl.constexpr) -> None:
    at = index.to(tl.int64) * block + tl.arange(0, block)
    tl.store(words + at, 0, mask=at < count)


@triton.jit
def triton_sort(
    ids: tl.tensor,
    slot_count: tl.tensor,
    tiles: tl.tensor,
    row_routes: tl.tensor,
    clear: tl.tensor,
    clear_words: tl.tensor,
    id_words: tl.tensor,
    routes: tl.tensor,
    expert_offset: tl.tensor,
    local_experts: tl.tensor,
    token_tile: tl.tensor,
    shares: tl.tensor,
    block: tl.constexpr,
    clear_block: tl.constexpr,
) -> None:
    """A CTA places one expert's routes from one share of all routes."""
    expert, share = tl.program_id(0) // shares, tl.program_id(0) % shares
    if expert >= local_experts:
        _clear(clear, clear_words, tl.program_id(0) - local_experts * shares, clear_block)
        return
    share_size = tl.cdiv(routes, shares * block) * block
    begin, end = share * share_size, tl.minimum((share + 1) * share_size, routes)

    lower = tl.zeros((block,), tl.int32)
    own, own_before = lower, lower
    for start in range(0, routes, block):
        route = start + tl.arange(0, block)
        found = load_experts(ids, route, route < routes, id_words, expert_offset, local_experts)
        lower += (found < expert).to(tl.int32)
        own += (found == expert).to(tl.int32)
        own_before += ((found == expert) & (start < begin)).to(tl.int32)
    first_row, rows = tl.sum(lower), tl.sum(own)
    if share == 0:
        slots = _list_tiles(tiles, expert, first_row, rows, token_tile)
        tl.store(slot_count, slots, mask=expert == local_experts - 1)

    next_row = first_row + tl.sum(own_before)
    for start in range(begin, tl.where(rows > 0, end, begin), block):
        route = start + tl.arange(0, block)
        found = load_experts(ids, route, route < end, id_words, expert_offset, local_experts)
        is_own = (found == expert).to(tl.int32)
        tl.store(row_routes + next_row + tl.cumsum(is_own, 0) - 1, route, mask=found == expert)
        next_row += tl.sum(is_own)
