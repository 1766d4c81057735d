"""Reads only as much of a text as it takes to have a number of tokens."""

from collections.abc import Callable, Iterator
from pathlib import Path

import webencodings

from moe_gemm._checks import expand_home

_CHUNK_BYTES = 1 << 16
_UNSETTLED_TOKENS = 256
"""The last tokens of a text that was cut short may differ from the whole text's."""
_MOST_BYTES_PER_TOKEN = 256
"""A file with fewer tokens than this allows is no prose, and is not read to its end."""


def _growing_starts(path: Path, most_bytes: int) -> Iterator[str]:
    """Yields ever longer starts of a file in UTF-8, or in UTF-16 with a byte order mark."""
    decoder, text, size = webencodings.IncrementalDecoder("utf-8", "strict"), "", 0
    next_size, is_last = _CHUNK_BYTES, False
    with expand_home(path).open("rb") as file:
        while not is_last:
            chunk = file.read(_CHUNK_BYTES)
            size, has_ended = size + len(chunk), len(chunk) < _CHUNK_BYTES
            try:
                text += decoder.decode(chunk, final=has_ended)
            except UnicodeError as error:
                raise ValueError(f"{path} is not UTF-8 text: {error}") from None
            is_last = has_ended or size >= most_bytes
            if (is_last or size >= next_size) and text.strip():
                next_size = 2 * size
                # Line ends must not change the tokens.
                yield "\n".join(text.rstrip().splitlines())


class TextFile:
    """A file of which about `wanted` tokens are needed. Its start is read and checked at once."""

    def __init__(self, path: Path, wanted: int) -> None:
        self.path, self._enough = path, wanted + _UNSETTLED_TOKENS
        self._starts = _growing_starts(path, self._enough * _MOST_BYTES_PER_TOKEN)
        self._start = next(self._starts, "")
        if not self._start:
            raise ValueError(f"{path} has no text")

    def starts_like(self, other: "TextFile") -> bool:
        """Whether the start of one file is also that of the other."""
        return self._start.startswith(other._start) or other._start.startswith(self._start)

    def tokens(self, encode: Callable[[str], list[int]]) -> list[int]:
        """Returns more than the wanted tokens, or all that the file has."""
        tokens = encode(self._start)
        while len(tokens) < self._enough and (longer := next(self._starts, None)):
            tokens = encode(longer)
        return tokens
