"""The run-time arguments of each Triton kernel, in order. Importing it does not import Triton."""

from typing import Annotated, NamedTuple

Pointer = Annotated[int, "pointer"]
"""A device address. The spec says what lies there."""
Long = Annotated[int, "64 bits"]

TILE_ENTRY_WORDS = 4
"""A token tile's expert, first row and row count, and padding."""


class TritonSortArgs(NamedTuple):
    """A route is `token * top_k + slot`.

    If `mapped_ids` is not 0, the expert map has so many and replaces the offset. If `capacity` is
    not 0, the call is expert-major, `ids` holds the counts, and `clear_row_words` of each used row
    are zeroed. CTAs beyond the sort's zero `clear_words`. `totals` gets the slots and the rows.
    """

    ids: Pointer
    id_words: int
    expert_offset: int
    expert_map: Pointer
    mapped_ids: int
    capacity: int
    local_experts: int
    totals: Pointer
    tiles: Pointer
    row_routes: Pointer
    token_tile: int
    clear: Pointer
    clear_words: Long
    clear_row_words: Long
    routes: int
    shares: int


class TritonQuantizeTokensArgs(NamedTuple):
    """With no `tokens`, it takes the rows that the sort has listed."""

    x: Pointer
    codes: Pointer
    scales: Pointer
    row_count: Pointer
    row_routes: Pointer
    tokens: int
    x_stride: int
    width: int


class TritonQuantizeGroupsArgs(NamedTuple):
    """`x` is FC1's output."""

    x: Pointer
    codes: Pointer
    scales: Pointer
    row_count: Pointer
    width: int


class TritonFc1Args(NamedTuple):
    """The last four are the constants of the activation's formula."""

    weights: Pointer
    scales: Pointer
    biases: Pointer
    biased: int
    n: int
    k: int
    slot_count: Pointer
    tiles: Pointer
    row_routes: Pointer
    x: Pointer
    x_scales: Pointer
    out: Pointer
    x_stride: int
    top_k: int
    limit: float
    alpha: float
    cubic: float
    beta: float


class TritonFc2Args(NamedTuple):
    """`x` is FC1's output. `out` has a row per token to add to, or a row per route to store."""

    weights: Pointer
    scales: Pointer
    biases: Pointer
    biased: int
    n: int
    k: int
    slot_count: Pointer
    tiles: Pointer
    row_routes: Pointer
    x: Pointer
    x_scales: Pointer
    out: Pointer
    route_weights: Pointer
    weighted: int
    top_k: int


class TritonCombineArgs(NamedTuple):
    """Arguments of the ordered sum over each token's routes. They start like the sort's."""

    ids: Pointer
    id_words: int
    expert_offset: int
    expert_map: Pointer
    mapped_ids: int
    capacity: int
    local_experts: int
    rows: Pointer
    out: Pointer
    zero_unused: int
    top_k: int
    width: int


class TritonLinearArgs(NamedTuple):
    """`out` is `[splits, tokens, n]`, and each split takes `split_stages` stages of K."""

    weights: Pointer
    scales: Pointer
    biases: Pointer
    biased: int
    n: int
    k: int
    x: Pointer
    x_scales: Pointer
    out: Pointer
    x_stride: int
    tokens: int
    split_stages: int


class TritonReduceArgs(NamedTuple):
    """Arguments of the fixed-order sum of `[splits, size]`."""

    parts: Pointer
    out: Pointer
    size: Long
    splits: int
