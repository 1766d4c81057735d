"""Trials on seeded inputs of their own: tuning never sees or touches the caller's."""

from collections.abc import Callable
from functools import cached_property, partial

import torch

from autotune import Trial, bucket
from moe_gemm.accuracy import TwoStepReference, check_output, global_scale_for
from moe_gemm.nvfp4 import InputScales
from moe_gemm.pipeline import Call, Pipeline
from moe_gemm.problem import Problem
from moe_gemm.synthetic import TUNING_SKEW, busiest_rank_ids
from moe_gemm.tactics import GemmTactic
from moe_gemm.torch_backend import count_local, run_experts
from moe_gemm.weights import PackedWeights
from moe_gemm.workspace import plan_workspace

SEED = 515
POISON = 0xFF
"""As bytes of a float this is NaN, and of an index -1."""
LARGEST_OUTPUT = 1024
"""Whatever the weights' scale, the output is brought to this, well inside float16's range."""


class GpuWorkbench:
    """One bucket's inputs and reference, made when the first trial needs them."""

    def __init__(
        self,
        problem: Problem,
        weights: PackedWeights,
        tokens: int,
        build: Callable[[GemmTactic, GemmTactic], Pipeline],
    ) -> None:
        self._problem, self._weights, self._build = problem, weights, build
        self._tokens = bucket(tokens)

    @cached_property
    def _case(self) -> tuple[Call, torch.Tensor | TwoStepReference]:
        """W4A4's scales are calibrated on this input: under the layer's, all of it might clip."""
        problem, tokens, device = self._problem, self._tokens, self._weights.device
        generator = torch.Generator(device).manual_seed(SEED)
        dtype = getattr(torch, problem.dtype)
        x = torch.randn(tokens, problem.hidden, generator=generator, dtype=dtype, device=device)
        size = plan_workspace(problem, tokens, self._weights.packing.native_fp4).size
        scratch = torch.empty(size, dtype=torch.uint8, device=device)
        ids = busiest_rank_ids(
            tokens, problem.num_experts, problem.local_experts, problem.top_k, SEED
        ).to(device)
        factors = 0.5 + torch.rand(
            ids.shape, generator=generator, dtype=torch.float32, device=device
        )
        call = Call(x, ids, factors, torch.empty_like(x), scratch, 0)
        if not problem.w4a4:
            expected = run_experts(self._weights, problem.activation, x, ids, factors)
            gain = LARGEST_OUTPUT / (float(expected.abs().max()) or 1.0)
            return call._replace(weights=factors * gain), expected.mul_(gain)
        x_scale = global_scale_for(float(x.abs().max()))
        reference = TwoStepReference(problem, self._weights, x, ids, (x_scale, None))
        gain = LARGEST_OUTPUT / (float(reference.output(factors).abs().max()) or 1.0)
        scales = InputScales.on(device, reference.scales)
        return call._replace(weights=factors * gain, scales=scales), reference

    def trial(self, fc1: GemmTactic, fc2: GemmTactic) -> Trial:
        """See `runners.Workbench`."""
        (call, reference), pipeline = self._case, self._build(fc1, fc2)
        run = partial(pipeline.launch, call, call.out.device.index)

        def check() -> float:
            call.scratch.fill_(POISON)
            call.out.view(torch.uint8).fill_(POISON)
            run()
            if isinstance(reference, TwoStepReference):
                return reference.check(call, pipeline.fc1)
            return check_output(call.out, reference)

        flops, bytes_moved = self._problem.work(*count_local(call.ids, self._weights.experts))
        return Trial(
            run=run,
            check=check,
            flops=flops,
            bytes_moved=bytes_moved,
            routing=f"lognormal {TUNING_SKEW} seed {SEED}",
        )
