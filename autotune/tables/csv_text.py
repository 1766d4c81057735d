"""CSV as we write it, and as a spreadsheet saves it again."""

import csv
import errno
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import webencodings

MAX_LINES = 250_000
MAX_BYTES = 128 << 20
_DELIMITERS = ",;\t"
_HEADER_WITHIN_LINES = 20
_HEADER_SAMPLE = 200
"""The characters that the delimiter is told from. The sniffer is slow on a long line."""
_LINES_AT_ONCE = 256
"""So few stay in the processor's cache, and do not wake the garbage collector."""
_FAULTS_SHOWN = 5
_FORMULA_STARTS = ("=", "+", "-", "@", "'")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_GROUPED_DECIMAL = re.compile(r"(\d{1,3}([,.'\s])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)")
"""Matches 3,919.62 or 3.919,62, which the second mark makes unambiguous."""

Parser = Callable[[str], str]
"""Gives a cell its one spelling. Its `ValueError` continues a sentence about the column."""


def _too_large() -> OSError:
    limit = f"{MAX_LINES:,} lines or {MAX_BYTES >> 20} MiB"
    return OSError(errno.EFBIG, f"over the limit of {limit}; split it into several files")


def check_size(data: bytes) -> bytes:
    """Raises `OSError` for more than a file may hold."""
    if len(data) > MAX_BYTES or max(data.count(b"\n"), data.count(b"\r")) > MAX_LINES:
        raise _too_large()
    return data


def read_file(path: Path) -> bytes:
    """Raises `OSError`, with no parsing, for a file that is over the limit."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise _too_large()
        return check_size(path.read_bytes())
    except OSError as error:
        error.filename = str(path)
        raise


def describe_faults(path: Path, faults: Mapping[int, str]) -> str:
    """Returns the file, and the line and cause of its first few faults."""
    lines = [f"\n  line {line}: {faults[line]}" for line in sorted(faults)[:_FAULTS_SHOWN]]
    more = f"\n  and {len(faults) - _FAULTS_SHOWN} more" * (len(faults) > _FAULTS_SHOWN)
    return f"{path} has damaged lines:{''.join(lines)}{more}"


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _cells(line: str, delimiter: str) -> list[str]:
    # A reader for each row, so that one stray quote cannot swallow the rows after it.
    return next(_reader([line], delimiter), [])


@dataclass
class Sheet:
    """A file's lines below the header, and the faults found in them, by line number."""

    header: list[str] = field(default_factory=list)
    delimiter: str = ","
    lines: dict[int, str] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)

    @property
    def columns(self) -> list[str]:
        """The columns that have a name."""
        return [name for name in self.header if name]

    def record(self, line: int) -> dict[str, str]:
        """Returns a line's cells that are not blank."""
        cells = map(self._clean, _cells(self.lines[line], self.delimiter))
        return {name: cell for name, cell in zip(self.header, cells, strict=False) if cell}

    def parse(self, parsers: Mapping[str, Parser]) -> tuple[list[int], dict[str, list[str]]]:
        """Returns the numbers of the lines that fit the header, and some of their columns, parsed.

        Each distinct cell of a column is parsed once, which is what makes a large file quick. One
        that its parser refuses comes back blank, and is a fault of its line.
        """
        numbers: list[int] = []
        parsed: dict[str, list[str]] = {name: [] for name in parsers}
        memos = {name: _Memo(name, parser, self._clean) for name, parser in parsers.items()}
        every = list(self.lines)
        for first in range(0, len(every), _LINES_AT_ONCE):
            rows = self._rows(every[first : first + _LINES_AT_ONCE])
            numbers += rows
            columns = dict(zip(self.header, zip(*rows.values(), strict=True), strict=False))
            for name, memo in memos.items():
                cells = columns.get(name, [""] * len(rows))
                parsed[name] += map(memo.__getitem__, cells)
                for number, cell in zip(rows, cells, strict=True) if memo.faults else ():
                    if cell in memo.faults:
                        self.faults.setdefault(number, memo.faults[cell])
        return numbers, parsed

    def _rows(self, numbers: Iterable[int]) -> dict[int, list[str]]:
        rows, width = {}, len(self.header)
        unnamed = [index for index, name in enumerate(self.header) if not name]
        for number in numbers:
            line = self.lines[number]
            try:
                if "\ufffd" in line or "\0" in line:
                    raise csv.Error("it is not UTF-8 text")
                cells = _cells(line, self.delimiter)
                if len(cells) < width or (len(cells) > width and "".join(cells[width:]).strip()):
                    raise csv.Error(f"it has {len(cells)} cells, and the header has {width}")
                if unnamed and (stray := "".join(cells[index] for index in unnamed).strip()):
                    raise csv.Error(f"{stray!r} is in a column that has no name")
                rows[number] = cells if len(cells) == width else cells[:width]
            except csv.Error as error:
                self.faults[number] = str(error)
        return rows

    def _clean(self, cell: str) -> str:
        cell = cell.strip()
        if self.delimiter != "," and _DECIMAL_COMMA.fullmatch(cell):
            return cell.replace(",", ".")
        if grouped := _GROUPED_DECIMAL.fullmatch(cell):
            return f"{grouped[1].replace(grouped[2], '')}.{grouped[3]}"
        return cell.removeprefix("'")


