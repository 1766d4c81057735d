"""The host's side of `kernels.split_k`: which GEMMs can split K, and the scratch that it takes."""

from dataclasses import replace
from typing import Any

from moe_gemm.backends.cutedsl.kernels.specs import GEMM_PARTIALS_BYTES, LEAST_SPLIT_K, MAX_SPLITS
from moe_gemm.ops.moe import GEMMS, Problem


def most_splits(problem: Problem, op: str) -> int:
    """The most splits that one tile can have. With 1, K is too short to split."""
    return max(min(problem.matrix(op)[1] // LEAST_SPLIT_K, MAX_SPLITS), 1)


def split_tactics(whole: list[Any], problem: Problem, op: str) -> list[Any]:
    """Returns each tactic again with K split, or none if K is too short or sums are ordered.

    Only the last wave's tiles are split, and the sort does not always put the same rows in them.
    So a row's bits could change from run to run.
    """
    can_split = most_splits(problem, op) > 1 and not problem.ordered
    return [replace(tactic, splits_k=True) for tactic in whole if can_split]


def partials_bytes(problem: Problem) -> int:
    """The room for the splits' partial sums, after the counters."""
    return len(GEMMS) * GEMM_PARTIALS_BYTES * any(most_splits(problem, op) > 1 for op in GEMMS)
