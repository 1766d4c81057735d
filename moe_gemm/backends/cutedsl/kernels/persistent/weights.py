"""The weight loader: packed weights by bulk copies, or row-major bfloat16 through a tensor map."""

from typing import Protocol

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute
from cutlass.experimental import cuda

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.backends.cutedsl.kernels.ring import PipelineState, Ring
from moe_gemm.backends.cutedsl.kernels.scheduler import Work
from moe_gemm.formats.geometry import CHUNK_K, PANEL_ROWS, PANEL_UNITS

MapParameter = cutlass.GridConstant[cuda.TensorMap]


class WeightArgs(Protocol):
    """The part of a kernel's arguments that says where its weights are."""

    @property
    def weights(self) -> int:
        """The address of the weights, or of their tensor map."""

    @property
    def panels(self) -> int:
        """How many panels an expert has."""

    @property
    def k_chunks(self) -> int:
        """How many chunks a panel has."""


def weight_offsets(spec: PersistentSpec, warp: Int32) -> tuple[Int32, ...]:
    """Where in a stage this thread starts to read weights."""
    unit = warp * spec.warp_units
    panel = (unit // PANEL_UNITS) * spec.stage_panel_bytes + spec.stage_token_bytes
    return spec.decoder.code.weight_offsets(spec, panel, unit & PANEL_UNITS - 1)


def plain_map(weights: Int64, experts: Int32, rows: Int32, width: Int32) -> cuda.TensorMap:
    """Makes the tensor map on the host. A box is one chunk of one panel, padded with zeros."""
    row_stride = Int64(width) // 8
    return cuda.create_tensor_map_tiled(
        weights,
        cutlass.BFloat16,
        [width, rows, experts],
        [row_stride, row_stride * Int64(rows)],
        [CHUNK_K, PANEL_ROWS, 1],
        swizzle=cuda.TensorMapSwizzle.s128b,
        l2_promotion=cuda.TensorMapL2Promotion.l2_256b,
    )


def map_address(tensor_map: cuda.TensorMap) -> Int64:
    """What a kernel on plain weights takes for `args.weights`. Starts fetching the map."""
    address = Int64(tensor_map.get_ptr().toint())
    ptx.asm("prefetch.tensormap [$0];", [address])
    return address


def _copy_box(
    spec: PersistentSpec,
    target: Int32,
    address: Int64,
    at: list[Int32],
    barrier: Int32,
    policy: Int64,
) -> None:
    space = spec.arch.bulk_copy_space
    opcode = f"cp.async.bulk.tensor.3d.{space}.global.tile.mbarrier::complete_tx::bytes"
    text = f"{opcode}.L2::cache_hint [$0], [$1, {{$2, $3, $4}}], [$5], $6;"
    ptx.asm(text, [target, address, *at, barrier, policy])


@cute.jit
def load_weight_chunks(
    spec: Constexpr[PersistentSpec],
    args: WeightArgs,
    work: Work,
    stages: Ring,
    state: PipelineState,
    begin: Int32,
    end: Int32,
) -> PipelineState:
    """Stages a range of K. A tile that overhangs the matrix repeats the last panel."""
    first_panel = work.block * spec.panels
    panels = [cutlass.min(first_panel + index, args.panels - 1) for index in range(spec.panels)]
    sources = [
        args.weights + Int64(work.expert * args.panels + p) * args.k_chunks * spec.panel_chunk_bytes
        for p in panels
    ]
    policy = ptx.l2_policy(work.expert_tiles == 1)
    for chunk in cutlass.range(begin, end, spec.stage_chunks, unroll=1):
        stages.acquire_for_bulk_copy(state)
        stages.full.arrive_expecting(state, Int32(spec.panels * spec.stage_panel_bytes))
        for index in cutlass.range_constexpr(spec.panels):
            target = stages.slot(state) + (spec.stage_token_bytes + index * spec.stage_panel_bytes)
            barrier = stages.full.address(state)
            if const_expr(spec.decoder.is_plain):
                for step in cutlass.range_constexpr(spec.stage_chunks):
                    at = [(chunk + step) * CHUNK_K, panels[index] * PANEL_ROWS, work.expert]
                    _copy_box(
                        spec,
                        target + step * spec.panel_chunk_bytes,
                        args.weights,
                        at,
                        barrier,
                        policy,
                    )
            else:
                source = sources[index] + chunk * spec.panel_chunk_bytes
                ptx.bulk_copy(
                    spec.arch, target, source, Int32(spec.stage_panel_bytes), barrier, policy
                )
        state = stages.after(state)
    return state
