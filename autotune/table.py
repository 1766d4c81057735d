"""Tuning results in a CSV file that processes share. docs/tuner.md describes the format."""

import hashlib
import math
import os
import threading
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from filelock import FileLock

from autotune.csv_text import read_sheet, write_sheet
from autotune.keys import GROUPED_DIGITS, LEADING_FIELDS, Key, field_text

FORMAT = "1"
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
_NOTE_COLUMNS = ("note", "notes", "comment", "comments", "remark", "remarks")
OWN_COLUMNS = ("format", *LEADING_FIELDS, "tokens", *RESULT_COLUMNS, *_NOTE_COLUMNS)
"""Any other column is a field of some runner's identity."""
_REQUIRED = ("format", *LEADING_FIELDS, "tokens", "backend", "tactic", "us", "build")
_LOCK_TIMEOUT_S = 60
_FAULTS_SHOWN = 5


@dataclass(frozen=True)
class Row:
    """A key's winner. `results` has the result and note cells that are not blank."""

    key: Key
    results: dict[str, str]

    @property
    def tactic(self) -> tuple[str, str]:
        """The backend, and the tactic's text."""
        return self.results["backend"], self.results["tactic"]

    def record(self) -> dict[str, str]:
        """The row's cells."""
        return {"format": FORMAT, **self.key.fields, **self.results}


def _parse_row(record: dict[str, str]) -> Row:
    if blank := [name for name in _REQUIRED if name not in record]:
        raise ValueError(f"{blank[0]} is blank")
    fields = {name: text for name, text in record.items() if name != "format"}
    results = {
        name: fields.pop(name) for name in (*RESULT_COLUMNS, *_NOTE_COLUMNS) if name in fields
    }
    key = Key(fields)
    for name, text in key.fields.items():
        if GROUPED_DIGITS.fullmatch(text) or (
            name in ("sm_count", "tokens") and not (text.isascii() and text.isdigit())
        ):
            raise ValueError(f"{name} is {text!r}; write a whole number with no separators")
    try:
        is_time = 0 < float(results["us"]) < math.inf
    except ValueError:
        is_time = False
    if not is_time:
        raise ValueError(f"us is {results['us']!r}, not a time above zero")
    return Row(key, results)


@dataclass
class _Contents:
    rows: dict[Key, Row] = field(default_factory=dict)
    newer: list[dict[str, str]] = field(default_factory=list)
    """Records of a later format, which are kept but not used."""
    faults: dict[int, str] = field(default_factory=dict)


def _parse(data: bytes) -> _Contents:
    sheet = read_sheet(data, _REQUIRED)
    contents = _Contents(faults=sheet.faults)
    for line, record in sheet.records.items():
        version = field_text(record.get("format", ""))
        try:
            if version.isdecimal() and int(version) > int(FORMAT):
                contents.newer.append(record)
                continue
            if version != FORMAT:
                raise ValueError(f"format is {version!r}, not a format version")
            row = _parse_row(record)
            if contents.rows.setdefault(row.key, row).tactic != row.tactic:
                raise ValueError("an earlier row has the same key and another tactic")
        except ValueError as error:
            contents.faults[line] = str(error)
    return contents


def _render(contents: _Contents) -> bytes:
    records = [row.record() for row in contents.rows.values()] + contents.newer
    used = {name for record in records for name in record}
    identity = sorted(used.difference(OWN_COLUMNS))
    notes = [name for name in _NOTE_COLUMNS if name in used]
    key_columns = ["format", *LEADING_FIELDS, *identity, "tokens"]
    # Sorted, numbers by value, so that two tables diff well.
    records.sort(key=lambda r: [(len(text := r.get(name, "")), text) for name in key_columns])
    return write_sheet([*key_columns, *RESULT_COLUMNS, *notes], records)


def _replace(path: Path, data: bytes) -> None:
    """Readers see the old file or the new one. The caller holds the lock, so the name is free."""
    partial = path.with_name(f".{path.name}.part")
    partial.unlink(missing_ok=True)
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class Table:
    """One file, as last read, plus the rows that could not be written to it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: dict[Key, Row] = {}
        self._unsaved: dict[Key, Row] = {}
        self._version: object = None
        self._lock = threading.Lock()

    def get(self, key: Key) -> Row | None:
        """Touches no file."""
        return self._unsaved.get(key) or self._rows.get(key)

    def rows(self) -> list[Row]:
        """All usable rows, of every device."""
        return list({**self._rows, **self._unsaved}.values())

    def refresh(self) -> None:
        """Reads the file if it has changed. Whatever is wrong with it is only a warning."""
        with self._lock:
            try:
                version = self._file_version()
                if version == self._version:
                    return
                contents = _parse(self.path.read_bytes())
            except (FileNotFoundError, NotADirectoryError):
                version, contents = None, _Contents()
            except OSError as error:
                warnings.warn(f"cannot read {self.path} ({error.strerror})", stacklevel=2)
                return
            self._rows, self._version = contents.rows, version
        if contents.faults:
            warnings.warn(f"{self._describe(contents.faults)}\nThey count as misses.", stacklevel=2)
        if contents.newer:
            warnings.warn(
                f"{self.path} has {len(contents.newer)} rows of a format later than {FORMAT}. "
                "They are kept, and count as misses.",
                stacklevel=2,
            )

    def save(self, row: Row) -> None:
        """Merges a row into the file. If that fails, this process still has the row."""
        with self._lock:
            has_warned = bool(self._unsaved)
            self._unsaved[row.key] = row
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(f"{self.path}.lock", timeout=_LOCK_TIMEOUT_S):
                    self._merge()
            except OSError as error:
                if not has_warned:
                    warnings.warn(
                        f"cannot write {self.path} ({error}), so tuning results are kept "
                        "for this process only.",
                        stacklevel=2,
                    )

    def _merge(self) -> None:
        data = self.path.read_bytes() if self.path.exists() else b""
        contents = _parse(data)
        if contents.faults:
            digest = hashlib.sha256(data).hexdigest()[:8]
            copy = self.path.with_name(f"{self.path.name}.damaged-{digest}")
            _replace(copy, data)
            warnings.warn(
                f"{self._describe(contents.faults)}\nThe file as it was is kept in {copy}.",
                stacklevel=2,
            )
        contents.rows.update(self._unsaved)
        _replace(self.path, _render(contents))
        self._rows, self._version, self._unsaved = contents.rows, self._file_version(), {}

    def _file_version(self) -> object:
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def _describe(self, faults: dict[int, str]) -> str:
        lines = [f"\n  line {line}: {fault}" for line, fault in sorted(faults.items())]
        more = f"\n  and {len(lines) - _FAULTS_SHOWN} more" * (len(lines) > _FAULTS_SHOWN)
        return f"{self.path} has damaged lines:{''.join(lines[:_FAULTS_SHOWN])}{more}"


_table_at = cache(Table)


def open_table(path: str | os.PathLike[str]) -> Table:
    """The process's one view of a file, brought up to date."""
    table = _table_at(Path(path).resolve())
    table.refresh()
    return table
