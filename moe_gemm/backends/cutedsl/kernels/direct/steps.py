"""How a direct kernel shares out its work.

A *strip* is the weight rows that one warp multiplies. A CTA takes a *group* of adjacent strips at
a time, and its warps split each strip's K among them, a chunk for each *step*. FC1 has strips for
every active expert. FC2 has one set, whose K runs through them all, so no two CTAs share an output.
"""

from dataclasses import dataclass
from typing import NamedTuple

import cutlass
from cutlass import Int32, cute

from moe_gemm.backends.cutedsl.kernels.direct.active_experts import ActiveExperts, read_entry
from moe_gemm.backends.cutedsl.kernels.direct.spec import DirectArgs, DirectSpec
from moe_gemm.backends.cutedsl.kernels.scheduler import divide


@dataclass(frozen=True)
class Plan:
    """There are `groups` of `1 << shift` strips. Each takes `steps`."""

    expert_slots: Int32
    groups: Int32
    shift: Int32
    steps: Int32


def make_plan(spec: DirectSpec, args: DirectArgs, expert_slots: Int32) -> Plan:
    """Picks the size of group that gives the busiest CTA the fewest steps.

    Adding up a group counts as one more. With no experts FC2 still takes a step, and stores zeros.
    """
    strips, chunks, ctas = args.panels * spec.panel_strips, args.k_chunks, cute.arch.grid_dim()[0]
    strips, chunks = (
        (strips * expert_slots, chunks) if spec.is_fc1 else (strips, chunks * expert_slots)
    )
    most_strips = divide(strips + ctas - 1, ctas)[0]
    least_cost, shift, steps = Int32((1 << 31) - 1), Int32(0), Int32(0)
    for its_shift in range(spec.panel_strips.bit_length()):
        ways = spec.warps >> its_shift
        its_steps = cutlass.max(divide(chunks + ways - 1, ways)[0], 1)
        cost = (most_strips + (1 << its_shift) - 1 >> its_shift) * (its_steps + 1)
        shift = Int32(cutlass.select_(cost <= least_cost, Int32(its_shift), shift))
        steps = Int32(cutlass.select_(cost <= least_cost, its_steps, steps))
        least_cost = cutlass.min(cost, least_cost)
    return Plan(expert_slots, strips >> shift, shift, steps)


def strip_of(plan: Plan, group: Int32, warp: Int32) -> Int32:
    """Neighbouring warps take neighbouring strips, which lie together in memory."""
    return (group << plan.shift) + (warp & (1 << plan.shift) - 1)


def slot_and_strip(spec: DirectSpec, args: DirectArgs, strip: Int32) -> tuple[Int32, Int32]:
    """Returns the expert slot that a strip belongs to, and its index within that expert."""
    return divide(strip, args.panels * spec.panel_strips) if spec.is_fc1 else (Int32(0), strip)


class Piece(NamedTuple):
    """What a warp multiplies in one step.

    `weights` is where the strips' module finds the weights. `tokens` has the chunk in its high
    half, and then a byte each for the expert slot and the tokens that go there. Zero means no work.
    """

    weights: tuple[Int32, ...]
    tokens: Int32

    @property
    def chunk(self) -> Int32:
        """Which chunk of its expert's K it is."""
        return self.tokens >> 16

    @property
    def expert_slot(self) -> Int32:
        """The slot of the piece's expert in the list of active experts."""
        return self.tokens >> 8 & 255

    def at(self, lane: Int32 | int) -> "Piece":
        """The piece that a lane holds."""
        words = [Int32(cute.arch.shuffle_sync(word, lane)) for word in (*self.weights, self.tokens)]
        return Piece(tuple(words[:-1]), words[-1])


def look_ahead(
    spec: DirectSpec, args: DirectArgs, active: ActiveExperts, plan: Plan, warp: Int32, first: Int32
) -> Piece:
    """Lane l works out the piece of the warp's step `first + l`, which keeps the steps short."""
    turn, step = divide(first + cute.arch.lane_idx(), plan.steps)
    group = cute.arch.block_idx()[0] + turn * cute.arch.grid_dim()[0]
    chunk = step * (spec.warps >> plan.shift) + (warp >> plan.shift)
    expert_slot, strip = slot_and_strip(spec, args, strip_of(plan, group, warp))
    if not spec.is_fc1:
        expert_slot, chunk = divide(chunk, args.k_chunks)
    exists = (group < plan.groups) & (expert_slot < plan.expert_slots) & (chunk < args.k_chunks)
    expert, routed = read_entry(active, Int32(cutlass.select_(exists, expert_slot, Int32(0))))
    weights = spec.strips.locate(spec, args, expert, strip, chunk)
    return Piece(weights, (chunk << 16 | expert_slot << 8 | routed & 255) * Int32(exists))
