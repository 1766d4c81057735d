"""Asynchronous copies: `cp.async`, and bulk copies with and without tensor maps.

A bulk load lands late. The others move their data at once, but as an agent of their own, so
any use that has not waited for them is a race.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from tests.ptxsim.barriers import Mbarrier
from tests.ptxsim.clocks import NOTHING, Clock, Proxy, including
from tests.ptxsim.decoder import Action, Decoder, form
from tests.ptxsim.faults import KernelError, Kind, Leniency, require
from tests.ptxsim.grid import Cta
from tests.ptxsim.launch import TensorMap
from tests.ptxsim.memory import (
    PARAMETER_STRIDE,
    PARAMETER_WINDOW,
    PIECE,
    RANK_SHIFT,
    SHARED_START,
)
from tests.ptxsim.ops.access import add_atomically, locate
from tests.ptxsim.ops.layouts import box_addresses, swizzled
from tests.ptxsim.parser import Operand
from tests.ptxsim.shadow import Access
from tests.ptxsim.warp import Stream, Warp

HINT = r"(\.L2::cache_hint)?"
_BOX_ALIGNMENT = 128


class Transfer(NamedTuple):
    """The pieces of one bulk copy. Those not `inside` are zeros in a load, and not stored."""

    shared: np.ndarray
    addresses: np.ndarray
    inside: np.ndarray


Planner = Callable[[Warp, int], Transfer]
"""Takes the copy's shared address."""


@form(rf"cp\.async\.c[ag]\.shared(?:::cta)?\.global{HINT}(?:\.L2::(?:64|128|256)B)?")
def copy_piece(decoder: Decoder, hint: str | None) -> Action:
    to, source, size, *rest = decoder.operands(4, 5)[:-1] if hint else decoder.operands(3, 4)
    target, origin, width = decoder.pointer(to), decoder.pointer(source), decoder.literal(size)
    require(width in (4, 8, 16), Kind.ILLEGAL, f"a copy of {width} bytes")
    amount = decoder.source(rest[0] if rest else size, "u32")

    def run(warp: Warp) -> None:
        stream = warp.stream("cp.async", Proxy.CP_ASYNC)
        stream.issue(warp.lanes.ids)

        def access() -> Access:
            agents = warp.lanes.ids[:, None] + stream.first_agent
            return warp.access()._replace(agents=agents, time=stream.time, owner=stream)

        sizes = warp.defined(amount, "a copy's size")
        sizes = np.where(sizes, 0, width) if sizes.dtype == bool else sizes
        wanted = sizes == width
        require((wanted | (sizes == 0)).all(), Kind.UNSUPPORTED, "a copy that is partly zeros")
        data, garbage = np.zeros((len(sizes), width), np.uint8), np.zeros((len(sizes), width), bool)
        if wanted.any():
            with warp.only(sum(1 << lane for lane in warp.lanes.ids[wanted].tolist())):
                region, offsets = locate(warp, "global", origin)
                data[wanted], marks = region.read(offsets, width, access())
            garbage[wanted] = False if marks is None else marks
        region, offsets = locate(warp, "shared", target)
        region.write(offsets, (data, garbage), access())

    return run


def _streams(warp: Warp, bulk: str | None, reads_only: str | None = None) -> list[Stream]:
    if not bulk:
        return [warp.stream("cp.async", Proxy.CP_ASYNC)]
    return [warp.stream(name) for name in ("bulk read", "bulk write")[: 1 if reads_only else 2]]


@form(r"cp\.async(\.bulk)?\.commit_group")
def commit(decoder: Decoder, bulk: str | None) -> Action:
    decoder.operands(0)

    def run(warp: Warp) -> None:
        for stream in _streams(warp, bulk):
            stream.commit(warp.lanes.ids)

    return run


