"""The launches of one call: the prologue, FC1, FC2 and, for ordered sums, the combine."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from typing_extensions import override

from autotune import MismatchError
from moe_gemm.backends.cutedsl.kernels.specs import (
    UNIT_WEIGHT,
    CombineArgs,
    CombineSpec,
    CuteGemm,
    Fc1Args,
    Fc2Args,
    GemmArgs,
    SortArgs,
    SortSpec,
)
from moe_gemm.backends.cutedsl.placement import HiddenLayout, place_rows
from moe_gemm.backends.cutedsl.plans import PlannedLaunch, PlanningLauncher, Slot
from moe_gemm.backends.cutedsl.prologue import Fc1Input, Prologue, Sizes
from moe_gemm.backends.launch import Call
from moe_gemm.backends.scratch import ScratchMap, aligned, max_tiles, plan_scratch
from moe_gemm.formats.base import Matrix, QuantizedTensor
from moe_gemm.formats.geometry import ROW_GROUP, cdiv
from moe_gemm.formats.storage import PackedGemm, PackedWeights
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.reference import ROWS_AT_ONCE

ROUTES_PER_SORT_CTA = 256
MAX_SORT_CTAS = 64
SLAB_BYTES = 16 << 20
"""As much of the output as stays in L2 beside the data that streams through."""


class Dataflow(NamedTuple):
    """How a layer's activations reach FC1, and pass from there to FC2."""

    prologue: Prologue
    hidden: HiddenLayout
    partials_bytes: int = 0

    def scratch(self, tokens: int) -> ScratchMap:
        """Lays out the scratch of a call."""
        problem, x_bytes = self.prologue.problem, self.prologue.x_bytes(tokens)
        hidden_bytes = self.hidden.size(problem, tokens)
        return plan_scratch(
            problem, tokens, hidden_bytes, x_bytes, partials_bytes=self.partials_bytes
        )

    def specs(self, fc1: CuteGemm, fc2: CuteGemm) -> dict[str, KernelSpec]:
        """The kernels that a call may launch, by name."""
        problem = self.prologue.problem
        specs: dict[str, KernelSpec] = {"sort": SortSpec(), "fc1": fc1, "fc2": fc2}
        if between := self.hidden.pass_after(fc1):
            specs["between"] = between
        if problem.ordered:
            specs["combine"] = CombineSpec(problem.dtype)
        return specs | self.prologue.specs()


