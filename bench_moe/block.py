"""Puts a random router and shared experts round a layer, and checks and times the block."""

import math
from collections.abc import Mapping
from functools import partial
from statistics import median
from typing import Any

import torch

from autotune import tuning
from autotune.runner import Timed
from autotune.timing import capture
from bench_moe.failures import Failures
from bench_moe.measure import Inputs, is_captured, timer_for
from moe_gemm import FusedMoE
from moe_gemm.formats.base import values_of
from moe_gemm.modules.block import MoEBlock
from moe_gemm.modules.parallel import ParallelMoE
from moe_gemm.modules.router import Router
from moe_gemm.modules.shared_experts import DenseMatrices
from moe_gemm.ops.presets import Workload
from moe_gemm.ops.route import route_in_torch
from moe_gemm.tuning.accuracy import check_output

NUDGE, NUDGES = 1e-3, 2
"""A token whose experts change when its logits move by this much is too near a tie to check."""
SELECTION_BIAS = 0.005
"""Small beside the gaps between the best scores, so that the routing stays near uniform."""
TOKENS_AT_ONCE = 1024


class BlockParts:
    """All of a preset's block but its routed experts. A seed gives every rank the same."""

    def __init__(self, workload: Workload, backend: str, device: torch.device, seed: int) -> None:
        model = self._model = workload.model
        self._device, self._seed, self._dtype = device, seed, getattr(torch, workload.dtype)
        generator = torch.Generator().manual_seed(seed)

        def matrix(rows: int, width: int) -> torch.Tensor:
            values = torch.randn(rows, width, generator=generator) / math.sqrt(width)
            return values.to(device, self._dtype)

        hidden, width = model.hidden_size, model.shared_experts * model.intermediate_size
        nudges = SELECTION_BIAS * torch.randn(model.num_experts, generator=generator)
        self.router = Router(
            matrix(model.num_experts, hidden),
            model.top_k,
            selection_bias=nudges.to(device) if model.router.scoring != "softmax" else None,
            backend="torch" if backend == "torch" else "auto",
            **vars(model.router),
        )
        self._shared: DenseMatrices | None = None
        if width:
            gate = matrix(width, hidden) if model.activation.gated else None
            self._shared = gate, matrix(width, hidden), matrix(hidden, width)

    def around(self, experts: FusedMoE | ParallelMoE) -> MoEBlock:
        """Builds the block on some routed experts."""
        return MoEBlock(self.router, experts, shared_experts=self._shared)

    def tune(self, layer: FusedMoE, max_tokens: int) -> None:
        """Tunes the router's and the shared experts' GEMMs, which all arms share."""
        with tuning():
            self.around(layer)._warm_up_dense(max_tokens, self._dtype)

    def make_inputs(self, tokens: int) -> Inputs:
        """Draws tokens, with the ids and weights that the router gives them in float64."""
        generator = torch.Generator(self._device).manual_seed(self._seed)
        batches: list[Inputs] = []
        while sum(len(batch[0]) for batch in batches) < tokens:
            batches.append(self._clear_of_ties(min(tokens, TOKENS_AT_ONCE), generator))
        x, ids, weights = (torch.cat(parts)[:tokens] for parts in zip(*batches, strict=True))
        return x, ids, weights.float()

    def _clear_of_ties(self, at_most: int, generator: torch.Generator) -> Inputs:
        model, router = self._model, self.router
        normal = partial(torch.randn, generator=generator, device=self._device)
        route = partial(
            route_in_torch,
            model.router,
            model.top_k,
            bias=None,
            selection_bias=router.selection_bias,
        )
        x = normal(at_most, model.hidden_size).to(self._dtype)
        logits = x.double() @ router.weight.double().T
        ids, weights = route(logits)
        is_clear = torch.ones(at_most, dtype=torch.bool, device=self._device)
        for nudge in NUDGE * normal(NUDGES, *logits.shape):
            for nudged in (logits + nudge, logits - nudge):
                is_clear &= (route(nudged)[0].sort().values == ids.sort().values).all(1)
        return x[is_clear], ids[is_clear], weights[is_clear]

    def expected(self, x: torch.Tensor, routed: torch.Tensor) -> torch.Tensor:
        """Returns the block's output in float64, given that of its routed experts."""
        if self._shared is None:
            return routed
        *inward, down = (
            values_of(matrix).double().T for matrix in self._shared if matrix is not None
        )
        activation, parts = self._model.activation, x.split(TOKENS_AT_ONCE)
        shared = [activation(*(part.double() @ w for w in inward)) @ down for part in parts]
        return torch.cat(shared).add_(routed)


def _checked_trial(block: MoEBlock, x: torch.Tensor, expected: torch.Tensor) -> tuple[Timed, float]:
    outs = [block(x)]
    if isinstance(block.experts, FusedMoE) and is_captured(block.experts):
        # What is checked is what is timed: the graph's replay.
        graph = capture(lambda: outs.append(block(x)))
        outs[-1].fill_(torch.nan)
        graph.replay()
    return Timed(run=partial(block, x)), check_output(outs[-1], expected)


def measure_block(
    layers: Mapping[str, FusedMoE],
    parts: BlockParts,
    inputs: Inputs,
    expected: Mapping[str, torch.Tensor],
    rounds: int,
    failures: Failures,
) -> dict[str, dict[str, Any]]:
    """Returns the further fields of each right arm's `Measurement`."""
    x = inputs[0]
    checked = failures.attempt(
        layers,
        lambda arm, layer: _checked_trial(parts.around(layer), x, parts.expected(x, expected[arm])),
    )
    samples = timer_for(next(iter(layers.values())))([t for t, _ in checked.values()], rounds)
    return {
        arm: block_fields(parts, median(times), error)
        for (arm, (_, error)), times in zip(checked.items(), samples, strict=True)
    }


def block_fields(parts: BlockParts, us: float, error: float) -> dict[str, Any]:
    """Returns the fields of a `Measurement` that describe the block."""
    return {"block_us": us, "block_error": error, "router_backend": parts.router.backend}
