"""Trials on seeded inputs of their own: tuning never sees or touches the caller's."""

from collections.abc import Callable
from functools import cached_property, partial

import torch

from autotune import Trial, bucket, check_close
from moe_gemm.pipeline import Call, Pipeline
from moe_gemm.problem import MAX_RELATIVE_ERROR, MAX_ROW_ERROR, Problem
from moe_gemm.synthetic import TUNING_SKEW, busiest_rank_ids
from moe_gemm.tactics import GemmTactic
from moe_gemm.torch_backend import count_local, run_experts
from moe_gemm.weights import Weights
from moe_gemm.workspace import plan_workspace

SEED = 515
POISON = 0xFF
"""As bytes of a float this is NaN, and of an index -1."""


class GpuWorkbench:
    """One bucket's inputs and reference, made when the first trial needs them."""

    def __init__(
        self,
        problem: Problem,
        weights: Weights,
        tokens: int,
        build: Callable[[GemmTactic, GemmTactic], Pipeline],
    ) -> None:
        self._problem, self._weights, self._build = problem, weights, build
        self._tokens = bucket(tokens)

    @cached_property
    def _case(self) -> tuple[Call, torch.Tensor]:
        problem, tokens, device = self._problem, self._tokens, self._weights.device
        generator = torch.Generator(device).manual_seed(SEED)
        dtype = getattr(torch, problem.dtype)
        x = torch.randn(tokens, problem.hidden, generator=generator, dtype=dtype, device=device)
        scratch = torch.empty(
            plan_workspace(problem, tokens).size, dtype=torch.uint8, device=device
        )
        ids = busiest_rank_ids(
            tokens, problem.num_experts, problem.local_experts, problem.top_k, SEED
        ).to(device)
        factors = 0.5 + torch.rand(
            ids.shape, generator=generator, dtype=torch.float32, device=device
        )
        expected = run_experts(self._weights, problem.activation, x, ids, factors)
        # Whatever the weights' scale, the output then lies well inside float16's range.
        if largest := float(expected.abs().max()):
            for tensor in (factors, expected):
                tensor.mul_(1024 / largest)
        return Call(x, ids, factors, torch.empty_like(x), scratch, 0), expected

    def trial(self, fc1: GemmTactic, fc2: GemmTactic) -> Trial:
        """See `runners.Workbench`."""
        call, expected = self._case
        run = partial(self._build(fc1, fc2).launch, call, call.x.device.index)

        def check() -> float:
            call.scratch.fill_(POISON)
            call.out.view(torch.uint8).fill_(POISON)
            run()
            return check_close(
                call.out, expected, overall=MAX_RELATIVE_ERROR, per_row=MAX_ROW_ERROR
            )

        flops, bytes_moved = self._problem.work(*count_local(call.ids, self._weights.experts))
        return Trial(
            run=run,
            check=check,
            flops=flops,
            bytes_moved=bytes_moved,
            routing=f"lognormal {TUNING_SKEW} seed {SEED}",
        )
