"""Keeps a file's text from steering the terminal on which a command prints it."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

_STEERING = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]",
)
"""Control characters other than tab and newline, changes of direction, and lone surrogates."""
_BAR_MOVE = re.compile(r"\r|(\x1b\[A)+\Z")
"""A progress bar begins a write with a carriage return, or writes nothing but moves upwards."""


def escaped(text: str) -> str:
    """Spells out each character that a terminal would obey, as Python writes it in a string."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


class _EscapingStream:
    def __init__(self, stream: TextIO, *, has_bars: bool) -> None:
        self._stream, self._has_bars = stream, has_bars

    def write(self, text: str) -> int:
        move = _BAR_MOVE.match(text) if self._has_bars else None
        kept = move.end() if move else 0
        self._stream.write(text[:kept] + escaped(text[kept:]))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def escaping_output() -> Iterator[None]:
    """Inside, all that is printed is escaped, whether it is a result, a warning or an error."""
    out: Any = _EscapingStream(sys.stdout, has_bars=False)
    err: Any = _EscapingStream(sys.stderr, has_bars=True)
    with redirect_stdout(out), redirect_stderr(err):
        yield
