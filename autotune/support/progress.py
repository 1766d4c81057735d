"""What a long command prints as it goes: a bar on a terminal, and plain lines in a pipe."""

import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self, TypeVar

from tqdm import tqdm

T = TypeVar("T")
_is_shown = ContextVar("progress_is_shown", default=False)


@contextmanager
def showing_progress(shown: bool = True) -> Iterator[None]:
    """Commands run inside this. Outside it, as in a server, `Progress` prints nothing."""
    token = _is_shown.set(shown)
    try:
        yield
    finally:
        _is_shown.reset(token)


def say(text: str, *notes: str) -> None:
    """Prints a result to standard output at once, above any bar."""
    with tqdm.external_write_mode():
        print(text, *notes, sep="\n    ", flush=True)


def counted(count: int, noun: str) -> str:
    """Returns text such as '1 row' or '2 rows'."""
    return f"{count} {noun}{'s' * (count != 1)}"


class Progress:
    """Counts finished steps on standard error. Use it in a `with` statement."""

    def __init__(self, label: str, total: int) -> None:
        self._label, self._total, self._done = label, total, 0
        self._bar = None
        if _is_shown.get() and sys.stderr.isatty():
            self._bar = tqdm(desc=label, total=total, unit="", leave=False, dynamic_ncols=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, finished: str = "") -> None:
        """Counts one step, whose name matters only while the command runs."""
        count = self._count(1)
        if self._bar is not None:
            self._bar.set_postfix_str(finished)
        elif _is_shown.get():
            print(f"{self._label} {count} {finished}".rstrip(), file=sys.stderr, flush=True)

    def report(self, result: str, *notes: str, steps: int = 1) -> None:
        """Counts steps whose result is worth keeping, and so goes to standard output."""
        say(f"{self._count(steps)} {result}", *notes)

    def _count(self, steps: int) -> str:
        self._done += steps
        if self._bar is not None:
            self._bar.update(steps)
        return f"[{self._done}/{self._total}]"


def track(items: Collection[T], label: str) -> Iterator[T]:
    """Yields the items, and counts each as the loop finishes with it."""
    with Progress(label, len(items)) as progress:
        for item in items:
            yield item
            progress.advance()