def _slab_blocks(problem: Problem, n_tile: int, tokens: int) -> int:
    """With a short K, FC2's atomics that miss L2 cost more than reading FC1's output again."""
    blocks = max(SLAB_BYTES // (2 * tokens * n_tile), 1)
    pays = 2 * problem.intermediate <= blocks * n_tile < problem.hidden / 2
    return blocks if pays and not problem.ordered else cdiv(problem.hidden, n_tile)


class CutePipeline(PlanningLauncher):
    """One FC1 and one FC2 kernel. `kernels` are those of `flow.specs`, loaded."""

    reads_maps = True

    def __init__(
        self,
        flow: Dataflow,
        weights: PackedWeights,
        gemms: tuple[CuteGemm, CuteGemm],
        kernels: Sequence[Kernel],
        sm_count: int,
    ) -> None:
        super().__init__()
        self.flow, self.weights, self.problem = flow, weights, flow.prologue.problem
        self.fc1, self.fc2 = fc1, fc2 = gemms
        if (fc1.token_tile, fc1.chunk_k) != (fc2.token_tile, fc2.chunk_k):
            raise ValueError(f"{fc1.name} and {fc2.name} disagree on the layout between them")
        self._kernels = dict(zip(flow.specs(*gemms), kernels, strict=True))
        self._sm_count = sm_count

    def _sizes(self, tokens: int, sms: int) -> Sizes:
        problem, fc2 = self.problem, self.fc2
        routes = tokens * problem.top_k
        return Sizes(
            scratch=self.flow.scratch(tokens),
            max_tiles=max_tiles(problem, tokens, fc2.token_tile),
            sort_ctas=min(cdiv(routes, ROUTES_PER_SORT_CTA), MAX_SORT_CTAS, sms),
            slab_blocks=_slab_blocks(problem, fc2.n_tile * fc2.cluster_n, tokens),
            sm_count=sms,
        )

    def _sort_arguments(self, call: Call, at: ScratchMap, base: int) -> SortArgs:
        problem, expert_map, padding = self.problem, call.expert_map, call.padding
        # FC1 would zero every row, so where unused rows must stay, the sort zeroes the used ones.
        keeps_unused = padding is not None and not padding.zero_unused
        return SortArgs(
            ids=Slot.IDS,
            counters=base,
            tiles=base + at.tiles,
            tile_progress=base + at.tile_progress,
            row_tokens=base + at.row_tokens,
            row_routes=base + at.row_routes,
            route_rows=base + at.route_rows,
            id_bytes=call.ids.itemsize,
            routes=len(call.out) * problem.top_k,
            top_k=problem.top_k,
            expert_offset=call.expert_offset if expert_map is None else 0,
            local_experts=problem.local_experts,
            token_tile=self.fc1.token_tile,
            expert_map=0 if expert_map is None else expert_map.data_ptr(),
            clear=Slot.OUT if keeps_unused else 0,
            mapped_ids=0 if expert_map is None else len(expert_map),
            capacity=0 if padding is None else padding.capacity,
            is_weighted=int(call.weights is not None),
            clear_row_bytes=2 * problem.hidden if keeps_unused and not problem.ordered else 0,
        )

    def _gemm_arguments(
        self, spec: CuteGemm, matrix: PackedGemm, sort: SortArgs, sizes: Sizes, slab_blocks: int
    ) -> tuple[int, ...]:
        weights, global_scales, biases = matrix.addresses()
        arguments = GemmArgs(
            weights=weights,
            global_scales=global_scales,
            biases=biases,
            counters=sort.counters,
            tiles=sort.tiles,
            tile_progress=sort.tile_progress,
            row_tokens=sort.row_tokens,
            hidden=sort.counters + sizes.scratch.hidden,
            max_tiles=sizes.max_tiles,
            panels=matrix.panels,
            k_chunks=cdiv(matrix.width, spec.chunk_k),
            hidden_chunks=cdiv(self.problem.intermediate, spec.chunk_k),
            slab_blocks=slab_blocks,
        )
        return *arguments, *spec.map_arguments(matrix.data.shape)

    def _fc1_arguments(self, call: Call, sort: SortArgs, x: Fc1Input) -> Fc1Args:
        is_cleared = not self.problem.ordered and not sort.clear_row_bytes
        limit, alpha, beta = self.problem.activation.constants
        return Fc1Args(
            x=x.values,
            x_block_scales=x.block_scales,
            x_global_scale=x.global_scale,
            clear=Slot.OUT,
            clear_bytes=call.out.nbytes if is_cleared else 0,
            x_stride_bytes=x.stride_bytes,
            x_row_bytes=x.row_bytes,
            limit=limit,
            alpha=alpha,
            beta=beta,
            input_scales=0 if call.scales is None else call.scales.values.data_ptr(),
            ids=sort.ids,
            expert_map=sort.expert_map,
            id_bytes=sort.id_bytes,
            routes=sort.routes if call.padding is None else 0,
            expert_offset=sort.expert_offset,
            local_experts=sort.local_experts,
            mapped_ids=sort.mapped_ids,
            overlaps_fc2=int(call.sms(self._sm_count) == self._sm_count),
        )

    @override
    def _plan(self, call: Call) -> list[PlannedLaunch]:
        problem, kernels, (tokens, width) = self.problem, self._kernels, call.out.shape
        sizes, base = (
            self._sizes(tokens, call.sms(self._sm_count)),
            aligned(call.scratch.data_ptr()),
        )
        sort = self._sort_arguments(call, sizes.scratch, base)
        launches, x = self.flow.prologue.launches(call, kernels, sizes, base, sort)
        fc1_ctas, fc2_ctas = (
            max(sizes.sm_count // gemm.cluster_ctas, 1) * gemm.cluster_ctas
            for gemm in (self.fc1, self.fc2)
        )
        fc1, fc1_blocks = (
            self._fc1_arguments(call, sort, x),
            cdiv(self.weights.fc1.panels, self.fc1.panels),
        )
        between = self.flow.hidden.pass_after(self.fc1)
        fc2 = Fc2Args(
            out=base + sizes.scratch.rows if problem.ordered else Slot.OUT,
            row_routes=sort.row_routes,
            route_weights=base + UNIT_WEIGHT if call.weights is None else Slot.ROUTE_WEIGHTS,
            out_width=width,
            fc1_blocks=fc1_blocks * self.fc1.tile_ctas + (between.blocks if between else 0),
            fc1_ctas=fc1_ctas,
            weight_scale=self.fc2.weight_scale,
            input_scales=fc1.input_scales,
        )
        first = self._gemm_arguments(self.fc1, self.weights.fc1, sort, sizes, fc1_blocks)
        second = self._gemm_arguments(self.fc2, self.weights.fc2, sort, sizes, sizes.slab_blocks)
        launches.append(PlannedLaunch("fc1", kernels["fc1"], [first, fc1], fc1_ctas))
        if between:
            ctas = sizes.max_tiles * between.blocks
            launches.append(PlannedLaunch("fc1", kernels["between"], [first], ctas))
        launches.append(PlannedLaunch("fc2", kernels["fc2"], [second, fc2], fc2_ctas))
        if problem.ordered:
            combine = CombineArgs(
                rows=fc2.out,
                route_rows=sort.route_rows,
                out=Slot.OUT,
                tokens=tokens,
                top_k=problem.top_k,
                width=width,
            )
            ctas = tokens * cdiv(width, CombineSpec.threads * CombineSpec.columns_per_thread)
            launches.append(PlannedLaunch("fc2", kernels["combine"], [combine], ctas))
        return launches

    @override
    def accept(self, x: QuantizedTensor) -> Matrix:
        return self.flow.prologue.accept(x)

    @override
    def read_hidden(self, call: Call, routes: torch.Tensor) -> torch.Tensor:
        at = self.flow.scratch(len(call.out))
        start = aligned(call.scratch.data_ptr()) - call.scratch.data_ptr()
        scratch = call.scratch.view(-1).view(torch.uint8)[start:]
        local_ids = call.local_ids().flatten()
        rows = scratch[at.route_rows :][: 4 * len(local_ids)].view(torch.int32)[routes].long()
        counts = local_ids[(local_ids >= 0) & (local_ids < self.weights.experts)].bincount()
        padded_rows = int((cdiv(counts, ROW_GROUP) * ROW_GROUP).sum())
        if not 0 <= int(rows.min()) <= int(rows.max()) < padded_rows:
            raise MismatchError("the sort gave a local route no valid row")
        buffer, width = scratch[at.hidden : at.rows], self.problem.intermediate
        places = (place_rows(some, counts.tolist(), self.fc1) for some in rows.split(ROWS_AT_ONCE))
        return torch.cat([self.flow.hidden.read(buffer, some, width).bfloat16() for some in places])
