"""OpenAI's `matmul_ogs`, in the copy that vLLM ships and with vLLM's routing."""

import importlib
from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as vllm_ogs

from bench_moe.failures import UnavailableError
from bench_moe.peers import Variants, local_map
from moe_gemm.formats.base import parts_of
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem

VERSION = "3.5.1"


@triton.jit(repr=lambda _: "_plain_swiglu")
def _plain_swiglu(sums: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
    return gate * tl.sigmoid(alpha * gate) * up


class MatmulOgs:
    """It fuses the gather, the activation and the sum. It is told how many rows to expect."""

    def __init__(self, problem: Problem, weights: Weights, _: Sequence[int]) -> None:
        if vllm_ogs.triton_kernels_version != VERSION:
            raise UnavailableError(f"it is driven through version {VERSION} of triton_kernels")
        # Only vLLM's import makes its copy known under this name.
        self._ogs = ogs = importlib.import_module("triton_kernels.matmul_ogs")
        ogs.update_opt_flags_constraints({"split_k": 1})
        function = ogs.FnSpecs("plain_swiglu", _plain_swiglu, ("alpha",))
        self._swiglu = ogs.FusedActivation(function, (1.0,), 2)
        self._problem, self._local_map = problem, local_map(problem, weights.device)
        matrices = {name: parts_of(matrix)[0] for name, matrix in weights.row_major().items()}
        self._fc1 = torch.stack([matrices["gate"], matrices["up"]], 2).flatten(1, 2).mT
        self._fc2 = matrices["down"].mT

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        problem = self._problem
        local = ids if self._local_map is None else self._local_map[ids]
        routing, gather, scatter = vllm_ogs.make_routing_data(local, weights, problem.local_experts)
        routing.expected_tokens_per_expt = max(ids.numel() // problem.num_experts, 1)
        hidden, out = x.new_empty(1, ids.numel(), problem.intermediate), x.new_empty(1, *x.shape)
        multiply = partial(self._ogs.matmul_ogs, bias=None, routing_data=routing)
        multiply(x, self._fc1, gather_indx=gather, fused_activation=self._swiglu, y=hidden)
        multiply(hidden[0], self._fc2, scatter_indx=scatter, gammas=routing.gate_scal, y=out)
        return out[0]

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """It chooses its own tiles."""
        return {"matmul_ogs": partial(self._run, x, ids, weights)}
