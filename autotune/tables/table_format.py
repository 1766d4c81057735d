"""A table's rows, to and from CSV. docs/internals/tuner.md describes the format."""

import math
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

from autotune.keys import (
    LEADING_FIELDS,
    Key,
    field_label,
    field_text,
    is_ambiguous,
    whole_number,
)
from autotune.tables.csv_text import Parser, Sheet, check_size, read_sheet, write_lines

FORMAT = 2
"""Format 2 adds `provenance`. A row that has none is written as format 1, which all can read."""
RESULT_COLUMNS = (
    "backend",
    "tactic",
    "us",
    "default_us",
    "error",
    "tflops",
    "gbps",
    "routing",
    "build",
)
NOTE_COLUMNS = ("note", "notes", "comment", "comments", "remark", "remarks")
_OPTIONAL_COLUMNS = ("provenance", *NOTE_COLUMNS)
_BESIDE_THE_KEY = ("format", *RESULT_COLUMNS, *_OPTIONAL_COLUMNS)
OWN_COLUMNS = (*LEADING_FIELDS, "tokens", *_BESIDE_THE_KEY)
"""Any other column is a field of some runner's identity."""
KEY_COLUMNS = ("format", *LEADING_FIELDS, "tokens")
"""What every file of keys has."""


@dataclass(frozen=True)
class Row:
    """A key's winner. `results` has the result and note cells that are not blank."""

    key: Key
    results: dict[str, str]

    @property
    def tactic(self) -> tuple[str, str]:
        """The backend, and the tactic's text."""
        return self.results["backend"], self.results["tactic"]

    @property
    def speedup(self) -> float | None:
        """The speed-up over the default, if the row has the default's time."""
        try:
            return float(_time(self.results.get("default_us", ""))) / float(self.results["us"])
        except ValueError:
            return None

    def record(self) -> dict[str, str]:
        """Returns the row's cells."""
        version = FORMAT if "provenance" in self.results else 1
        return {"format": str(version), **self.key.fields, **self.results}

    def with_notes_of(self, other: "Row | None") -> "Row":
        """Notes are the user's, so they outlive the row that they were written on."""
        notes = {n: text for n, text in other.results.items() if n in NOTE_COLUMNS} if other else {}
        return Row(self.key, {**notes, **self.results})


def record_key(record: Mapping[str, str]) -> Key:
    """Returns the key among a line's cells."""
    return Key({name: text for name, text in record.items() if name not in _BESIDE_THE_KEY})


def _filled(text: str) -> str:
    if not text:
        raise ValueError("is blank")
    return text


def _time(text: str) -> str:
    _filled(text)
    try:
        is_time = 0 < float(text) < math.inf
    except ValueError:
        is_time = False
    if not is_time:
        raise ValueError(f"is {text!r}, not a time above zero")
    return text


def format_version(text: str, latest: int = FORMAT) -> str:
    """Parses a `format` cell."""
    text = field_text(text)
    if not (text.isascii() and text.isdigit() and int(text)):
        raise ValueError(f"is {text!r}, not a format version")
    if int(text) > latest:
        raise ValueError(f"is {text}, and this version reads up to {latest}")
    return text


def _key_field(name: str, text: str) -> str:
    text = field_text(_filled(text) if name in KEY_COLUMNS else text)
    if name in ("sm_count", "tokens") or is_ambiguous(text):
        whole_number(text)
    return field_label(name, text)


def parse_keys(
    sheet: Sheet, others: Mapping[str, Parser]
) -> tuple[dict[int, str], dict[str, list[str]]]:
    """Each line's `Key.label`, and the parsed columns. Both include lines that have a fault."""
    names = sorted(name for name in sheet.columns if name not in _BESIDE_THE_KEY)
    lines, columns = sheet.parse({**others, **{n: partial(_key_field, n) for n in names}})
    labels = map("".join, zip(*(columns.pop(name) for name in names), strict=True))
    return dict(zip(lines, labels, strict=True)), columns


