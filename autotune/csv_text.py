"""CSV as we write it, and as a spreadsheet saves it again."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

_DELIMITERS = ",;\t"
_HEADER_WITHIN_LINES = 20
_FORMULA_STARTS = ("=", "+", "-", "@", "'")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_LINE_END = re.compile(r"\r\n|\r|\n")


@dataclass
class Sheet:
    """A file's records, and the faults of lines that gave none, by line number."""

    columns: list[str] = field(default_factory=list)
    records: dict[int, dict[str, str]] = field(default_factory=dict)
    faults: dict[int, str] = field(default_factory=dict)


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    return data.decode("utf-8-sig", errors="replace")


def _cells(line: str, delimiter: str) -> list[str]:
    # Line by line, so that one stray quote cannot swallow the rows after it.
    if '"' not in line:
        return [cell.strip() for cell in line.split(delimiter)]
    reader = csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=True)
    return [cell.strip() for cell in next(reader)]


def _find_header(lines: list[str], required: Collection[str]) -> tuple[int, str, list[str]] | None:
    for index, line in enumerate(lines[:_HEADER_WITHIN_LINES]):
        for delimiter in _DELIMITERS:
            try:
                names = [re.sub(r"[\s-]+", "_", cell.lower()) for cell in _cells(line, delimiter)]
            except csv.Error:
                continue
            if set(required) <= set(names):
                return index, delimiter, names
    return None


def _record(line: str, delimiter: str, names: list[str], needed: int) -> dict[str, str]:
    if "\ufffd" in line or "\0" in line:
        raise csv.Error("it is not UTF-8 text")
    cells = _cells(line, delimiter)
    if not any(cells):
        return {}
    if len(cells) < needed or any(cells[len(names) :]):
        raise csv.Error(f"it has {len(cells)} cells, and the header has {needed}")
    if delimiter != ",":
        cells = [c.replace(",", ".") if _DECIMAL_COMMA.fullmatch(c) else c for c in cells]
    record = {n: cell.removeprefix("'") for n, cell in zip(names, cells, strict=False) if cell}
    if "" in record:
        raise csv.Error(f"{record['']!r} is in a column that has no name")
    return record


def read_sheet(data: bytes, required: Collection[str]) -> Sheet:
    """Parses a file whose header has the required columns. Blank cells are left out."""
    lines = _LINE_END.split(_decode(data))
    if not any(line.strip() for line in lines):
        return Sheet()
    header = _find_header(lines, required)
    if header is None:
        return Sheet(faults={1: f"no header line has the columns {', '.join(required)}"})
    index, delimiter, names = header
    sheet = Sheet([name for name in names if name])
    if repeated := [name for name in sheet.columns if names.count(name) > 1]:
        return Sheet(faults={index + 1: f"the header has the column {repeated[0]} twice"})
    needed = names.index(sheet.columns[-1]) + 1
    for number, line in enumerate(lines[index + 1 :], index + 2):
        try:
            if record := _record(line, delimiter, names, needed):
                sheet.records[number] = record
        except csv.Error as error:
            sheet.faults[number] = str(error)
    return sheet


def write_sheet(columns: Sequence[str], records: Iterable[Mapping[str, str]]) -> bytes:
    """One header line, then one line per record. No cell can act as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for record in records:
        cells = (_LINE_END.sub(" ", record.get(column, "")) for column in columns)
        writer.writerow(f"'{cell}" if cell.startswith(_FORMULA_STARTS) else cell for cell in cells)
    return text.getvalue().encode()
