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
    ids: tl.tuple, route: tl.tensor, exists: tl.tensor, local_experts: tl.tensor
) -> tl.tensor:
    """The routes' local experts, with `local_experts` for those that have none."""
    start, id_words, expert_offset, expert_map, mapped_ids = ids
    address = start + route.to(tl.int64) * id_words
    low_word = tl.load(address, mask=exists, other=-1)
    high_word = tl.load(address + 1, mask=exists & (id_words == 2), other=0)
    is_mapped = (low_word >= 0) & (low_word < mapped_ids)
    unmapped = tl.where(mapped_ids > 0, -1, low_word - expert_offset)
    expert = tl.load(expert_map + low_word, mask=is_mapped, other=unmapped)
    is_local = (expert >= 0) & (expert < local_experts) & (high_word == 0)
    return tl.where(is_local, expert, local_experts)


@triton.jit
def load_counts(
    counts: tl.tensor, words: tl.tensor, expert: tl.tensor, exists: tl.tensor, capacity: tl.tensor
) -> tl.tensor:
    """The rows that some experts use in an expert-major call, from 0 to `capacity`."""
    low_word = tl.load(counts + expert * words, mask=exists, other=0)
    high_word = tl.load(counts + expert * words + 1, mask=exists & (words == 2), other=0)
    is_negative = tl.where(words == 2, high_word, low_word) < 0
    used = tl.where((high_word != 0) | (low_word < 0), capacity, tl.minimum(low_word, capacity))
    return tl.where(is_negative, 0, used)


@triton.jit
def read_tile(tiles: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The expert, the first row and the rows from there on, which an unused slot lacks."""
    entry = tiles + slot * ENTRY_WORDS
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def _most_tiles(rows: tl.tensor, experts: tl.tensor, token_tile: tl.tensor) -> tl.tensor:
    """Returns the most token tiles that so many rows of so many experts can need."""
    active = tl.minimum(rows, experts)
    return active + (rows - active) // token_tile


@triton.jit
def _list_tiles(
    tables: tl.tuple,
    expert: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tensor,
    local_experts: tl.tensor,
) -> None:
    """Fills this expert's slots. The last expert also gives the counts of slots and of rows.

    They start after the most that the experts before can need, so their true need is not asked.
    """
    totals, tiles, _, tile = tables
    first = _most_tiles(first_row, expert, tile)
    end = _most_tiles(first_row + rows, expert + 1, tile)
    for start in range(first, end, ENTRIES_AT_ONCE):
        slot = start + tl.arange(0, ENTRIES_AT_ONCE)
        entry, done = tiles + slot * ENTRY_WORDS, (slot - first) * tile
        tl.store(entry, expert, mask=slot < end)
        tl.store(entry + 1, first_row + done, mask=slot < end)
        tl.store(entry + 2, rows - done, mask=slot < end)
    tl.store(totals, end, mask=expert == local_experts - 1)
    tl.store(totals + 1, first_row + rows, mask=expert == local_experts - 1)


@triton.jit
def _clear(words: tl.tensor, count: tl.tensor, index: tl.tensor, block: tl.constexpr) -> None:
    at = tl.cast(index, tl.int64) * block + tl.arange(0, block)
    tl.store(words + at, 0, mask=at < count)


@triton.jit
def _sort_routes(
    ids: tl.tuple,
    tables: tl.tuple,
    routes: tl.tensor,
    local_experts: tl.tensor,
    shares: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Places one expert's routes from one share of all routes."""
    expert, share = tl.program_id(0) // shares, tl.program_id(0) % shares
    share_size = tl.cdiv(routes, shares * block) * block
    begin, end = share * share_size, tl.minimum((share + 1) * share_size, routes)

    lower = tl.zeros((block,), tl.int32)
    own, own_before = lower, lower
    for start in range(0, routes, block):
        route = start + tl.arange(0, block)
        found = load_experts(ids, route, route < routes, local_experts)
        lower += (found < expert).to(tl.int32)
        own += (found == expert).to(tl.int32)
        own_before += ((found == expert) & (start < begin)).to(tl.int32)
    first_row, rows = tl.sum(lower), tl.sum(own)
    if share == 0:
        _list_tiles(tables, expert, first_row, rows, local_experts)

    next_row = first_row + tl.sum(own_before)
    for start in range(begin, tl.where(rows > 0, end, begin), block):
        route = start + tl.arange(0, block)
        found = load_experts(ids, route, route < end, local_experts)
        is_own = (found == expert).to(tl.int32)
        tl.store(tables[2] + next_row + tl.cumsum(is_own, 0) - 1, route, mask=found == expert)
        next_row += tl.sum(is_own)


@triton.jit
def _list_padded_rows(
    counts: tl.tuple,
    tables: tl.tuple,
    capacity: tl.tensor,
    local_experts: tl.tensor,
    shares: tl.tensor,
    block: tl.constexpr,
) -> tl.tensor:
    """An expert-major call is sorted already, and its rows only close up. Returns the expert's."""
    expert, share = tl.program_id(0) // shares, tl.program_id(0) % shares
    before = tl.zeros((block,), tl.int32)
    for start in range(0, expert, block):
        other = start + tl.arange(0, block)
        before += load_counts(counts[0], counts[1], other, other < expert, capacity)
    first_row = tl.sum(before)
    rows = load_counts(counts[0], counts[1], expert, expert >= 0, capacity)
    if share == 0:
        _list_tiles(tables, expert, first_row, rows, local_experts)
    for start in range(share * block, rows, shares * block):
        row = start + tl.arange(0, block)
        tl.store(tables[2] + first_row + row, expert * capacity + row, mask=row < rows)
    return rows


@triton.jit
def triton_sort(
    ids: tl.tensor,
    id_words: tl.tensor,
    expert_offset: tl.tensor,
    expert_map: tl.tensor,
    mapped_ids: tl.tensor,
    capacity: tl.tensor,
    local_experts: tl.tensor,
    totals: tl.tensor,
    tiles: tl.tensor,
    row_routes: tl.tensor,
    token_tile: tl.tensor,
    clear: tl.tensor,
    clear_words: tl.tensor,
    clear_row_words: tl.tensor,
    routes: tl.tensor,
    shares: tl.tensor,
    block: tl.constexpr,
    clear_block: tl.constexpr,
) -> None:
    """Each expert has `shares` CTAs."""
    expert, share = tl.program_id(0) // shares, tl.program_id(0) % shares
    routing = ids, id_words, expert_offset, expert_map, mapped_ids
    tables = totals, tiles, row_routes, token_tile
    if expert >= local_experts:
        _clear(clear, clear_words, tl.program_id(0) - local_experts * shares, clear_block)
    elif capacity == 0:
        _sort_routes(routing, tables, routes, local_experts, shares, block)
    else:
        rows = _list_padded_rows(routing, tables, capacity, local_experts, shares, block)
        own, words = clear + expert * capacity * clear_row_words, rows * clear_row_words
        for index in range(share, tl.cdiv(words, clear_block).to(tl.int32), shares):
            _clear(own, words, index, clear_block)
