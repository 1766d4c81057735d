"""torch's grouped matmul on the weights dequantised to bfloat16."""

from collections.abc import Sequence
from functools import partial

import torch
from torch.nn import functional

from bench_moe.peers import Variants
from moe_gemm.formats.base import values_of
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem


class GroupedMatmul:
    """In its favour, the host is told how many routes are local."""

    def __init__(self, problem: Problem, weights: Weights, _: Sequence[int]) -> None:
        self._problem = problem
        self._fc1, self._fc2 = (
            torch.empty(
                weights.experts, *problem.matrix(op), dtype=torch.bfloat16, device=weights.device
            )
            for op in ("fc1", "fc2")
        )
        for index in range(weights.experts):
            matrices = {name: values_of(matrix) for name, matrix in weights.expert(index).items()}
            self._fc2[index] = matrices.pop("down")
            self._fc1[index] = torch.cat([matrices[name] for name in sorted(matrices)])

    def _activate(self, rows: torch.Tensor) -> torch.Tensor:
        activation = self._problem.activation
        if not activation.gated:
            return activation(rows)
        return activation(*rows.chunk(2, -1))

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """Returns two ways to sum a token's rows."""
        is_local = ids < self._problem.local_experts
        positions = torch.arange(int(is_local.sum()), device=x.device)
        experts = torch.arange(self._problem.local_experts, dtype=ids.dtype, device=x.device)
        if not len(positions):
            return {"idle": partial(torch.zeros_like, x)}

        def run(*, by_scatter: bool) -> torch.Tensor:
            sorted_ids, routes = ids.view(-1).sort()
            ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
            routes = routes[: len(positions)]
            tokens = routes // ids.shape[1]
            hidden = self._activate(functional.grouped_mm(x[tokens], self._fc1.mT, offs=ends))
            if by_scatter:
                hidden *= weights.view(-1, 1)[routes].to(x.dtype)
            rows = functional.grouped_mm(hidden, self._fc2.mT, offs=ends)
            if by_scatter:
                return torch.zeros_like(x).index_add_(0, tokens, rows)
            row_of = positions.new_zeros(ids.numel()).scatter_(0, routes, positions).view_as(ids)
            factors = (weights * is_local).to(x.dtype)
            return functional.embedding_bag(row_of, rows, mode="sum", per_sample_weights=factors)

        return {
            "index_add": partial(run, by_scatter=True),
            "embedding_bag": partial(run, by_scatter=False),
        }
