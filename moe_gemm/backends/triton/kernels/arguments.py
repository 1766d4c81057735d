"""The run-time arguments of each Triton kernel, in order. Importing it does not import Triton."""

from typing import Annotated, NamedTuple

Pointer = Annotated[int, "pointer"]
"""A device address. The spec says what lies there."""
Long = Annotated[int, "64 bits"]

TILE_ENTRY_WORDS = 4
"""A token tile's expert, first row and row count, and padding."""


class TritonSortArgs(NamedTuple):
    """A route is `token * top_k + slot`. CTAs beyond the sort's zero `clear_words` at `clear`."""

    ids: Pointer
    slot_count: Pointer
    tiles: Pointer
    row_routes: Pointer
    clear: Pointer
    clear_words: Long
    id_words: int
    routes: int
    expert_offset: int
    local_experts: int
    token_tile: int
    shares: int


class TritonFc1Args(NamedTuple):
    """The last four are the constants of the activation's formula."""

    weights: Pointer
    global_scales: Pointer
    biases: Pointer
    biased: int
    n: int
    k: int
    slot_count: Pointer
    tiles: Pointer
    row_routes: Pointer
    x: Pointer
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
    global_scales: Pointer
    biases: Pointer
    biased: int
    n: int
    k: int
    slot_count: Pointer
    tiles: Pointer
    row_routes: Pointer
    x: Pointer
    out: Pointer
    route_weights: Pointer
    top_k: int


class TritonCombineArgs(NamedTuple):
    """Arguments of the fixed-order sum over each token's local routes."""

    rows: Pointer
    ids: Pointer
    out: Pointer
    id_words: int
    top_k: int
    expert_offset: int
    local_experts: int
    width: int


class TritonLinearArgs(NamedTuple):
    """`out` is `[splits, tokens, n]`, and each split takes `split_stages` stages of K."""

    weights: Pointer
    global_scales: Pointer
    biases: Pointer
    biased: int
    n: int
    k: int
    x: Pointer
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
