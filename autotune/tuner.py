"""Finds a runner's tactic in the tables, or tunes it."""

import logging
import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Generic

import torch

from autotune.decision import pick_winner
from autotune.keys import Key
from autotune.runner import MismatchError, Runner, T, Trial
from autotune.state import counts, is_tuning
from autotune.table import Row, open_table
from autotune.timing import Timer, time_on_gpu, time_on_host

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice(Generic[T]):
    """A tactic and where it came from.

    Attributes:
        source: `table`, `cache` or `default`.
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
    """Looks in read-only tables, in their order, and then in the cache, which it also writes.

    The files are read when the tuner is made, and the cache again before a key is tuned.
    """

    def __init__(
        self,
        cache: str | os.PathLike[str],
        tables: Iterable[str | os.PathLike[str]] = (),
        *,
        timer: Timer | None = None,
    ) -> None:
        self._cache = open_table(cache)
        self._sources = [("table", open_table(path)) for path in tables] + [("cache", self._cache)]
        self._timer = timer
        self._too_large: set[Key] = set()

    def lookup(self, runner: Runner[T]) -> Choice[T]:
        """The first fresh row whose tactic is eligible, else the first stale, else the default."""
        eligible = {(tactic.backend, str(tactic)): tactic for tactic in runner.eligible}
        found, notes = [], []
        for source, table in self._sources:
            if (row := table.get(runner.key)) is None:
                continue
            if row.tactic in eligible:
                stale = row.results["build"] != runner.build
                found.append(Choice(eligible[row.tactic], source, str(table.path), stale))
            else:
                named = [t for t in runner.candidates() if (t.backend, str(t)) == row.tactic]
                reason = runner.rejection(named[0]) if named else "this build has no such tactic"
                notes.append(f"{table.path} names {' '.join(row.tactic)}, not used: {reason}")
        best = min(found, key=lambda c: c.stale) if found else Choice(runner.default(), "default")
        return replace(best, notes=tuple(notes))

    def choose(self, runner: Runner[T]) -> Choice[T]:
        """Like `lookup`, but inside `tuning()` a miss or a stale row is tuned first."""
        choice = self.lookup(runner)
        if is_tuning() and choice.needs_tuning and runner.key not in self._too_large:
            self._cache.refresh()
            if self.lookup(runner).needs_tuning:
                self._tune_if_it_fits(runner)
                return self.lookup(runner)
            choice = self.lookup(runner)
        missed = choice.source == "default"
        counts["misses" if missed else "stale_hits" if choice.stale else "hits"] += 1
        return choice

    def other_devices(self, runner: Runner[T]) -> list[str]:
        """Describes the rows that would be hits but for their device. It reads every row."""
        wanted = runner.key.without_device()
        return [
            f"{table.path} has this key for {row.key.fields['device']} "
            f"({row.key.fields['arch']}, {row.key.fields['sm_count']} SMs), not used on this device"
            for _, table in self._sources
            for row in table.rows()
            if row.key != runner.key and row.key.without_device() == wanted
        ]

    def _tune_if_it_fits(self, runner: Runner[T]) -> None:
        try:
            row = self._tune(runner)
        except torch.OutOfMemoryError:
            self._too_large.add(runner.key)
            counts["skipped"] += 1
            warnings.warn(f"out of memory, so not tuned: {runner.key}", stacklevel=3)
        else:
            self._cache.save(row)
            counts["tuned"] += 1

    def _tune(self, runner: Runner[T]) -> Row:
        default = runner.default()
        correct: list[tuple[T, Trial, float]] = []
        for tactic in [default, *(other for other in runner.search() if other != default)]:
            trial = runner.trial(tactic)
            try:
                correct.append((tactic, trial, trial.check()))
            except MismatchError as mismatch:
                warnings.warn(
                    f"{tactic} gave a wrong result and is rejected: {mismatch} ({runner.key})",
                    stacklevel=4,
                )
        if not correct:
            raise MismatchError(f"every tactic gave a wrong result for {runner.key}")

        timer = self._timer or (time_on_gpu if runner.device.sm_count else time_on_host)
        index, us, first_us = pick_winner([trial for _, trial, _ in correct], timer)
        tactic, trial, error = correct[index]
        log.debug("%s: %s in %.1f us", runner.key, tactic, us)
        results = {
            "backend": tactic.backend,
            "tactic": str(tactic),
            "us": f"{us:.6g}",
            "default_us": f"{first_us:.6g}" if correct[0][0] == default else "",
            "error": f"{error:.2g}",
            "tflops": f"{trial.flops / us / 1e6:.1f}" if trial.flops else "",
            "gbps": f"{trial.bytes_moved / us / 1e3:.0f}" if trial.bytes_moved else "",
            "routing": trial.routing,
            "build": runner.build,
        }
        return Row(runner.key, {name: text for name, text in results.items() if text})
