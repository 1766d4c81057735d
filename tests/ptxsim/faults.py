"""What the checker reports."""

from enum import StrEnum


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
