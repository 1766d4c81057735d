"""Reads lists of shapes: the recorder's files, or a table's keys."""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path

from autotune.keys import Key
from autotune.tables.csv_text import describe_faults, read_file, read_sheet
from autotune.tables.recorder import SHAPES_FORMAT
from autotune.tables.table_format import FORMAT, KEY_COLUMNS, format_version, parse_keys, record_key

_HEADER_WITHIN_BYTES = 1 << 20


def has_columns(path: Path, columns: Collection[str]) -> bool:
    """Tells what a file holds, by its header."""
    with path.open("rb") as file:
        return bool(read_sheet(file.read(_HEADER_WITHIN_BYTES), columns).header)


def recorded_files(paths: Iterable[Path]) -> Iterator[Path]:
    """A folder stands for the CSV files in it and below it, but not for tables or hidden files."""
    for path in paths:
        try:
            path.stat()
        except FileNotFoundError:
            raise ValueError(f"{path} does not exist") from None
        if not path.is_dir():
            yield path
            continue
        for file in sorted(path.rglob("[!.]*.[cC][sS][vV]")):
            if file.is_file() and not has_columns(file, ["tactic"]):
                yield file


def read_shapes(path: Path) -> dict[Key, int]:
    """Returns each key's first line. Raises `ValueError` if a line is damaged or ambiguous."""
    sheet = read_sheet(read_file(path), KEY_COLUMNS)
    latest = FORMAT if "tactic" in sheet.columns else SHAPES_FORMAT
    labels, _ = parse_keys(sheet, {"format": partial(format_version, latest=latest)})
    if sheet.faults:
        raise ValueError(describe_faults(path, sheet.faults))
    first: dict[str, int] = {}
    for line, label in labels.items():
        first.setdefault(label, line)
    return {record_key(sheet.record(line)): line for line in first.values()}
