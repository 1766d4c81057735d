"""FC1 and FC2 for up to eight tokens, straight from the ids.

So few tokens leave the tensor cores nearly idle. What counts is that all SMs start to load at once,
and that little lies between the last load and the result. So there is no sort, no ticket and no
atomic sum, and K is split among the warps of a CTA, which add up through shared memory.

`acc[2 * h + t, unit]` is the unit's row `lane // 4 + 8 * h` times token `2 * (lane % 4) + t`.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, Uint32, const_expr, cute

from moe_gemm.backends.cutedsl.kernels import activations, ptx
from moe_gemm.backends.cutedsl.kernels.direct import active_experts
from moe_gemm.backends.cutedsl.kernels.direct.active_experts import (
    ActiveExperts,
    read_entry,
    read_weights,
)
from moe_gemm.backends.cutedsl.kernels.direct.operands import LANE_ACCS, copy_tokens
from moe_gemm.backends.cutedsl.kernels.direct.spec import MAX_TOKENS, DirectArgs, DirectSpec
from moe_gemm.backends.cutedsl.kernels.direct.steps import (
    Piece,
    Plan,
    look_ahead,
    make_plan,
    slot_and_strip,
    strip_of,
)
from moe_gemm.backends.cutedsl.kernels.persistent.epilogues import scale_rows
from moe_gemm.backends.cutedsl.kernels.scheduler import divide
from moe_gemm.backends.cutedsl.kernels.sort import await_inputs
from moe_gemm.backends.cutedsl.kernels.specs import WARP
from moe_gemm.backends.cutedsl.kernels.tile_sync import start_fc2_if
from moe_gemm.formats.geometry import PANEL_ROWS, UNIT_ROWS

LANE_ACC_BYTES = 4 * LANE_ACCS


def add_piece(
    spec: DirectSpec, active: ActiveExperts, piece: Piece, stage: Int32, acc: cute.Tensor
) -> None:
    """In FC2 each piece may be another expert's, so it is scaled and weighed at once."""
    units = range(spec.warp_units)
    before = [[acc[index, unit] for index in range(LANE_ACCS)] for unit in units]
    if spec.is_fc1:
        after = spec.strips.multiply_piece(spec, stage, active.table, before)
    else:
        products = spec.strips.multiply_piece(
            spec, stage, active.table, [[Float32(0.0)] * LANE_ACCS for _ in units]
        )
        # Read any earlier, these would make INT4's kernel spill.
        alpha = ptx.load(active.alphas + 4 * piece.expert_slot, kind=Float32)[0]
        factors = [weight * alpha for weight in read_weights(active, piece.expert_slot)]
        after = [
            [ptx.fma(products[unit][i], factors[i % 2], before[unit][i]) for i in range(LANE_ACCS)]
            for unit in units
        ]
    for unit in units:
        for index in range(LANE_ACCS):
            acc[index, unit] = after[unit][index]


def load_biases(args: DirectArgs, expert: Int32, unit: Int32) -> list[Float32]:
    """Loads the biases of this thread's two rows of one of an expert's units."""
    row = expert * args.panels * PANEL_ROWS + unit * UNIT_ROWS + (cute.arch.lane_idx() >> 2)
    return [ptx.load(args.biases + Int64(row + at) * 4, kind=Float32)[0] for at in (0, 8)]


