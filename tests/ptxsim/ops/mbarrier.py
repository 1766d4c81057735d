"""The mbarrier instructions."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tests.ptxsim.barriers import MBARRIER_BYTES, Mbarrier
from tests.ptxsim.clocks import NOTHING, TENSOR, Proxy, including, only
from tests.ptxsim.decoder import Action, Decoder, Pointer, form
from tests.ptxsim.faults import Kind, Leniency, require
from tests.ptxsim.lanes import ALL, PLANES, WARP
from tests.ptxsim.memory import POISON
from tests.ptxsim.ops.access import register_bytes
from tests.ptxsim.shadow import Access
from tests.ptxsim.warp import Block, Warp

LOCAL = r"\.shared(?:::cta)?\.b64"
SCOPE = r"(?:\.cta|(\.cluster))?"
ANYWHERE = r"\.shared(?:::cta|(::cluster))?\.b64"


def find_mbarrier(warp: Warp, address: int, *, remote: bool) -> Mbarrier:
    barrier = warp.cta.owner(address, remote=remote).mbarrier(address)
    barrier.check_visible(warp)
    return barrier


def _each_mbarrier(warp: Warp, pointer: Pointer, *, remote: bool = False) -> Iterator[Mbarrier]:
    """While a barrier is yielded, the lanes that name it are the active ones."""
    users: dict[int, int] = {}
    for lane, address in zip(
        warp.lanes.ids.tolist(), warp.addresses(pointer).tolist(), strict=True
    ):
        users[address] = users.get(address, 0) | 1 << lane
    for address, mask in users.items():
        with warp.only(mask):
            yield find_mbarrier(warp, address, remote=remote)


@form(rf"mbarrier\.init{LOCAL}")
def initialise(decoder: Decoder) -> Action:
    address, operand = decoder.operands(2)
    pointer, count = decoder.pointer(address), decoder.source(operand, "u32")
    opaque = np.full((1, MBARRIER_BYTES), POISON, np.uint8), np.ones((1, MBARRIER_BYTES), bool)

    def run(warp: Warp) -> None:
        cta, stream = warp.cta, warp.stream("mbarrier.init")
        for lane in warp.each_lane():
            region, offsets = cta.locate(warp.addresses(pointer), remote=False)
            region.write(offsets, opaque, warp.access())
            offset = int(offsets[0])
            region.off_limits[offset : offset + MBARRIER_BYTES] = True
            stream.issue(lane)
            inits = [
                (warp.clocks.first_thread + lane, warp.clocks.time),
                (stream.first_agent + lane, stream.time),
            ]
            cta.mbarriers[offset] = Mbarrier(cta, offset, warp.uniform(count, "a count"), inits)

    return run


@form(rf"mbarrier\.arrive(\.expect_tx)?(?:\.release|(\.relaxed))?{SCOPE}{ANYWHERE}")
def arrive(decoder: Decoder, expects: str | None, *modifiers: str | None) -> Action:
    relaxed, cluster_scope, remote = modifiers
    result, address, *rest = decoder.operands(2, 3)
    state, pointer = decoder.target(result), decoder.pointer(address)
    amount = decoder.source(rest[0] if rest else "1", "u32")

    def run(warp: Warp) -> None:
        for barrier in _each_mbarrier(warp, pointer, remote=bool(remote)):
            total = int(warp.defined(amount, "an arrival's count").sum())
            clock = warp.release_relaxed() if relaxed else warp.clocks.release(warp.lanes.mask)
            in_scope = cluster_scope or barrier.cta is warp.cta or warp.allows(Leniency.ANY_SCOPE)
            counts = (len(warp.lanes.ids), total) if expects else (total, 0)
            barrier.update(warp.cta, clock if in_scope else NOTHING, *counts)
        # The state is opaque, and no supported instruction takes one.
        warp.write(state, warp.values[state], ALL * PLANES[8])

    return run


@form(rf"mbarrier\.expect_tx(?:\.relaxed)?(?:\.cta|\.cluster)?{ANYWHERE}")
def expect_bytes(decoder: Decoder, remote: str | None) -> Action:
    address, operand = decoder.operands(2)
    pointer, amount = decoder.pointer(address), decoder.source(operand, "u32")

    def run(warp: Warp) -> None:
        for barrier in _each_mbarrier(warp, pointer, remote=bool(remote)):
            barrier.update(warp.cta, NOTHING, 0, int(warp.defined(amount, "a byte count").sum()))

    return run


@form(rf"mbarrier\.(?:try|test)_wait\.parity(?:\.acquire|(\.relaxed))?{SCOPE}{LOCAL}")
def try_wait(decoder: Decoder, relaxed: str | None, cluster_scope: str | None) -> Action:
    result, address, operand, *_ = decoder.operands(3, 4)
    target, pointer = decoder.target(result), decoder.pointer(address)
    parity = decoder.source(operand, "u32")
    answers = np.zeros(WARP, bool), np.ones(WARP, bool)

    def run(warp: Warp) -> Block | None:
        failed, succeeded = [], False
        for barrier in _each_mbarrier(warp, pointer):
            done = barrier.has_completed(warp.uniform(parity, "a phase") & 1)
            warp.write(target, answers[done])
            if done:
                news = barrier.observe(cluster_scope=bool(cluster_scope))
                if relaxed:
                    warp.observed.acquire(warp.lanes.mask, news)
                warp.clocks.acquire(warp.lanes.mask, only(news, TENSOR) if relaxed else news)
                succeeded = True
            else:
                failed.append(barrier)
        if not succeeded and warp.is_spinning((failed[0], failed[0].phase)):
            return Block(failed[0].waiters)
        return None

    return run


@form(rf"cp\.async\.mbarrier\.arrive\.noinc{LOCAL}")
def arrive_after_copies(decoder: Decoder) -> Action:
    pointer = decoder.pointer(decoder.operands(1)[0])

    def run(warp: Warp) -> None:
        copies = warp.stream("cp.async", Proxy.CP_ASYNC)
        for barrier in _each_mbarrier(warp, pointer):
            # It follows the thread's copies, and none of its other accesses.
            arrival = warp.cta, copies.so_far(NOTHING, warp.lanes.ids), len(warp.lanes.ids)
            warp.machine.later(warp, partial(barrier.update, *arrival), copies)

    return run


@form(r"st\.async(?:\.weak)?\.shared::cluster\.mbarrier::complete_tx::bytes\.[bsuf]32")
def store_and_count(decoder: Decoder) -> Action:
    address, operand, signal = decoder.operands(3)
    pointer, counter = decoder.pointer(address), decoder.pointer(signal)
    source = decoder.source(operand, "b32")

    def issue(warp: Warp) -> None:
        cta, clock = warp.cta, warp.clocks.release(warp.lanes.mask)
        barrier = find_mbarrier(warp, warp.address(counter), remote=True)
        region, offsets = cta.locate(warp.addresses(pointer), remote=True)
        legal = len(cta.cluster.ctas) > 1 and region is barrier.cta.shared
        require(legal, Kind.ILLEGAL, "st.async needs a cluster, and its mbarrier beside its data")
        word = register_bytes(warp, [source], 4)

        def land() -> None:
            agent, phase = barrier.agent(cta), barrier.phase
            access = Access(agent, phase, decoder.statement.line, [(None, clock)], 0, barrier)
            region.write(offsets, word, access)
            barrier.update(cta, including(NOTHING, agent, phase), 0, -4)

        warp.machine.later(warp, land)

    def run(warp: Warp) -> None:
        for _ in warp.each_lane():
            issue(warp)

    return run
