"""Checks a runner's candidates, times those that are right, and makes the winner's row."""

import logging
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from autotune.decision import pick_winner
from autotune.runner import MismatchError, Runner, T, Trial
from autotune.tables.table_format import Row
from autotune.timing import Timer, time_draws, time_on_gpu, time_on_host

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry(Generic[T]):
    """A candidate whose output matched the reference."""

    tactic: T
    trial: Trial
    error: float


class Judge:
    """Runs candidates in the calling process."""

    provenance = ""

    def __init__(self, timer: Timer | None = None) -> None:
        self._timer = timer

    def contenders(self, runner: Runner[T]) -> list[T]:
        """Returns the tactics to try in order of preference, which begins with the default."""
        default = runner.default()
        return [default, *(other for other in runner.search() if other != default)]

    def admit(self, runner: Runner[T], tactic: T) -> Entry[T]:
        """Raises `MismatchError` for a wrong result."""
        trial = runner.trial(tactic)
        return Entry(tactic, trial, trial.check())

    def entries(self, runner: Runner[T], tactics: Iterable[T]) -> list[Entry[T]]:
        """Returns the candidates that are right. Each of the others gets a warning."""
        entries = []
        for tactic in tactics:
            try:
                entries.append(self.admit(runner, tactic))
            except MismatchError as mismatch:
                warnings.warn(
                    f"{tactic} gave a wrong result and is rejected: {mismatch} ({runner.key})",
                    stacklevel=5,
                )
        return entries

    def time(self, runner: Runner[Any], trials: Sequence[Trial], rounds: int) -> list[list[float]]:
        """Returns each trial's samples, in microseconds."""
        timer = self._timer or (time_on_gpu if runner.device.sm_count else time_on_host)
        return time_draws(timer, trials, rounds)

    def pick(self, runner: Runner[T], entries: Sequence[Entry[T]]) -> tuple[Entry[T], float, float]:
        """Returns the winner, its time and the first entry's."""
        if not entries:
            raise MismatchError(f"every tactic failed or gave a wrong result for {runner.key}")
        trials = [entry.trial for entry in entries]
        index, us, first_us = pick_winner(trials, lambda some, n: self.time(runner, some, n))
        return entries[index], us, first_us

    def decide(self, runner: Runner[T]) -> Row:
        """Raises `MismatchError` if no candidate is right."""
        entries = self.entries(runner, self.contenders(runner))
        winner, us, first_us = self.pick(runner, entries)
        tactic, trial = winner.tactic, winner.trial
        log.debug("%s: %s in %.1f us", runner.key, tactic, us)
        results = {
            "backend": tactic.backend,
            "tactic": str(tactic),
            "us": f"{us:.6g}",
            "default_us": f"{first_us:.6g}" if entries[0].tactic == runner.default() else "",
            "error": f"{winner.error:.2g}",
            "tflops": f"{trial.flops / us / 1e6:.1f}" if trial.flops else "",
            "gbps": f"{trial.bytes_moved / us / 1e3:.0f}" if trial.bytes_moved else "",
            "routing": trial.routing,
            "build": runner.build,
            "provenance": self.provenance,
        }
        return Row(runner.key, {name: text for name, text in results.items() if text})