class _Memo(dict[str, str]):
    """One column's cells, as they stand in the file and as parsed."""

    def __init__(self, name: str, parser: Parser, clean: Parser) -> None:
        self._name, self._parser, self._clean = name, parser, clean
        self.faults: dict[str, str] = {}

    def __missing__(self, cell: str) -> str:
        try:
            text = self._parser(self._clean(cell))
        except ValueError as error:
            text, self.faults[cell] = "", f"{self._name} {error}"
        self[cell] = text
        return text


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().removeprefix("'").lower())


def _find_header(lines: list[str], required: Collection[str]) -> tuple[int, str, list[str]]:
    """Returns the first line that has all the required columns, or else the most."""
    best: tuple[int, str, list[str]] = 0, _DELIMITERS[0], []
    for index, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        with suppress(csv.Error):
            delimiter = csv.Sniffer().sniff(line[:_HEADER_SAMPLE], _DELIMITERS).delimiter
            names = [_column_name(cell) for cell in _cells(line, delimiter)]
            if len(set(names) & set(required)) > len(set(best[2]) & set(required)):
                while not names[-1]:
                    names.pop()
                best = index, delimiter, names
    return best


def _row_length(lines: list[str], start: int, delimiter: str, width: int) -> int:
    """Counts a row's lines: several if a quoted cell has line breaks, and the row fits."""
    reader = _reader((lines[index] for index in range(start, len(lines))), delimiter)
    with suppress(csv.Error):
        cells = next(reader)
        # Two stray quotes in one column would fit too, but enclose a whole row's delimiters.
        if len(cells) >= width and all(cell.count(delimiter) < width - 1 for cell in cells):
            return int(reader.line_num)
    return 1


def _rows_from(
    lines: list[str], start: int, delimiter: str, width: int
) -> Iterator[tuple[int, str]]:
    """Yields each row's first line number and its text."""
    numbered = enumerate(lines[start:], start + 1)
    for number, line in numbered:
        if line.count('"') % 2:
            more = islice(numbered, _row_length(lines, number - 1, delimiter, width) - 1)
            line = " ".join([line, *(text for _, text in more)])
        yield number, line


def read_sheet(data: bytes, required: Collection[str]) -> Sheet:
    """Finds the header, which has the required columns, and the lines that are not blank."""
    text, _ = webencodings.decode(data, "utf-8")
    if not text or text.isspace():
        return Sheet()
    lines = [line.strip(" \n") for line in io.StringIO(text, newline=None)]
    index, delimiter, names = _find_header(lines, required)
    if absent := [name for name in required if name not in names]:
        if 2 * len(absent) < len(required):
            return Sheet(faults={index + 1: f"the header has no column {' or '.join(absent)}"})
        return Sheet(faults={1: f"no header line has the columns {', '.join(required)}"})
    if len(set(named := [name for name in names if name])) < len(named):
        repeated = next(name for name in named if named.count(name) > 1)
        return Sheet(faults={index + 1: f"the header has the column {repeated} twice"})
    is_blank = re.compile(rf'(?:[\s{delimiter}]|"")*+').fullmatch
    below = _rows_from(lines, index + 1, delimiter, len(names))
    # Files that were joined end to end repeat the header.
    kept = {number: line for number, line in below if line != lines[index] and not is_blank(line)}
    return Sheet(names, delimiter, kept)


def _inert(cell: str) -> str:
    cell = " ".join(cell.splitlines()).strip()
    return f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell


def write_lines(rows: Iterable[Iterable[str]]) -> bytes:
    """Renders one line per row. No cell can act as a formula."""
    text, inert = io.StringIO(), cache(_inert)
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