@form(r"cp\.async(\.bulk)?\.wait_(?:group(\.read)?|(all))")
def wait(decoder: Decoder, bulk: str | None, reads_only: str | None, every: str | None) -> Action:
    operands = decoder.operands(0 if every else 1)
    pending = 0 if every else decoder.literal(operands[0])

    def run(warp: Warp) -> None:
        for stream in _streams(warp, bulk, reads_only):
            if every:
                stream.commit(warp.lanes.ids)
            warp.clocks.acquire(warp.lanes.mask, stream.wait(warp.lanes.ids, pending))

    return run


def _tensor_map(warp: Warp, address: int) -> TensorMap:
    index, offset = divmod(address - PARAMETER_WINDOW, PARAMETER_STRIDE)
    arguments = warp.cta.grid.launch.arguments
    if offset or not 0 <= index < len(arguments) or not isinstance(arguments[index], TensorMap):
        raise KernelError(Kind.ILLEGAL, f"{address:#x} is not a tensor map among the arguments")
    return arguments[index]


@form(r"prefetch\.tensormap")
def prefetch_map(decoder: Decoder) -> Action:
    pointer = decoder.pointer(decoder.operands(1)[0])

    def run(warp: Warp) -> None:
        _tensor_map(warp, warp.address(pointer))

    return run


@form(r"cp\.async\.bulk\.prefetch\.L2\.global")
def prefetch_range(decoder: Decoder) -> Action:
    address, size = decoder.operands(2)
    plan = _plan_range(decoder, address, size)

    def run(warp: Warp) -> None:
        for _ in warp.each_lane():
            region, offsets = warp.machine.memory.locate(plan(warp, 0).addresses)
            region.read(offsets, PIECE, warp.access())

    return run


def _plan_range(decoder: Decoder, address: Operand, size: Operand) -> Planner:
    pointer, amount = decoder.pointer(address), decoder.source(size, "u32")

    def plan(warp: Warp, shared: int) -> Transfer:
        count = warp.uniform(amount, "a copy's size")
        require(count and count % PIECE == 0, Kind.MISALIGNED, f"a bulk copy of {count} bytes")
        require(count < 1 << RANK_SHIFT, Kind.OUT_OF_BOUNDS, f"a bulk copy of {count} bytes")
        steps = np.arange(0, count, PIECE)
        return Transfer(shared + steps, warp.address(pointer) + steps, np.ones(len(steps), bool))

    return plan


def _plan_box(decoder: Decoder, address: Operand) -> Planner:
    pointer = decoder.pointer(address)
    coordinates = [decoder.source(name, "s32") for name in address.coordinates]

    def plan(warp: Warp, shared: int) -> Transfer:
        tensor = _tensor_map(warp, warp.address(pointer))
        warp.machine.forms.add(f"tensor map: {tensor.element_bits} bits, swizzle {tensor.swizzle}")
        require(shared % _BOX_ALIGNMENT == 0, Kind.MISALIGNED, f"a box at shared {shared:#x}")
        corner = np.array([warp.uniform(c, "a coordinate") for c in coordinates], np.uint32)
        addresses, inside = box_addresses(tensor, corner.view(np.int32).tolist())
        places = swizzled(shared + PIECE * np.arange(len(addresses)), tensor.swizzle)
        return Transfer(places, addresses, inside)

    return plan


def _offsets(transfer: Transfer) -> np.ndarray:
    return transfer.shared % (1 << RANK_SHIFT) - SHARED_START


class Issue(NamedTuple):
    """Where a bulk load was issued, and what was known there."""

    cta: Cta
    line: int
    clock: Clock


