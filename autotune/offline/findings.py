"""What an audit can find."""

from dataclasses import dataclass

ERRORS = ("damaged", "duplicate", "bad key", "bad tactic", "slower", "wrong", "miss", "not timed")
WARNINGS = (
    "stale",
    "obsolete",
    "other device",
    "later format",
    "unused",
    "beatable",
    "other routing",
)
FIXABLE = ("damaged", "duplicate", "obsolete", "bad tactic", "slower", "wrong", "beatable")
"""A fix drops the lines of these kinds. The other lines may be of use to someone."""


@dataclass(frozen=True)
class Finding:
    """One of `ERRORS` or `WARNINGS`, at a line of the table, or at 0 if it has no line."""

    kind: str
    line: int
    text: str

    @property
    def is_error(self) -> bool:
        """Whether it fails the audit."""
        return self.kind in ERRORS
