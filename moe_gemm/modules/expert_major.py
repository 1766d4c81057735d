"""Expert-major input, as DeepEP-style dispatchers give it: a fixed run of rows for each expert."""

import sys
from dataclasses import replace
from typing import Any

import torch

from moe_gemm._checks import FLOAT_DTYPES, ID_DTYPES, check_int, check_tensor
from moe_gemm.backends.launch import Padding
from moe_gemm.formats.base import Matrix, parts_of
from moe_gemm.formats.geometry import ROW_GROUP
from moe_gemm.formats.storage import Weights
from moe_gemm.modules import arguments
from moe_gemm.settings import Settings

LEAST_LIKE_TOKENS = ROW_GROUP + 1
"""A tactic for fewer tokens may have no room for the padding."""


def without_token_count(settings: Settings) -> Settings:
    """Returns the settings of calls that are mostly padding, and so meet no token threshold."""
    return replace(settings, fc2_n256_min_tokens=sys.maxsize)


def check_inputs(
    x: Matrix, counts: torch.Tensor, factors: torch.Tensor | None, weights: Weights
) -> tuple[torch.dtype, int]:
    """Returns the output's dtype, and the rows that each expert has room for. Reads no data."""
    experts, hidden, device = weights.experts, weights.hidden, weights.device
    dtype = arguments.check_x(x, device)
    check_tensor("expert_counts", counts, ID_DTYPES, (experts,), device)
    shape = x.shape
    if len(shape) == 3 and shape[0] == experts and shape[2] == hidden:
        capacity = shape[1]
    elif len(shape) == 2 and shape[0] % experts == 0 and shape[1] == hidden:
        capacity = shape[0] // experts
    else:
        raise ValueError(
            f"with expert_counts, x must have shape [{experts}, capacity, H] or "
            f"[{experts} * capacity, H], with H = {hidden}, got {list(shape)}"
        )
    if factors is not None:
        is_flat = getattr(factors, "ndim", None) == 2
        expected = (experts * capacity, 1) if is_flat else (*shape[:-1], 1)
        check_tensor("topk_weights", factors, FLOAT_DTYPES, expected, device)
    return dtype, capacity


def as_rows(x: Matrix) -> Matrix:
    """Reshapes `[L, C, H]` to `[L * C, H]`, as a view if the strides allow one."""
    if isinstance(x, torch.Tensor):
        return x.flatten(0, -2)
    if len(x.shape) == 2:
        return x
    if any(part.shape[:2] != x.shape[:2] for part in parts_of(x)):
        raise ValueError(
            f"x must be [L * C, H], since the rows of a {type(x).__name__} of shape "
            f"{list(x.shape)} share scales within each expert"
        )
    return type(x)(*(part.flatten(0, 1) for part in parts_of(x)))


def check_padding(
    capacity: int, local: int, experts: int, expected_rows: Any, zero_unused: Any
) -> Padding:
    """The tactic is that of the routed call which would bring this rank `expected_rows`."""
    if not isinstance(zero_unused, bool):
        raise TypeError(f"zero_unused must be True or False, got {zero_unused!r}")
    tokens = local * capacity
    if expected_rows is not None:
        routed = max(check_int("expected_rows", expected_rows, 0), 1) * experts // local
        # No larger call has been warmed up.
        tokens = min(max(routed, LEAST_LIKE_TOKENS), tokens)
    return Padding(capacity, tokens, zero_unused)
