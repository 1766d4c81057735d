"""The facts about a GPU architecture that the shared kernels depend on."""

from dataclasses import dataclass

RESERVED_SHARED_BYTES = 1024
"""The driver takes this much shared memory for every CTA."""


@dataclass(frozen=True)
class Arch:
    """What a kernel is built for. It runs on any GPU that offers as much.

    Attributes:
        sm_shared_bytes: An SM's shared memory.
        bulk_copy_space: The state space that a bulk copy names for its target.
    """

    sm_shared_bytes: int
    bulk_copy_space: str

    def cta_shared_bytes(self, ctas_per_sm: int = 1) -> int:
        """The most shared memory that each of so many CTAs on one SM can have."""
        return self.sm_shared_bytes // ctas_per_sm - RESERVED_SHARED_BYTES


SM90 = SM100 = Arch(228 * 1024, "shared::cluster")
SM120 = Arch(100 * 1024, "shared::cta")
"""There `shared::cluster` makes each copy a call into the driver, and ptxas drops `setmaxnreg`."""