def _land(receiver: Cta, transfer: Transfer, barrier: Mbarrier, issue: Issue) -> None:
    agent, phase = barrier.agent(issue.cta), barrier.phase
    access = Access(agent, phase, issue.line, [(None, issue.clock)], 0, barrier, Proxy.ASYNC)
    shape = len(transfer.shared), PIECE
    data, garbage = np.zeros(shape, np.uint8), np.zeros(shape, bool)
    if transfer.inside.any():
        source, offsets = barrier.cta.machine.memory.locate(transfer.addresses[transfer.inside])
        data[transfer.inside], marks = source.read(offsets, PIECE, access)
        garbage[transfer.inside] = False if marks is None else marks
    receiver.require_running()
    receiver.shared.write(_offsets(transfer), (data, garbage), access)
    # The count follows this copy's accesses, and none of its issuer's.
    barrier.update(issue.cta, including(NOTHING, agent, phase), 0, -data.size)


@form(
    r"cp\.async\.bulk(\.tensor\.[1-5]d)?\.shared::(cta|cluster)\.global(?:\.tile)?"
    rf"\.mbarrier::complete_tx::bytes(\.multicast::cluster)?{HINT}(?:\.cta_group::([12]))?"
)
def bulk_load(decoder: Decoder, tensor: str | None, space: str, *modifiers: str | None) -> Action:
    multicast, hint, group = modifiers
    to, source, *rest = decoder.operands(3 + (not tensor) + bool(multicast) + bool(hint))
    plan = _plan_box(decoder, source) if tensor else _plan_range(decoder, source, rest.pop(0))
    target, signal = decoder.pointer(to), decoder.pointer(rest[0])
    receivers = decoder.source(rest[1], "u16") if multicast else None

    def run(warp: Warp) -> None:
        cta, line = warp.cta, decoder.statement.line
        for _ in warp.each_lane():
            shared, address = warp.address(target), warp.address(signal)
            transfer, issue = (
                plan(warp, shared),
                Issue(cta, line, warp.clocks.release(warp.lanes.mask)),
            )
            owner, counter = (cta.owner(a, remote=space == "cluster") for a in (shared, address))
            together = counter in owner.pair() if group == "2" else counter is owner
            require(together, Kind.ILLEGAL, "the mbarrier is not in the CTA that gets the data")
            ctas = cta.cluster.members(warp.uniform(receivers, "a mask")) if multicast else [owner]
            for receiver in ctas:
                signalled = receiver.pair()[counter.rank % 2] if group == "2" else receiver
                barrier = signalled.mbarrier(address)
                barrier.check_visible(warp)
                warp.machine.later(warp, partial(_land, receiver, transfer, barrier, issue))

    return run


@form(rf"cp\.async\.bulk(\.tensor\.[1-5]d)?\.global\.shared::cta(?:\.tile)?\.bulk_group{HINT}()")
@form(
    rf"cp\.reduce\.async\.bulk()\.global\.shared::cta\.bulk_group{HINT}"
    r"\.add\.(?:noftz\.)?(bf16|f16|f32)"
)
def bulk_store(decoder: Decoder, tensor: str | None, hint: str | None, added: str) -> Action:
    to, source, *rest = decoder.operands(2 + (not tensor) + bool(hint))
    plan = _plan_box(decoder, to) if tensor else _plan_range(decoder, to, rest[0])
    origin = decoder.pointer(source)

    def run(warp: Warp) -> None:
        stored = set()
        for _ in warp.each_lane():
            shared = warp.address(origin)
            transfer, region = plan(warp, shared), warp.cta.owner(shared, remote=False).shared
            same = shared, transfer.addresses.tobytes()
            if same in stored and warp.allows(Leniency.REPEATED_STORES):
                continue
            reading, writing = (
                warp.async_access(name, Proxy.ASYNC, in_order=False)
                for name in ("bulk read", "bulk write")
            )
            if not transfer.inside.any():
                continue
            values = region.read(_offsets(transfer)[transfer.inside], PIECE, reading)
            target, offsets = warp.machine.memory.locate(transfer.addresses[transfer.inside])
            if added:
                add_atomically(target, offsets, values, added, writing)
            else:
                target.write(offsets, values, writing)
                stored.add(same)

    return run
