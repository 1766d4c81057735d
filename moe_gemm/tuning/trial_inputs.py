"""Trials on seeded inputs of their own: tuning never sees or touches the caller's."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from statistics import fmean

import torch

from autotune import Device, Trial, bucket
from moe_gemm.backends.base import GemmTactic, Launcher
from moe_gemm.backends.launch import Call
from moe_gemm.backends.registry import FAMILIES
from moe_gemm.backends.torch.moe import LOOP
from moe_gemm.formats.nvfp4 import InputScales
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.reference import count_local, run_experts
from moe_gemm.ops.synthetic import TUNING_SKEW, draw_count, evenly_spaced, typical_draws
from moe_gemm.tuning.accuracy import (
    TwoStepReference,
    check_output,
    global_scale_for,
    two_step_reference,
)
from moe_gemm.tuning.expert_counts import Batch

SEED = 515
POISON = 0xFF
"""As bytes of a float this is NaN, and of an index -1."""
LARGEST_OUTPUT = 1024
"""Whatever the weights' scale, the output is brought to this, well inside float16's range."""


def _scratch_bytes(problem: Problem, device: torch.device, tokens: int) -> int:
    arch = Device.of(device).arch
    families = (family for family in FAMILIES.values() if family.serves(arch, problem))
    return max(family.scratch_bytes(arch, problem, tokens) for family in families)


class LayerTrialInputs:
    """One bucket's inputs and reference, made when the first trial needs them."""

    def __init__(
        self,
        problem: Problem,
        weights: Weights,
        tokens: int,
        build: Callable[[GemmTactic, GemmTactic], Launcher],
        recorded: Sequence[Batch] = (),
    ) -> None:
        self._problem, self._weights, self._build = problem, weights, build
        self._tokens, self._recorded = bucket(tokens), recorded

    @cached_property
    def _draws(self) -> list[torch.Tensor]:
        """The ids on which each tactic is timed. It is checked on the middle ones."""
        problem, tokens = self._problem, self._tokens
        batches = evenly_spaced(self._recorded, draw_count(problem, tokens))
        replayed = [batch.ids(tokens, SEED, problem.local_experts) for batch in batches]
        draws = replayed or typical_draws(problem, tokens, SEED)
        return [ids.to(self._weights.device) for ids in draws]

    @cached_property
    def _work(self) -> tuple[float, float]:
        """The mean FLOPs and bytes of a draw."""
        loads = (count_local(ids, self._weights.experts) for ids in self._draws)
        flops, bytes_moved = zip(*(self._problem.work(*load) for load in loads), strict=True)
        return fmean(flops), fmean(bytes_moved)

    def _routing_text(self) -> str:
        source = "recorded" if self._recorded else f"lognormal {TUNING_SKEW} seed {SEED}"
        return f"{source} mean of {len(self._draws)}" if len(self._draws) > 1 else source

    @cached_property
    def _case(self) -> tuple[Call, torch.Tensor | TwoStepReference]:
        """W4A4's scales are calibrated on this input: under the layer's, all of it might clip."""
        problem, tokens, device = self._problem, self._tokens, self._weights.device
        generator = torch.Generator(device).manual_seed(SEED)
        dtype = getattr(torch, problem.x_dtype)
        x = torch.randn(tokens, problem.hidden, generator=generator, dtype=dtype, device=device)
        scratch = x.new_empty(_scratch_bytes(problem, device, tokens), dtype=torch.uint8)
        ids = self._draws[len(self._draws) // 2]
        factors = 0.5 + torch.rand(
            ids.shape, generator=generator, dtype=torch.float32, device=device
        )
        out = torch.empty_like(x, dtype=getattr(torch, problem.dtype))
        call = Call(x, ids, factors, out, scratch, 0)
        x_scale = global_scale_for(float(x.abs().max())) if problem.inputs.is_calibrated else None
        uncalibrated = (x_scale, None) if x_scale else None
        if reference := two_step_reference(problem, self._weights, x, ids, uncalibrated):
            gain = LARGEST_OUTPUT / (float(reference.output(factors).abs().max()) or 1.0)
            scales = reference.scales and InputScales.on(device, reference.scales)
            return call._replace(weights=factors * gain, scales=scales), reference
        pair = (x_scale, x_scale) if x_scale else None
        expected = run_experts(problem, self._weights, x, ids, factors, pair)
        gain = LARGEST_OUTPUT / (float(expected.abs().max()) or 1.0)
        call = call._replace(weights=factors * gain, scales=pair and InputScales.on(device, pair))
        return call, expected.mul_(gain)

    def repeatable_call(self, fc1: GemmTactic, fc2: GemmTactic) -> Callable[[], torch.Tensor]:
        """Returns a function that runs the layer, always on one input, and gives its output."""
        call, launcher = self._case[0], self._build(fc1, fc2)

        def run() -> torch.Tensor:
            launcher.launch(call, call.out.device.index)
            return call.out

        return run

    def trial(self, fc1: GemmTactic, fc2: GemmTactic) -> Trial:
        """Sets the whole layer up with two tactics."""
        (call, reference), launcher = self._case, self._build(fc1, fc2)

        def launch(ids: torch.Tensor) -> Callable[[], object]:
            return partial(launcher.launch, call._replace(ids=ids), call.out.device.index)

        run = launch(call.ids)

        def check() -> float:
            call.scratch.fill_(POISON)
            call.out.view(torch.uint8).fill_(POISON)
            run()
            if isinstance(reference, TwoStepReference):
                return reference.check(call, launcher)
            return check_output(call.out, reference)

        flops, bytes_moved = self._work
        return Trial(
            run=run,
            check=check,
            draws=[launch(ids) for ids in self._draws],
            flops=flops,
            bytes_moved=bytes_moved,
            routing=self._routing_text(),
            capturable=fc1 != LOOP,
        )
