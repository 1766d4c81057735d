"""The launches of one call: the intake, FC1, FC2 and, for ordered sums, the combine."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from typing_extensions import override

from autotune import MismatchError
from moe_gemm.backends.base import KernelLauncher
from moe_gemm.backends.cutedsl.intake import Intake, Sizes
from moe_gemm.backends.cutedsl.kernels.specs import UNIT_WEIGHT, CombineSpec, CuteGemm, SortSpec
from moe_gemm.backends.cutedsl.placement import HiddenLayout, place_rows
from moe_gemm.backends.launch import Call, Step
from moe_gemm.backends.scratch import ScratchMap, aligned, max_tiles, plan_scratch
from moe_gemm.formats.base import Matrix, QuantizedTensor
from moe_gemm.formats.geometry import ROW_GROUP, cdiv
from moe_gemm.formats.storage import PackedWeights
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.reference import ROWS_AT_ONCE

ROUTES_PER_SORT_CTA = 256
MAX_SORT_CTAS = 64
SLAB_BYTES = 16 << 20
"""As much of the output as stays in L2 beside the data that streams through."""
KEPT_CALLS = 64
_BY_OFFSET = 0, 0, 0, 0, 1, 0
"""The end of `SortArgs` for a call with neither an expert map nor padding."""


class Dataflow(NamedTuple):
    """How a layer's activations reach FC1, and pass from there to FC2."""

    intake: Intake
    hidden: HiddenLayout
    parts_bytes: int = 0

    def scratch(self, tokens: int) -> ScratchMap:
        """Lays out the scratch of a call."""
        problem, x_bytes = self.intake.problem, self.intake.x_bytes(tokens)
        hidden_bytes = self.hidden.size(problem, tokens)
        return plan_scratch(problem, tokens, hidden_bytes, x_bytes, parts_bytes=self.parts_bytes)

    def specs(self, fc1: CuteGemm, fc2: CuteGemm) -> dict[str, KernelSpec]:
        """All that a call may launch, by name."""
        problem = self.intake.problem
        specs: dict[str, KernelSpec] = {"sort": SortSpec(), "fc1": fc1, "fc2": fc2}
        if problem.ordered:
            specs["combine"] = CombineSpec(problem.dtype)
        return specs | self.intake.specs()


