"""Checks a table with no GPU: each row by itself, and all against recorded shapes."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from autotune.catalog import Catalog, ObsoleteKeyError, lookups, rebuild_exactly
from autotune.decision import LEAST_GAIN
from autotune.keys import DEVICE_FIELDS, Device, Key
from autotune.offline.findings import Finding
from autotune.runner import Runner, eligible_tactic
from autotune.tables.csv_text import read_file
from autotune.tables.table_format import FORMAT, Row, parse_table, row_at
from autotune.tuner import Tuner


def _gap(ours: str, theirs: str) -> float:
    """Returns how far apart two cells are, from 0 to 1."""
    if ours.isdecimal() and theirs.isdecimal():
        return abs(int(ours) - int(theirs)) / max(int(ours), int(theirs), 1)
    return 1 - SequenceMatcher(None, ours.lower(), theirs.lower()).ratio()


def _fields_apart(key: Key, other: Key) -> int:
    """Counts the fields that differ. Another device is one difference."""
    return len({"device" if name in DEVICE_FIELDS else name for name in key.differences(other)})


def _with_parts(runner: Runner[Any]) -> Iterator[Key]:
    """Yields the keys that tuning this one may add. Losing tactics' parts have rows too."""
    yield runner.key
    for tactic in runner.eligible:
        for part in runner.parts(tactic):
            yield from _with_parts(part)


class Audit:
    """A table as it was read. Raises `OSError` or `ValueError` if the file is no table."""

    def __init__(self, catalog: Catalog, path: Path) -> None:
        self.catalog, self.path = catalog, path
        self.contents = parse_table(read_file(path))
        if not self.contents.sheet.header:
            line, cause = next(iter(self.contents.faults.items()), (1, "it is empty"))
            raise ValueError(f"{path}, line {line}: not a table: {cause}")
        with warnings.catch_warnings(action="ignore"):  # they are findings here
            self.tuner = Tuner(path)
        self.rows = {self.contents.lines[key.label]: row for key, row in self.contents.rows.items()}

    def runner_at(self, line: int) -> Runner[Any] | None:
        """Returns the line's runner if its key is sound, whatever else is wrong with it."""
        with suppress(ValueError):
            if line in self.contents.keyed:
                key = row_at(self.contents.sheet, line).key
                return rebuild_exactly(self.catalog, key, self.tuner, as_shape=False)
        return None

    def check_rows(self) -> Iterator[Finding]:
        """Yields the faults that a line has whoever looks it up."""
        contents = self.contents
        for line, first in contents.repeats.items():
            same = "another tactic" if line in contents.faults else "the same tactic"
            yield Finding("duplicate", line, f"line {first} has the same key, and {same}")
        for line, cause in contents.faults.items():
            if line not in contents.repeats:
                yield Finding("damaged", line, cause)
        for line in contents.newer:
            yield Finding("later format", line, f"this version reads up to format {FORMAT}")
        for line, row in self.rows.items():
            yield from (Finding(kind, line, text) for kind, text in self._check_row(row))

    def _check_row(self, row: Row) -> Iterator[tuple[str, str]]:
        results, name = row.results, " ".join(row.tactic)
        try:
            runner = rebuild_exactly(self.catalog, row.key, self.tuner, as_shape=False)
        except ObsoleteKeyError as error:
            yield "obsolete", f"only an earlier version looks it up: {error}"
            return
        except ValueError as error:
            yield "bad key", f"no call can hit it: {error}"
            return
        try:
            eligible_tactic(runner, row)
        except LookupError as reason:
            yield "bad tactic", f"{name} cannot run: {reason}"
        if results["build"] != runner.build:
            yield "stale", f"tuned on build {results['build']}, and this is {runner.build}"
        if "default_us" in results and row.speedup is None:
            yield "damaged", f"default_us is {results['default_us']!r}, not a time above zero"
        if row.speedup and row.speedup < 1 - LEAST_GAIN:
            yield (
                "slower",
                f"it says {results['us']} us, and {results['default_us']} for the default",
            )

    def check_devices(self, expected: Collection[Device]) -> Iterator[Finding]:
        """Finds rows for other devices than these, or by default than most rows are for."""
        devices = {line: row.key.device for line, row in self.rows.items()}
        counts = Counter(devices.values())
        expected = expected or [device for device, _ in counts.most_common(1)]
        names = " or ".join(device.describe() for device in expected)
        for device, count in counts.items():
            if device not in expected:
                first = next(line for line in devices if devices[line] == device)
                text = f"it is for {device.describe()}, not {names}"
                text += f", like {count - 1} more" * (count > 1)
                yield Finding("other device", first, text)

    def check_against(self, recorded: Collection[Runner[Any]]) -> tuple[int, list[Finding]]:
        """Returns how many of the shapes hit, with a finding for each miss and each unused row."""
        used = {key for runner in recorded for key in _with_parts(runner)}
        missed = [
            next((r.key for r, c in lookups(self.tuner, runner) if c.source == "default"), None)
            for runner in recorded
        ]
        findings = [self._miss(key, used) for key in dict.fromkeys(missed) if key]
        devices = {runner.device for runner in recorded}
        findings += [
            Finding("unused", line, f"no recorded shape needs it: {row.key.without_device()}")
            for line, row in self.rows.items()
            if row.key not in used and row.key.device in devices
        ]
        return missed.count(None), findings

    def _miss(self, key: Key, used: Collection[Key]) -> Finding:
        if line := self.contents.lines.get(key.label):
            return Finding(
                "miss", line, f"{key}\n    This line has the key, but its tactic cannot run"
            )
        if lines := [line for line, label in self.contents.keyed.items() if label == key.label]:
            return Finding(
                "miss", lines[0], f"{key}\n    This line has the key, but cannot be used"
            )
        if not self.rows:
            return Finding("miss", 0, f"{key}\n    The table has no rows")
        line = self._nearest(key, used)
        theirs = self.rows[line].key
        differences = "; ".join(
            f"{name} is {theirs.fields.get(name, 'blank')} there "
            f"and {key.fields.get(name, 'blank')} in the call"
            for name in key.differences(theirs)
        )
        return Finding("miss", 0, f"{key}\n    The nearest row is line {line}: {differences}")

    def _nearest(self, key: Key, used: Collection[Key]) -> int:
        """Returns the line that was likeliest meant for this key, among the least different."""
        apart = {line: _fields_apart(key, row.key) for line, row in self.rows.items()}
        fewest = min(apart.values())

        def unlikeliness(line: int) -> tuple[bool, bool, float]:
            other = self.rows[line].key
            names = key.differences(other)
            gaps = (_gap(key.fields.get(n, ""), other.fields.get(n, "")) for n in names)
            return other in used, "tokens" in names, sum(gaps)

        return min((line for line in apart if apart[line] == fewest), key=unlikeliness)
