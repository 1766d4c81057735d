"""Expert-major input, as DeepEP-style dispatchers give it: a fixed run of rows for each expert."""

import sys
from dataclasses import replace

import torch

from moe_gemm._checks import ID_DTYPES, check_tensor
from moe_gemm.formats.base import Matrix
from moe_gemm.settings import Settings


def without_token_count(settings: Settings) -> Settings:
    """The settings of calls whose rows are mostly padding, and so meet no token threshold."""
    return replace(settings, fc2_n256_min_tokens=sys.maxsize)


def _rows_of(x: object, experts: int) -> int:
    if not isinstance(x, Matrix):
        raise TypeError(f"x must be a torch.Tensor or a quantised one, got {type(x).__name__}")
    if len(x.shape) != 2 or x.shape[0] % experts:
        raise ValueError(
            f"with expert_counts, x must have shape [{experts} * capacity, H], got {list(x.shape)}"
        )
    return x.shape[0]


def routes(
    x: Matrix,
    topk_ids: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    counts: torch.Tensor,
    experts: int,
    device: torch.device,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's local id, or -1 beyond its expert's count, and its weight. Reads no data."""
    if topk_ids is not None:
        raise ValueError("topk_ids must be None with expert_counts: a row's place names its expert")
    check_tensor("expert_counts", counts, ID_DTYPES, (experts,), device)
    rows = _rows_of(x, experts)
    capacity = rows // experts
    numbers = torch.arange(max(experts, capacity), dtype=torch.int32, device=device)
    ids = torch.where(numbers[:capacity] < counts[:, None], numbers[:experts, None], -1)
    if topk_weights is None:
        topk_weights = torch.ones((rows, 1), dtype=torch.float32, device=device)
    return ids.view(rows, 1), topk_weights
