"""The state of mbarriers, and of the barriers at which whole warps meet."""

from typing import TYPE_CHECKING, Any

from tests.ptxsim.clocks import NOTHING, Clock, Proxy, including, join, knows
from tests.ptxsim.faults import KernelError, Kind, require

if TYPE_CHECKING:
    from tests.ptxsim.grid import Cta
    from tests.ptxsim.warp import Warp

MBARRIER_BYTES = 8
_MAX_COUNT = (1 << 20) - 1


class Meeting:
    """One use of a CTA or cluster barrier. With no count it waits for every live warp."""

    def __init__(self, warps: int | None) -> None:
        self.warps, self.arrived = warps, set[Any]()
        self.clock: Clock = NOTHING
        self.waiters: list[Any] = []
        self.over = False

    def has_everyone(self, live_warps: list["Warp"]) -> bool:
        if self.warps is None:
            return self.arrived.issuperset(live_warps)
        return len(self.arrived) == self.warps


class Mbarrier:
    """Bulk copies that it counts are its own accesses, whose time is the phase they land in."""

    def __init__(self, cta: "Cta", offset: int, count: int, inits: list[tuple[int, int]]) -> None:
        """Whoever knows one of `inits`, each an agent and a time, may use the barrier."""
        require(0 < count <= _MAX_COUNT, Kind.ILLEGAL, f"an mbarrier for {count} arrivals")
        self.cta, self.name = cta, f"the mbarrier at byte {offset} of {cta.name}"
        self.count, self.inits = count, inits
        self.agent = cta.grid.add_agents(f"a bulk copy onto {self.name}", 1, Proxy.ASYNC)
        self.phase, self.pending, self.bytes = 1, count, 0
        self.arriving: Clock = NOTHING
        self.completed: Clock = NOTHING
        self.waiters: list[Any] = []

    def check_visible(self, warp: "Warp") -> None:
        for lanes, clock in warp.clocks.views:
            users = lanes & warp.lanes.mask
            if users and not any(knows(clock, *init) for init in self.inits):
                is_author = warp.clocks.threads(users).tolist() == [self.inits[0][0]]
                require(is_author, Kind.RACE, f"this is not ordered after the init of {self.name}")

    def has_completed(self, parity: int) -> bool:
        return parity == self.phase % 2

    def update(self, clock: Clock, arrivals: int = 0, expected_bytes: int = 0) -> None:
        """Bytes that have landed are negative."""
        self.cta.require_running()
        self.arriving = join(self.arriving, clock)
        self.bytes += expected_bytes
        if arrivals > self.pending or abs(self.bytes) > _MAX_COUNT:
            raise KernelError(Kind.ILLEGAL, f"too many arrivals or bytes: {self}")
        self.pending -= arrivals
        if self.pending == self.bytes == 0:
            self.completed = including(self.arriving, self.agent, self.phase)
            self.phase, self.pending = self.phase + 1, self.count
            self.cta.machine.wake(self.waiters)

    def __str__(self) -> str:
        return f"{self.name} lacks {self.pending} of {self.count} arrivals and {self.bytes} bytes"