class LazyRows(MutableMapping[Key, Row]):
    """A row is made from its line only when it is asked for."""

    def __init__(self, sheet: Sheet, lines: Mapping[str, int]) -> None:
        self._sheet = sheet
        self._by_label: dict[str, Row | int] = dict(lines)

    def _row(self, label: str) -> Row:
        row = self._by_label[label]
        if isinstance(row, int):
            row = self._by_label[label] = row_at(self._sheet, row)
        return row

    def __getitem__(self, key: Key) -> Row:
        return self._row(key.label)

    def __setitem__(self, key: Key, row: Row) -> None:
        self._by_label[key.label] = row

    def __delitem__(self, key: Key) -> None:
        del self._by_label[key.label]

    def __iter__(self) -> Iterator[Key]:
        return (self._row(label).key for label in list(self._by_label))

    def __len__(self) -> int:
        return len(self._by_label)

    def having(self, part: Key) -> list[Row]:
        """Returns the rows whose keys have all these fields, and makes no other line a row."""
        labels = list(self._by_label)
        for field_of_part in part.fields.items():
            text = field_label(*field_of_part)
            labels = [label for label in labels if text in label]
        return list(map(self._row, labels))

    def columns(self, extra: Iterable[Mapping[str, str]]) -> dict[str, list[str]]:
        """Returns the cells of all rows and of some extra records, making no line a row."""
        entries, sheet = self._by_label.values(), self._sheet
        unmade = {line: sheet.lines[line] for line in entries if isinstance(line, int)}
        parsers: dict[str, Parser] = {
            name: str if name in _BESIDE_THE_KEY[1:] else field_text for name in sheet.columns
        }
        _, columns = replace(sheet, lines=unmade).parse(parsers)
        records = [*(row.record() for row in entries if isinstance(row, Row)), *extra]
        for name in {*columns, *(name for record in records for name in record)}:
            cells = columns.setdefault(name, [""] * len(unmade))
            cells += (record.get(name, "") for record in records)
        return columns


def row_at(sheet: Sheet, line: int) -> Row:
    """Makes the row of a line that fits the header."""
    record = sheet.record(line)
    results = {name: record[name] for name in _BESIDE_THE_KEY[1:] if name in record}
    return Row(record_key(record), results)


@dataclass
class TableContents:
    """A table file."""

    sheet: Sheet
    rows: LazyRows
    keyed: dict[int, str]
    """The `Key.label` of each line that fits the header, damaged or not."""
    lines: dict[str, int]
    """The line that each row was read from, by `Key.label`."""
    repeats: dict[int, int] = field(default_factory=dict)
    """For each line whose key an earlier one has, that earlier line."""
    newer: dict[int, dict[str, str]] = field(default_factory=dict)
    """Records of a later format, which are kept but not used."""

    @property
    def faults(self) -> dict[int, str]:
        """The fault of each line that gives no row."""
        return self.sheet.faults


def _take_newer(sheet: Sheet, lines: Mapping[int, str]) -> dict[int, dict[str, str]]:
    newer = {}
    for line in [line for line in sheet.faults if line in lines]:
        record = sheet.record(line)
        version = field_text(record.get("format", ""))
        if version.isdecimal() and int(version) > FORMAT:
            newer[line] = record
            del sheet.faults[line]
    return newer


def parse_table(data: bytes) -> TableContents:
    """Never raises: what cannot be read is among the faults."""
    sheet = read_sheet(data, (*KEY_COLUMNS, "backend", "tactic", "us", "build"))
    texts = dict.fromkeys(("backend", "tactic", "build"), _filled)
    labels, _ = parse_keys(sheet, {"format": format_version, **texts, "us": _time})
    unusable = set(sheet.faults)
    newer = _take_newer(sheet, labels)
    lines: dict[str, int] = {}
    repeats = {}
    for line, label in labels.items():
        if line not in unusable and (first := lines.setdefault(label, line)) != line:
            repeats[line] = first
            if row_at(sheet, line).tactic != row_at(sheet, first).tactic:
                sheet.faults[line] = (
                    f"an earlier row, line {first}, has this key and another tactic"
                )
    return TableContents(sheet, LazyRows(sheet, lines), labels, lines, repeats, newer)


def render_table(contents: TableContents) -> bytes:
    """Raises `OSError` if the result would be too large to read again."""
    used = {
        n: cells
        for n, cells in contents.rows.columns(contents.newer.values()).items()
        if any(cells)
    }
    key_columns = [*LEADING_FIELDS, *sorted(used.keys() - OWN_COLUMNS), "tokens"]
    optional = [name for name in _OPTIONAL_COLUMNS if name in used]
    header = ["format", *key_columns, *RESULT_COLUMNS, *optional]
    blank = [""] * (len(contents.rows) + len(contents.newer))
    # Sorted, numbers by value, so that two tables diff well.
    rank, key = cache(lambda text: f"{len(text):09}{text}"), slice(1, 1 + len(key_columns))
    rows = zip(*(used.get(name, blank) for name in header), strict=True)
    ordered = sorted(rows, key=lambda row: "".join(map(rank, row[key])))
    return check_size(write_lines([header, *ordered]))