@cute.jit
def start_acc(
    spec: Constexpr[DirectSpec],
    args: DirectArgs,
    active: ActiveExperts,
    plan: Plan,
    group: Int32,
    warp: Int32,
    acc: cute.Tensor,
) -> None:
    """Starts from zeros, or from FC2's weighted biases, which a strip's warps share out."""
    acc.fill(0.0)
    if const_expr(spec.biased and not spec.is_fc1):
        first_unit = strip_of(plan, group, warp) * spec.warp_units
        expert_slots = Int32(cutlass.select_(group < plan.groups, plan.expert_slots, Int32(0)))
        for expert_slot in cutlass.range(
            warp >> plan.shift, expert_slots, spec.warps >> plan.shift, unroll=1
        ):
            expert, weights = read_entry(active, expert_slot)[0], read_weights(active, expert_slot)
            biases = [load_biases(args, expert, first_unit + u) for u in range(spec.warp_units)]
            for unit in cutlass.range_constexpr(spec.warp_units):
                for index in cutlass.range_constexpr(LANE_ACCS):
                    acc[index, unit] += biases[unit][index // 2] * weights[index % 2]


@cute.jit
def add_up(
    spec: Constexpr[DirectSpec], plan: Plan, stage: Int32, warp: Int32, acc: cute.Tensor
) -> None:
    """Leaves the whole sums of the group's w-th unit in warp w's first unit of accumulators.

    They pass through the stage that was just multiplied.
    """
    own = stage + cute.arch.lane_idx() * LANE_ACC_BYTES
    cute.arch.sync_warp()
    for unit in cutlass.range_constexpr(spec.warp_units):
        values = [acc[index, unit] for index in range(LANE_ACCS)]
        ptx.store(own + unit * WARP * LANE_ACC_BYTES, *values)
    cute.arch.sync_threads()
    strip, its_unit = divide(warp, spec.warp_units)
    first = own + (strip - warp) * spec.warp_stage_bytes + its_unit * (WARP * LANE_ACC_BYTES)
    stride, at_once = spec.warp_stage_bytes << plan.shift, spec.warps // spec.panel_strips
    totals = [Float32(0.0)] * LANE_ACCS
    if strip < 1 << plan.shift:
        for way in cutlass.range(0, spec.warps >> plan.shift, at_once, unroll=1):
            parts = [
                ptx.load(first + (way + i) * stride, LANE_ACCS, Float32) for i in range(at_once)
            ]
            totals = [sum(values[1:], values[0]) for values in zip(totals, *parts, strict=True)]
    cute.arch.sync_threads()
    # Kept apart from the accumulators, these would hold registers through every step.
    for index in cutlass.range_constexpr(LANE_ACCS):
        acc[index, 0] = totals[index]


def store_unit(
    spec: DirectSpec,
    args: DirectArgs,
    active: ActiveExperts,
    expert_slot: Int32,
    unit: Int32,
    totals: list[Float32],
    biases: list[Float32],
) -> None:
    """FC1 activates, and stores the rows of the expert's tokens. FC2 stores every token's."""
    lane, pairs = cute.arch.lane_idx(), [totals[:2], totals[2:]]
    tokens = [2 * (lane & 3) + index for index in range(2)]
    if spec.is_fc1:
        alphas = ptx.load(active.alphas + expert_slot * (4 * spec.alphas), spec.alphas, Float32)
        pairs = activations.activate(spec.epilogue, scale_rows(pairs, alphas, biases), args)
        routed = read_entry(active, expert_slot)[1]
        first_row, dtype = expert_slot * MAX_TOKENS, "bfloat16"
        wanted = [routed >> token & 1 != 0 for token in tokens]
    else:
        first_row, dtype = Int32(0), spec.dtype
        wanted = [token * args.top_k < args.routes for token in tokens]
    for half, pair in enumerate(pairs):
        column = (unit * len(pairs) + half) * 8 + (lane >> 2)
        word = ptx.pack_pair(pair[0], pair[1], dtype)
        for index, token in enumerate(tokens):
            address = args.out + Int64((first_row + token) * args.out_width + column) * 2
            is_stored = wanted[index] & (column < args.out_width)
            ptx.store_bytes_if(is_stored, address, word >> Uint32(16 * index), 2)


@cute.jit
def work_through(
    spec: Constexpr[DirectSpec],
    args: DirectArgs,
    active: ActiveExperts,
    plan: Plan,
    pieces: Piece,
    ring: Int32,
    warp: Int32,
    acc: cute.Tensor,
) -> None:
    """Runs the steps of all the CTA's groups. The ring starts full, and each step refills it."""
    ctas, stage, first, lane = cute.arch.grid_dim()[0], ring, Int32(0), Int32(0)
    for group in cutlass.range(cute.arch.block_idx()[0], plan.groups, ctas, unroll=1):
        its_warp, unit = divide(warp, spec.warp_units)
        expert_slot, strip = slot_and_strip(spec, args, strip_of(plan, group, its_warp))
        unit += strip * spec.warp_units
        biases = []
        if const_expr(spec.biased and spec.is_fc1):
            biases = load_biases(args, read_entry(active, expert_slot)[0], unit)
        for steps_left in cutlass.range(plan.steps, 0, -1, unroll=1):
            piece, later = pieces.at(lane), pieces.at(lane + spec.stages)
            ptx.asm(f"cp.async.wait_group {spec.stages - 1};")
            cute.arch.sync_warp()
            if piece.tokens != 0:
                add_piece(spec, active, piece, stage, acc)
            if steps_left == 1:
                add_up(spec, plan, stage, warp, acc)
            cute.arch.sync_warp()
            spec.strips.copy_weights(spec, args, later, stage)
            copy_tokens(spec, args, later, stage)
            wraps = stage == ring + (spec.stages - 1) * spec.stage_bytes
            stage = Int32(cutlass.select_(wraps, ring, stage + spec.stage_bytes))
            lane += 1
            if lane + spec.stages == WARP:
                first, lane = first + lane, Int32(0)
                pieces = look_ahead(spec, args, active, plan, warp, first)
        if its_warp < 1 << plan.shift:
            totals = [acc[index, 0] for index in range(LANE_ACCS)]
            store_unit(spec, args, active, expert_slot, unit, totals, biases)
        start_acc(spec, args, active, plan, group + ctas, warp, acc)


@cute.kernel
def direct(spec: Constexpr[DirectSpec], args: DirectArgs) -> None:
    """FC1 waits before it lets FC2 start. So FC2 reads all but its tokens before it waits."""
    ptx.keep_parameters(args)
    warp, base = Int32(cute.arch.make_warp_uniform(cute.arch.warp_idx())), ptx.shared_base()
    ring = base + warp * spec.warp_stage_bytes
    active = active_experts.carve(spec, base + spec.stages * spec.stage_bytes)
    if const_expr(spec.table_bytes > 0):
        spec.decoder.code.fill_table(spec, active.table)
    active_experts.clear(spec, active)
    if const_expr(spec.is_fc1):
        cute.arch.griddepcontrol_wait()
        start_fc2_if(args.overlaps_fc2)
    expert_slots = active_experts.fill(spec, args, active)
    alphas = active_experts.fetch_alphas(spec, args, active, expert_slots)
    plan = make_plan(spec, args, expert_slots)
    pieces = look_ahead(spec, args, active, plan, warp, Int32(0))
    for index in cutlass.range_constexpr(spec.stages):
        spec.strips.copy_weights(spec, args, pieces.at(index), ring + index * spec.stage_bytes)
        if const_expr(spec.is_fc1):
            copy_tokens(spec, args, pieces.at(index), ring + index * spec.stage_bytes)
    active_experts.leave_alphas(spec, active, expert_slots, alphas)
    acc = cute.make_rmem_tensor((LANE_ACCS, spec.warp_units), Float32)
    start_acc(spec, args, active, plan, cute.arch.block_idx()[0], warp, acc)
    if const_expr(not spec.is_fc1):
        await_inputs()
        for index in cutlass.range_constexpr(spec.stages):
            copy_tokens(spec, args, pieces.at(index), ring + index * spec.stage_bytes)
    work_through(spec, args, active, plan, pieces, ring, warp, acc)
    ptx.asm("cp.async.wait_all;")


@cute.jit
def launch(spec: Constexpr[DirectSpec], values: tuple, grid: Int32, stream: CUstream) -> None:
    """A CTA of each kernel fits on an SM."""
    direct.set_name_prefix(spec.name)
    direct(spec, DirectArgs(*values)).launch(
        grid=(grid, 1, 1),
        block=(spec.threads, 1, 1),
        smem=spec.shared_bytes,
        min_blocks_per_mp=2,
        stream=stream,
        use_pdl=True,
        preferred_smem_carveout=100,
    )
