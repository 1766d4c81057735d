"""Joins tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.catalog import Catalog, rebuild_exactly
from autotune.keys import Key
from autotune.runner import eligible_tactic
from autotune.support.files import real_path
from autotune.tables.csv_text import describe_faults, read_file
from autotune.tables.table import locked
from autotune.tables.table_format import Row, TableContents, parse_table
from autotune.tuner import Tuner


@dataclass(frozen=True)
class Sourced:
    """A row, and where it stands."""

    row: Row
    path: Path
    line: int

    def __str__(self) -> str:
        tactic, results = " ".join(self.row.tactic), self.row.results
        return f"{self.path}, line {self.line} ({tactic}, {results['us']} us, {results['build']})"


@dataclass(frozen=True)
class Conflict:
    """Two tactics for one key."""

    kept: Sourced
    dropped: Sourced

    def __str__(self) -> str:
        return f"conflict: {self.kept.row.key}\n    kept    {self.kept}\n    dropped {self.dropped}"


def _whole(path: Path, contents: TableContents) -> TableContents:
    if contents.faults:
        raise ValueError(f"{describe_faults(path, contents.faults)}\nNothing was written.")
    return contents


def _rank(catalog: Catalog, tuner: Tuner, row: Row) -> int:
    """Ranks a row as a lookup does: fresh, then stale, then unusable."""
    try:
        runner = rebuild_exactly(catalog, row.key, tuner, as_shape=False)
        eligible_tactic(runner, row)
    except (ValueError, LookupError):
        return 2
    return row.results["build"] != runner.build


def merge(catalog: Catalog, paths: Sequence[Path], output: Path) -> tuple[int, list[Conflict]]:
    """Returns the number of rows and the conflicts. What the output holds is the last source."""
    sources = {
        real_path(path): (path, _whole(path, parse_table(read_file(path)))) for path in paths
    }
    with locked(output) as file:
        sources.setdefault(real_path(output), (output, _whole(output, file.contents)))
        tuner = Tuner(output)
        best: dict[Key, Sourced] = {}
        conflicts = []
        for path, contents in sources.values():
            for key, row in contents.rows.items():
                new = Sourced(row, path, contents.lines[key.label])
                if (old := best.setdefault(key, new)) is new or old.row == row:
                    continue
                kept, dropped = sorted((old, new), key=lambda s: _rank(catalog, tuner, s.row))
                best[key] = Sourced(kept.row.with_notes_of(dropped.row), kept.path, kept.line)
                if kept.row.tactic != dropped.row.tactic:
                    conflicts.append(Conflict(kept, dropped))
        newer = {frozenset(r.items()): r for _, c in sources.values() for r in c.newer.values()}
        if not (best or newer):
            raise ValueError(f"no row was found in {', '.join(map(str, paths))}")
        file.contents.rows.update({key: sourced.row for key, sourced in best.items()})
        file.contents.newer = dict(enumerate(newer.values()))
        file.write()
    return len(best) + len(newer), conflicts
