"""What a process's tuners share: whether tuning is on, and counts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_tuning = ContextVar("tuning", default=False)
counts = Counter({"hits": 0, "stale_hits": 0, "misses": 0, "tuned": 0, "skipped": 0})


@contextmanager
def tuning() -> Iterator[None]:
    """Allows timing, which happens nowhere else. It applies to the calling thread alone."""
    token = _tuning.set(True)
    try:
        yield
    finally:
        _tuning.reset(token)


def is_tuning() -> bool:
    """Returns whether the caller is inside `tuning()`."""
    return _tuning.get()


def stats() -> dict[str, int]:
    """This process's `hits`, `stale_hits` and `misses`, and its keys `tuned` or `skipped`."""
    return dict(counts)