def _slab_blocks(problem: Problem, n_tile: int, tokens: int) -> int:
    """With a short K, FC2's atomics that miss L2 cost more than reading FC1's output again."""
    blocks = max(SLAB_BYTES // (2 * tokens * n_tile), 1)
    pays = 2 * problem.intermediate <= blocks * n_tile < problem.hidden / 2
    return blocks if pays and not problem.ordered else cdiv(problem.hidden, n_tile)


def _sizes_for(flow: Dataflow, fc2: CuteGemm, sm_count: int, tokens: int) -> Sizes:
    problem = flow.intake.problem
    routes, width = tokens * problem.top_k, problem.hidden
    return Sizes(
        scratch=flow.scratch(tokens),
        max_tiles=max_tiles(problem, tokens, fc2.token_tile),
        sort_ctas=min(cdiv(routes, ROUTES_PER_SORT_CTA), MAX_SORT_CTAS),
        combine_ctas=tokens * cdiv(width, CombineSpec.threads * CombineSpec.columns_per_thread),
        clear_bytes=0 if problem.ordered else 2 * tokens * width,
        slab_blocks=_slab_blocks(problem, fc2.n_tile * fc2.cluster_ctas // fc2.tile_ctas, tokens),
        sm_count=sm_count,
    )


class _Placed(NamedTuple):
    """The arguments that follow from the token count and the scratch's address alone."""

    sizes: Sizes
    base: int
    tables: tuple[int, ...]
    """As `SortArgs` has them, from the counters to `route_rows`."""
    fc1: tuple[int, ...]
    fc2: tuple[int, ...]


class CutePipeline(KernelLauncher):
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
        self.flow, self.weights = flow, weights
        self.problem = problem = flow.intake.problem
        self.fc1, self.fc2 = fc1, fc2 = gemms
        if (fc1.token_tile, fc1.chunk_k) != (fc2.token_tile, fc2.chunk_k):
            raise ValueError(f"{fc1.name} and {fc2.name} disagree on the layout between them")
        self._kernels = dict(zip(flow.specs(*gemms), kernels, strict=True))
        self._intake_steps, self._activation = flow.intake.steps, problem.activation.constants
        self._fc1_weights, self._fc2_weights = weights.fc1.addresses(), weights.fc2.addresses()
        x_chunks, hidden_chunks = (
            cdiv(k, fc1.chunk_k) for k in (problem.hidden, problem.intermediate)
        )
        blocks = cdiv(weights.fc1.panels, fc1.panels)
        self._fc1_shape = weights.fc1.panels, x_chunks, hidden_chunks, blocks
        self._fc2_shape = weights.fc2.panels, hidden_chunks, hidden_chunks
        self._fc1_map = fc1.map_arguments(weights.fc1.data.shape)
        self._fc2_map = fc2.map_arguments(weights.fc2.data.shape)
        self._fc1_ctas, self._fc2_ctas = (sm_count - sm_count % g.cluster_ctas for g in gemms)
        self._fc2_constants = blocks * fc1.tile_ctas, self._fc1_ctas, fc2.weight_scale
        self._grouping = problem.local_experts, fc1.token_tile
        # No bound method: the cycle would keep the weights alive after the layer is deleted.
        self._sizes = lru_cache(maxsize=KEPT_CALLS)(partial(_sizes_for, flow, fc2, sm_count))
        self._placed: dict[tuple[int, int], _Placed] = {}

    def _place(self, tokens: int, address: int) -> _Placed:
        """Kept, since torch's allocator hands out the same scratch again and again."""
        sizes, base = self._sizes(tokens), aligned(address)
        at = sizes.scratch
        tables = base, base + at.tiles, base + at.tile_progress, base + at.row_tokens
        shared = *tables, base + at.hidden, sizes.max_tiles
        fc1 = *self._fc1_weights, *shared, *self._fc1_shape, *self._fc1_map
        fc2 = *self._fc2_weights, *shared, *self._fc2_shape, sizes.slab_blocks, *self._fc2_map
        tables_of_sort = *tables, base + at.row_routes, base + at.route_rows
        if len(self._placed) >= KEPT_CALLS:
            self._placed.clear()
        placed = self._placed[tokens, address] = _Placed(sizes, base, tables_of_sort, fc1, fc2)
        return placed

    @override
    def _steps(self, call: Call, device_index: int) -> list[Step]:
        _, ids, route_weights, out_tensor, scratch, offset, scales, expert_map, padding = call
        problem, kernels = self.problem, self._kernels
        tokens, width = out_tensor.shape
        key, out = (tokens, scratch.data_ptr()), out_tensor.data_ptr()
        sizes, base, tables, fc1_gemm, fc2_gemm = self._placed.get(key) or self._place(*key)
        clear_bytes, row_routes = sizes.clear_bytes, tables[4]
        rows = base + sizes.scratch.rows if problem.ordered else out
        factors = base + UNIT_WEIGHT if route_weights is None else route_weights.data_ptr()
        placement = _BY_OFFSET
        if expert_map is not None:
            offset, placement = 0, (expert_map.data_ptr(), 0, len(expert_map), 0, 1, 0)
        elif padding is not None:
            is_weighted, clear = int(route_weights is not None), 0 if padding.zero_unused else out
            # FC1 would zero every row, so the sort zeroes the used ones in its place.
            row_bytes = 2 * width if clear and clear_bytes else 0
            placement = 0, clear, 0, padding.capacity, is_weighted, row_bytes
            clear_bytes = 0 if clear else clear_bytes
        first_id, id_bytes, top_k = ids.data_ptr(), ids.itemsize, problem.top_k
        routes, (experts, token_tile) = tokens * top_k, self._grouping
        sort = first_id, *tables, id_bytes, routes, top_k, offset, experts, token_tile, *placement
        steps, x = self._intake_steps(call, kernels, sizes, base, sort)
        input_scales = 0 if scales is None else scales.values.data_ptr()
        hinted = routes if padding is None else 0
        hint = first_id, placement[0], id_bytes, hinted, offset, experts, placement[2]
        fc1 = *x[:3], out, clear_bytes, *x[3:], *self._activation, input_scales, *hint
        fc2 = rows, row_routes, factors, width, *self._fc2_constants, input_scales
        steps += (
            ("fc1", kernels["fc1"], (fc1_gemm, fc1, self._fc1_ctas)),
            ("fc2", kernels["fc2"], (fc2_gemm, fc2, self._fc2_ctas)),
        )
        if problem.ordered:
            combine = rows, tables[5], out, tokens, top_k, width
            steps.append(("fc2", kernels["combine"], (combine, sizes.combine_ctas)))
        return steps

    @override
    def accept(self, x: QuantizedTensor) -> Matrix:
        return self.flow.intake.accept(x)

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
