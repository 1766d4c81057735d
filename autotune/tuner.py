"""Finds a runner's tactic in the tables, or tunes it."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic

from autotune.judge import Judge
from autotune.keys import Key
from autotune.runner import Runner, T, eligible_tactic
from autotune.state import counts, is_tuning
from autotune.support.memory import memory_shortage
from autotune.tables import recorder
from autotune.tables.table import open_table
from autotune.timing import Timer


@dataclass(frozen=True)
class Choice(Generic[T]):
    """A tactic and where it came from.

    Attributes:
        source: `table`, `cache`, `shipped` or `default`.
        path: The file that holds the row.
        stale: Whether the row was measured with another revision of the kernels.
        notes: Why rows with this key were passed over.
    """

    tactic: T
    source: str
    path: str | None = None
    stale: bool = False
    notes: tuple[str, ...] = ()

    @property
    def needs_tuning(self) -> bool:
        """Whether `tuning()` would time it."""
        return self.stale or self.source == "default"


class Tuner:
    """Looks in `tables`, in their order, then in the cache, and then in `shipped`.

    The files are read when the tuner is made, and the cache again before a key is tuned.

    Args:
        cache: The only table that is written.
        tables: The user's.
        shipped: Those that come with the op.
        record_dir: A folder where `choose` records each key that misses.
        timer: In place of graph replay on a GPU, and of the wall clock on a CPU.
    """

    def __init__(
        self,
        cache: str | os.PathLike[str],
        tables: Iterable[str | os.PathLike[str]] = (),
        *,
        shipped: Iterable[str | os.PathLike[str]] = (),
        record_dir: str | os.PathLike[str] | None = None,
        timer: Timer | None = None,
    ) -> None:
        self._cache = open_table(cache)
        self._sources = [
            *(("table", open_table(path)) for path in tables),
            ("cache", self._cache),
            *(("shipped", open_table(path)) for path in shipped),
        ]
        self._record_dir = None if record_dir is None else Path(record_dir).absolute()
        self._judge = Judge(timer)
        self._too_large: dict[Key, str] = {}

    def lookup(self, runner: Runner[T]) -> Choice[T]:
        """Takes the first fresh row that is eligible, else the first stale, else the default."""
        found, notes = [], []
        for source, table in self._sources:
            if (row := table.get(runner.key)) is None:
                continue
            try:
                tactic = eligible_tactic(runner, row)
            except LookupError as reason:
                notes.append(f"{table.path} names {' '.join(row.tactic)}, not used: {reason}")
            else:
                stale = row.results["build"] != runner.build
                found.append(Choice(tactic, source, str(table.path), stale))
        best = min(found, key=lambda c: c.stale) if found else Choice(runner.default(), "default")
        return replace(best, notes=tuple(notes))

    def choose(self, runner: Runner[T]) -> Choice[T]:
        """Looks the runner up. Inside `tuning()`, a miss or a stale row is tuned first."""
        choice = self.lookup(runner)
        if is_tuning() and choice.needs_tuning and runner.key not in self._too_large:
            self._cache.refresh()
            if self.lookup(runner).needs_tuning:
                self._tune_if_it_fits(runner)
                return self.lookup(runner)
            choice = self.lookup(runner)
        missed = choice.source == "default"
        counts["misses" if missed else "stale_hits" if choice.stale else "hits"] += 1
        if missed and self._record_dir:
            recorder.record_shape(self._record_dir, runner.key)
        if recorder.waiting:
            recorder.retry()
        return choice

    def other_devices(self, runner: Runner[T]) -> list[str]:
        """Describes the rows that would be hits but for their device."""
        return [
            f"{table.path} has this key for {row.key.device.describe()}, not used on this device"
            for _, table in self._sources
            for row in table.rows_like(runner.key)
        ]

    def why_skipped(self, runner: Runner[T]) -> str | None:
        """Says which memory ran out, if that is why a key was not tuned."""
        return self._too_large.get(runner.key)

    def _tune_if_it_fits(self, runner: Runner[T]) -> None:
        try:
            row = self._judge.decide(runner)
        except (RuntimeError, MemoryError, OSError) as error:
            if not (shortage := memory_shortage(error)):
                raise
            self._too_large[runner.key] = shortage
            counts["skipped"] += 1
            warnings.warn(f"{shortage}, so not tuned: {runner.key}", stacklevel=3)
        else:
            self._cache.save(row)
            counts["tuned"] += 1
