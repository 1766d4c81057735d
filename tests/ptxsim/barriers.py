"""The state of mbarriers, and of the barriers at which whole warps meet."""

from typing import TYPE_CHECKING, Any

from tests.ptxsim.clocks import NOTHING, Clock, Proxy, join, knows
from tests.ptxsim.faults import KernelError, Kind, Leniency, require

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
        self._agents = cta.grid.add_agents(f"a bulk copy onto {self.name}", 2, Proxy.ASYNC)
        self.phase, self.pending, self.bytes = 1, count, 0
        self._arriving = self._completed = [NOTHING, NOTHING]
        """From this CTA, and from the others."""
        self._seen = self._last_remote = 0
        """The last phase whose end a wait has seen, and the last in which another CTA took part."""
        self.waiters: list[Any] = []

    def check_visible(self, warp: "Warp") -> None:
        for lanes, clock in warp.clocks.views:
            users = lanes & warp.lanes.mask
            if users and not any(knows(clock, *init) for init in self.inits):
                is_author = warp.clocks.threads(users).tolist() == [self.inits[0][0]]
                require(is_author, Kind.RACE, f"this is not ordered after the init of {self.name}")

    def has_completed(self, parity: int) -> bool:
        return parity == self.phase % 2

    def agent(self, issuer: "Cta") -> int:
        """That of the asynchronous writes which a CTA has counted here."""
        return self._agents + (issuer is not self.cta)

    def observe(self, *, cluster_scope: bool) -> Clock:
        """What a successful wait can learn."""
        self._seen = self.phase - 1
        own, others = self._completed
        is_wide = cluster_scope or Leniency.ANY_SCOPE in self.cta.machine.allowed
        return join(own, others) if is_wide else own

    def update(self, sender: "Cta", clock: Clock, arrivals: int = 0, expected: int = 0) -> None:
        """`expected` counts bytes. Those that have landed are negative."""
        self.cta.require_running()
        is_remote = sender is not self.cta
        self._arriving = list(self._arriving)
        self._arriving[is_remote] = join(self._arriving[is_remote], clock)
        self._last_remote = self.phase if is_remote else self._last_remote
        self.bytes += expected
        if arrivals > self.pending or abs(self.bytes) > _MAX_COUNT:
            raise KernelError(Kind.ILLEGAL, f"too many arrivals or bytes: {self}")
        if arrivals:
            self._require_seen(
                self.phase - 1, "an arrival comes before any wait for the last phase"
            )
        self.pending -= arrivals
        if self.pending == self.bytes == 0:
            self._completed = self._arriving
            self.phase, self.pending = self.phase + 1, self.count
            self.cta.machine.wake(self.waiters)

    def require_quiet(self) -> None:
        """At exit. Only a wait shows that another CTA's arrival has landed."""
        self._require_seen(self._last_remote, "the CTA exits with no wait for another's arrival")

    def _require_seen(self, phase: int, problem: str) -> None:
        if self._seen < phase and Leniency.UNSEEN_PHASES not in self.cta.machine.allowed:
            raise KernelError(Kind.RACE, f"{problem} at {self.name}")

    def __str__(self) -> str:
        return f"{self.name} lacks {self.pending} of {self.count} arrivals and {self.bytes} bytes"
