"""Branches, barriers, fences and the order of grids."""

from tests.ptxsim.barriers import Meeting
from tests.ptxsim.clocks import FENCED_SHARED, GLOBAL, NOTHING, SHARED, join, only
from tests.ptxsim.decoder import Action, Decoder, form
from tests.ptxsim.faults import Kind, require
from tests.ptxsim.lanes import WARP
from tests.ptxsim.warp import Block, Jump, Warp

_CTA_BARRIERS = 16


@form(r"bra(?:\.uni)?")
def branch(decoder: Decoder) -> Action:
    jump = Jump(decoder.statement.scope.label(decoder.operands(1)[0]))
    return lambda _: jump


@form(r"ret|exit")
def end(decoder: Decoder) -> Action:
    decoder.operands(0)
    return lambda _: Jump(None)


@form(r"nanosleep\.u32")
def sleep(decoder: Decoder) -> Action:
    """The schedule is random anyway."""
    decoder.operands(1)
    return lambda _: None


@form(r"setmaxnreg\.(?:inc|dec)\.sync\.aligned\.u32")
def set_register_count(decoder: Decoder) -> Action:
    decoder.whole_warp()
    count = decoder.literal(decoder.operands(1)[0])
    require(count in range(24, 257, 8), Kind.ILLEGAL, f"{count} registers")
    return lambda _: None


@form(r"bar\.warp\.sync")
def synchronise_warp(decoder: Decoder) -> Action:
    decoder.whole_warp(decoder.operands(1)[0])
    return lambda warp: warp.clocks.synchronise(warp.lanes.mask)


def _leave(warp: Warp, name: str) -> Block | None:
    meeting = warp.rendezvous[name]
    if not meeting.over:
        return Block(meeting.waiters)
    del warp.rendezvous[name]
    warp.clocks.acquire(warp.lanes.mask, meeting.clock)
    return None


@form(r"(?:bar|barrier)(?:\.cta)?\.(sync|arrive)(?:\.aligned)?")
def cta_barrier(decoder: Decoder, name: str) -> Action:
    decoder.whole_warp()
    number_register, *count = (decoder.source(o, "u32") for o in decoder.operands(1, 2))

    def arrive(warp: Warp) -> Meeting:
        number = warp.uniform(number_register, "a barrier")
        threads = warp.uniform(count[0], "a barrier's count") if count else 0
        legal = number < _CTA_BARRIERS and threads % WARP == 0
        require(legal, Kind.ILLEGAL, f"barrier {number} for {threads} threads")
        warps = threads // WARP or None
        meeting = warp.cta.meetings.setdefault(number, Meeting(warps))
        require(meeting.warps == warps, Kind.ILLEGAL, f"two counts for barrier {number}")
        require(warp not in meeting.arrived, Kind.ILLEGAL, f"a second arrival at barrier {number}")
        meeting.arrived.add(warp)
        warp.clocks.synchronise(warp.lanes.mask)
        meeting.clock = join(meeting.clock, warp.clocks.release(warp.lanes.mask))
        warp.cta.check_meetings()
        return meeting

    def run(warp: Warp) -> Block | None:
        if name == "arrive":
            arrive(warp)
            return None
        if "cta" not in warp.rendezvous:
            warp.rendezvous["cta"] = arrive(warp)
        return _leave(warp, "cta")

    return run


@form(r"barrier\.cluster\.arrive(?:\.release|(\.relaxed))?(?:\.aligned)?")
def cluster_arrive(decoder: Decoder, relaxed: str | None) -> Action:
    decoder.operands(0)
    decoder.whole_warp()

    def run(warp: Warp) -> None:
        require("cluster" not in warp.rendezvous, Kind.ILLEGAL, "a second arrival before the wait")
        meeting = warp.rendezvous["cluster"] = warp.cta.cluster.meeting
        news = warp.release_relaxed() if relaxed else warp.clocks.release(warp.lanes.mask)
        meeting.clock = join(meeting.clock, news)
        meeting.arrived.add(warp)
        warp.cta.cluster.check_meeting()

    return run


@form(r"barrier\.cluster\.wait(?:\.acquire)?(?:\.aligned)?")
def cluster_wait(decoder: Decoder) -> Action:
    decoder.operands(0)
    decoder.whole_warp()

    def run(warp: Warp) -> Block | None:
        require("cluster" in warp.rendezvous, Kind.DEADLOCK, "a wait with no arrival before it")
        return _leave(warp, "cluster")

    return run


@form(r"fence\.mbarrier_init\.release\.cluster")
def fence_inits(decoder: Decoder) -> Action:
    """Lets a relaxed arrival publish mbarriers, and nothing else."""
    decoder.operands(0)

    def run(warp: Warp) -> None:
        if inits := warp.streams.get("mbarrier.init"):
            warp.released.acquire(warp.lanes.mask, inits.so_far(NOTHING, warp.lanes.ids))

    return run


@form(r"fence\.proxy\.async(?:\.(global|shared::cta|shared::cluster))?")
def fence_proxy(decoder: Decoder, space: str | None) -> Action:
    decoder.operands(0)
    spaces = {None: [SHARED, GLOBAL], "global": [GLOBAL]}.get(space, [SHARED])

    def run(warp: Warp) -> None:
        writers = warp.cta.writers if space == "shared::cta" else None
        warp.clocks.fence_proxy(warp.lanes.mask, spaces, writers)

    return run


@form(r"fence(\.proxy\.async::generic)?\.release\.sync_restrict::shared::cta\.cluster")
def release_shared(decoder: Decoder, proxy: str | None) -> Action:
    """Lets a relaxed arrival hand over accesses to shared memory, and to nothing else."""
    decoder.operands(0)

    def run(warp: Warp) -> None:
        mask = warp.lanes.mask
        if proxy:
            warp.clocks.fence_proxy(mask, [SHARED], warp.cta.writers)
        warp.released.acquire(mask, only(warp.clocks.release(mask), SHARED, FENCED_SHARED))

    return run


@form(r"fence(\.proxy\.async::generic)?\.acquire\.sync_restrict::shared::cluster\.cluster")
def acquire_shared(decoder: Decoder, proxy: str | None) -> Action:
    """Completes a relaxed wait, for shared memory. Only the proxy form does so across proxies."""
    decoder.operands(0)
    rows = (SHARED, FENCED_SHARED) if proxy else (SHARED,)

    def run(warp: Warp) -> None:
        for lanes, clock in warp.observed.views:
            if mask := lanes & warp.lanes.mask:
                warp.clocks.acquire(mask, only(clock, *rows))

    return run


@form(r"griddepcontrol\.launch_dependents")
def launch_dependents(decoder: Decoder) -> Action:
    decoder.operands(0)
    return lambda warp: warp.cta.trigger(warp.ended_grids)


@form(r"griddepcontrol\.wait")
def wait_for_grid(decoder: Decoder) -> Action:
    decoder.operands(0)

    def run(warp: Warp) -> Block | None:
        grid = warp.cta.grid
        for ahead in grid.earlier[-1:]:
            if ahead.unfinished:
                return Block(ahead.waiters)
            warp.ended_grids = grid.awaited_clock = ahead.end_clock
            warp.clocks.acquire(warp.lanes.mask, ahead.end_clock)
        return None

    return run
