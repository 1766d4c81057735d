"""The weight loader: packed weights by bulk copies, or row-major bfloat16 through a tensor map."""

from functools import partial
from typing import NamedTuple, Protocol

import cutlass
from cutlass import Constexpr, Int32, Int64, cute
from cutlass.experimental import cuda

from moe_gemm.backends.cutedsl.kernels import ptx
from moe_gemm.backends.cutedsl.kernels.persistent.pair import Partner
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
    ranks: int,
) -> None:
    space, (modifier, mask) = spec.arch.bulk_copy_space, ptx.multicast_to(ranks)
    opcode = f"cp.async.bulk.tensor.3d.{space}.global.tile.mbarrier::complete_tx::bytes{modifier}"
    text = f"{opcode}.L2::cache_hint [$0], [$1, {{$2, $3, $4}}], [$5]{mask}, $6;"
    ptx.asm(text, [target, address, *at, barrier, policy])


class _Panel(NamedTuple):
    """One of a tile's panels: its expert, its number, and where it starts if it is packed."""

    expert: Int32
    number: Int32
    source: Int64


def _panels(spec: PersistentSpec, args: WeightArgs, work: Work) -> list[_Panel]:
    """A tile that overhangs the matrix repeats the last panel."""
    first = work.block * spec.panels
    numbers = [cutlass.min(first + index, args.panels - 1) for index in range(spec.panels)]
    chunks = [Int64(work.expert * args.panels + number) * args.k_chunks for number in numbers]
    return [
        _Panel(work.expert, number, args.weights + before * spec.panel_chunk_bytes)
        for number, before in zip(numbers, chunks, strict=True)
    ]


def _policy(work: Work, partner: Partner | None) -> Int64:
    """Weights that no later tile will read are streamed."""
    readers = 1 if partner is None else 1 + Int32(partner.shares_weights)
    return ptx.l2_policy(work.expert_tiles == readers)


def _copy_panel(
    spec: PersistentSpec,
    args: WeightArgs,
    panel: _Panel,
    chunk: Int32,
    target: Int32,
    barrier: Int32,
    policy: Int64,
    ranks: int = 0,
) -> None:
    if not spec.decoder.is_plain:
        source, size = panel.source + chunk * spec.panel_chunk_bytes, Int32(spec.stage_panel_bytes)
        ptx.bulk_copy(spec.arch, target, source, size, barrier, policy, ranks)
        return
    for step in range(spec.stage_chunks):
        at = [(chunk + step) * CHUNK_K, panel.number * PANEL_ROWS, panel.expert]
        box = target + step * spec.panel_chunk_bytes
        _copy_box(spec, box, args.weights, at, barrier, policy, ranks)


def _load_stage(
    spec: PersistentSpec,
    args: WeightArgs,
    panels: list[_Panel],
    chunk: Int32,
    stages: Ring,
    state: PipelineState,
    policy: Int64,
    partner: Partner | None,
) -> None:
    if partner is None:
        stages.acquire_for_bulk_copy(state)
    else:
        partner.acquire(stages, state)
    stages.full.arrive_expecting(state, Int32(spec.panels * spec.stage_panel_bytes))
    for index, panel in enumerate(panels):
        target = stages.slot(state) + (spec.stage_token_bytes + index * spec.stage_panel_bytes)
        barrier = stages.full.address(state)
        copy = partial(_copy_panel, spec, args, panel, chunk, target, barrier, policy)
        if partner is None:
            copy()
        else:
            partner.load(index, copy)


@cute.jit
def load_weight_chunks(
    spec: Constexpr[PersistentSpec],
    args: WeightArgs,
    work: Work,
    stages: Ring,
    state: PipelineState,
    begin: Int32,
    end: Int32,
    partner: Partner | None = None,
) -> PipelineState:
    """Stages a range of K."""
    panels, policy = _panels(spec, args, work), _policy(work, partner)
    for chunk in cutlass.range(begin, end, spec.stage_chunks, unroll=1):
        _load_stage(spec, args, panels, chunk, stages, state, policy, partner)
        state = stages.after(state)
    return state
