"""The Triton launches of one call: sort, FC1, FC2 and, for ordered sums, the combine."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from typing_extensions import override

from moe_gemm.backends.base import Launcher
from moe_gemm.backends.launch import Call, Launch, Step, run
from moe_gemm.backends.scratch import ScratchMap, aligned, bfloat16_hidden_bytes, plan_scratch
from moe_gemm.backends.triton.activations import FORMULAS, formula_constants
from moe_gemm.backends.triton.kernels import specs
from moe_gemm.backends.triton.kernels.toolchain import lacks_atomics
from moe_gemm.backends.triton.tactics import TritonTactic
from moe_gemm.formats.geometry import cdiv
from moe_gemm.formats.storage import PackedGemm, PackedWeights
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem

SORT_CTAS = 256
"""With fewer experts than this, several CTAs share an expert's routes."""
SPARE_SHARE, SPARE_ROUTES = 1.25, 4
"""The grids have room for so much more than this rank's expected routes."""


class _Sizes(NamedTuple):
    """All that follows from the token count."""

    scratch: ScratchMap
    shares: int
    clear_words: int
    grids: tuple[int, int, int, int]


def _sizes_for(problem: Problem, fc1: TritonTactic, fc2: TritonTactic, tokens: int) -> _Sizes:
    routes, experts = tokens * problem.top_k, problem.local_experts
    shares = min(cdiv(routes, specs.SORT_BLOCK), cdiv(SORT_CTAS, experts))
    clear_words = 0 if is_ordered(problem, fc2.arch) else tokens * problem.hidden // 2
    # A CTA with no tile still takes an SM for a moment, so the grid is not for the worst routing.
    rows = min(int(SPARE_SHARE * routes * experts / problem.num_experts) + SPARE_ROUTES, routes)
    tiles = min(rows, experts) + (rows - min(rows, experts)) // fc1.token_tile
    grids = (
        experts * shares + cdiv(clear_words, specs.CLEAR_BLOCK),
        tiles * cdiv(problem.fc1_rows, fc1.n_tile),
        tiles * cdiv(problem.hidden, fc2.n_tile),
        tokens * cdiv(problem.hidden, specs.COMBINE_BLOCK),
    )
    return _Sizes(scratch_for(problem, tokens, fc2.arch), shares, clear_words, grids)


def is_ordered(problem: Problem, arch: str) -> bool:
    """Whether a token's rows are stored and then summed in order."""
    return problem.ordered or lacks_atomics(arch)


def scratch_for(problem: Problem, tokens: int, arch: str) -> ScratchMap:
    """Lays out the scratch of a call."""
    ordered = is_ordered(problem, arch)
    return plan_scratch(problem, tokens, bfloat16_hidden_bytes(problem, tokens), ordered=ordered)


def _matrix_arguments(gemm: PackedGemm) -> tuple[int, ...]:
    """Those that both GEMMs' arguments start with."""
    biases = (0, 0) if gemm.biases is None else (gemm.biases.data_ptr(), 1)
    shape = len(gemm.names) * gemm.rows, gemm.width
    return gemm.data.data_ptr(), gemm.scales.data_ptr(), *biases, *shape


def kernel_specs(problem: Problem, fc1: TritonTactic, fc2: TritonTactic) -> list[KernelSpec]:
    """All that a call launches, in order."""
    ordered = is_ordered(problem, fc2.arch)
    formula, gated = FORMULAS[problem.activation.name].name, problem.activation.gated
    return [
        specs.sort_spec(),
        specs.fc1_spec(fc1.loop(problem), problem.fc1_dtype, formula, gated=gated),
        specs.fc2_spec(fc2.loop(problem), problem.dtype, ordered=ordered),
        *([specs.combine_spec(problem.dtype)] if ordered else []),
    ]


class TritonPipeline(Launcher):
    """One FC1 and one FC2 kernel. `kernels` are those of `kernel_specs`, loaded."""

    def __init__(
        self,
        problem: Problem,
        weights: PackedWeights,
        tactics: tuple[TritonTactic, TritonTactic],
        kernels: Sequence[Kernel],
    ) -> None:
        self.problem, self.weights, self._kernels = problem, weights, kernels
        self.fc1, self.fc2 = fc1, fc2 = tactics
        self._ordered = is_ordered(problem, fc2.arch)
        if fc1.token_tile != fc2.token_tile:
            raise ValueError(f"{fc1} and {fc2} disagree on the layout between them")
        self._gate = formula_constants(problem.activation)
        self._matrices = _matrix_arguments(weights.fc1), _matrix_arguments(weights.fc2)
        # No bound method: the cycle would keep the weights alive after the layer is deleted.
        self._sizes = lru_cache(maxsize=64)(partial(_sizes_for, problem, fc1, fc2))

    def _steps(self, call: Call, device: int) -> list[Step]:
        x, ids, route_weights, out_tensor, scratch, expert_offset, *_ = call
        assert isinstance(x, torch.Tensor) and route_weights is not None
        problem, kernels, top_k = self.problem, self._kernels, self.problem.top_k
        tokens, width = out_tensor.shape
        at, shares, clear_words, grids = self._sizes(tokens)
        base, out, id_words = aligned(scratch.data_ptr()), out_tensor.data_ptr(), ids.itemsize // 4
        tables, hidden = (base, base + at.tiles, base + at.row_routes), base + at.hidden
        rows = base + at.rows if self._ordered else out
        local = expert_offset, problem.local_experts

        grouping = id_words, tokens * top_k, *local, self.fc1.token_tile, shares
        sort = ids.data_ptr(), *tables, out, clear_words, *grouping
        fc1 = *self._matrices[0], *tables, x.data_ptr(), hidden, x.stride()[0], top_k, *self._gate
        fc2 = *self._matrices[1], *tables, hidden, rows, route_weights.data_ptr(), top_k
        steps: list[Step] = [
            ("sort", kernels[0], (sort, grids[0], device)),
            ("fc1", kernels[1], (fc1, grids[1], device)),
            ("fc2", kernels[2], (fc2, grids[2], device)),
        ]
        if self._ordered:
            combine = rows, ids.data_ptr(), out, id_words, top_k, *local, width
            steps.append(("fc2", kernels[3], (combine, grids[3], device)))
        return steps

    @override
    def launch(self, call: Call, device_index: int) -> None:
        run(self._steps(call, device_index), device_index)

    @override
    def launches(self, call: Call) -> list[Launch]:
        return [Launch(*step) for step in self._steps(call, call.out.device.index)]
