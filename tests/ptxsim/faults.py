"""What the checker reports, and what it can be told to overlook."""

from enum import Enum, StrEnum, auto


class Kind(StrEnum):
    WRONG_RESULT = "wrong result"
    OUT_OF_BOUNDS = "out of bounds"
    MISALIGNED = "misaligned"
    UNINITIALISED = "uninitialised"
    DEADLOCK = "deadlock"
    RACE = "race"
    PROXY_FENCE = "missing proxy fence"
    ILLEGAL = "illegal"
    UNSUPPORTED = "unsupported"


class Leniency(Enum):
    """A rule of the PTX manual that FlashInfer's kernels, which are in service, do not keep to."""

    ANY_SCOPE = auto()
    """An mbarrier orders accesses across a cluster, whatever scope is named."""
    UNFENCED_GATHER = auto()
    """tcgen05 reads what `cp.async` wrote with no proxy fence."""
    NO_TENSOR_FENCES = auto()
    """`tcgen05.fence` is never required."""
    LOAD_BY_USE = auto()
    """Using a register completes its `tcgen05.ld`, and an unused load may outlast `dealloc`."""
    REPEATED_STORES = auto()
    """Lanes that issue the same bulk store together do not race."""
    UNSEEN_PHASES = auto()
    """An mbarrier may go on to its next phase, or its CTA exit, though nobody has waited for it."""
    LDMATRIX_ENDS_READS = auto()
    """After `ldmatrix`, one lane may free a stage for a bulk copy, with no barrier or fence."""


class KernelError(Exception):
    """The first fault of a run. `where` is filled in by whoever knows the instruction."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail, self.where = kind, detail, ""

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}" + (f"\n  in {self.where}" if self.where else "")


def require(condition: object, kind: Kind, detail: str) -> None:
    if not condition:
        raise KernelError(kind, detail)
