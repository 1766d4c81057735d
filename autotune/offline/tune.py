"""Tunes a list of shapes into a table, in workers, and says how it goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from autotune.catalog import Catalog, lookups
from autotune.judge import Judge
from autotune.keys import Key
from autotune.offline.pool import JobOutcome, Places, run_jobs
from autotune.offline.worker import GaveUpError, Setup
from autotune.runner import Runner
from autotune.state import tuning
from autotune.support.progress import Progress, counted, say
from autotune.tables.table import open_table
from autotune.tables.table_format import Row
from autotune.tuner import Tuner


def _tune(runner: Runner[Any], tuner: Tuner, judge: Judge) -> None:
    """Tunes in a worker. A shape's rows are saved when it is done, so a run can be resumed."""
    with tuning():
        choice = tuner.choose(runner)
    if choice.needs_tuning:
        raise GaveUpError(tuner.why_skipped(runner) or "its winner is not eligible")
    for part in runner.parts(choice.tactic):
        _tune(part, tuner, judge)


def prepare(catalog: Catalog, runners: Sequence[Runner[Any]]) -> None:
    """Prepares the trials. A candidate that does not compile is left for its trial to name."""
    try:
        catalog.prepare(runners)
    except RuntimeError as error:
        say(f"warning: not every candidate could be prepared: {error}")


def by_shape(runners: Iterable[Runner[Any]]) -> list[Runner[Any]]:
    """Sorts like shapes together, so that a worker can keep its weights from one to the next."""
    return sorted(runners, key=lambda r: (_shape(r.key), r.tokens))


def _shape(key: Key) -> list[tuple[str, str]]:
    return [(name, text) for name, text in key.fields.items() if name not in ("op", "tokens")]


def _summary(rows: Collection[Row]) -> list[str]:
    wins = Counter(row.results["backend"] for row in rows)
    lines = [f"Wins: {', '.join(f'{backend} {count}' for backend, count in wins.most_common())}"]
    speedups = defaultdict(list)
    for row in rows:
        if row.speedup:
            speedups[row.key.fields["op"]].append(row.speedup)
    return lines + [
        f"Gain over the default, {op}: {geometric_mean(gains):.3f}x in the geometric mean of "
        f"{counted(len(gains), 'row')}, {max(gains):.3f}x at best"
        for op, gains in speedups.items()
    ]


@dataclass(frozen=True)
class Campaign:
    """Where and how shapes are tuned."""

    catalog: Catalog
    table: Path
    places: Places
    timeout: float
    provenance: str
    backends: tuple[str, ...] = ()

    def run(self, runners: Collection[Runner[Any]]) -> int:
        """Returns how many shapes failed. Those that the table already serves are left alone."""
        tuner, started = Tuner(self.table), time.monotonic()
        wanted = self._with_backends(self._of_these_devices(runners))
        pending = [runner for runner in wanted if _needs_tuning(tuner, runner)]
        shapes = counted(len(wanted), "shape")
        say(f"{shapes}, of which {self.table} has {len(wanted) - len(pending)}")
        if not pending:
            return 0
        failures = self._tune_all(tuner, pending)
        table = open_table(self.table)
        served = (table.get(part.key) for runner in pending for part, _ in lookups(tuner, runner))
        rows = {row.key: row for row in served if row}
        left = [runner for runner in pending if _needs_tuning(tuner, runner)]
        seconds = time.monotonic() - started
        say(f"Tuned {len(pending) - len(left)} of {len(pending)} shapes in {seconds:.0f} s")
        for line in _summary(rows.values()) if rows else ():
            say(line)
        for runner in left:
            cause = failures.get(runner.key, "it is a part of a shape that failed")
            say(f"Not tuned: {runner.key}: {cause}")
        return len(left)

    def _of_these_devices(self, runners: Collection[Runner[Any]]) -> list[Runner[Any]]:
        here = dict.fromkeys(self.places.values())
        absent = Counter(runner.device for runner in runners if runner.device not in here)
        if runners and absent.total() == len(runners):
            raise ValueError(
                f"the shapes are for {' and '.join(device.describe() for device in absent)}, "
                f"and this machine has {' and '.join(device.describe() for device in here)}"
            )
        for device, count in absent.items():
            say(f"Left out: {counted(count, 'shape')} for {device.describe()}, which is not here")
        return [runner for runner in runners if runner.device in here]

    def _with_backends(self, runners: list[Runner[Any]]) -> list[Runner[Any]]:
        if not (self.backends and runners):
            return runners
        offered = sorted({tactic.backend for runner in runners for tactic in runner.candidates()})
        if unknown := [name for name in self.backends if name not in offered]:
            raise ValueError(f"--backends must be some of {','.join(offered)}, got {unknown[0]!r}")
        kept = [r for r in runners if any(t.backend in self.backends for t in r.eligible)]
        if not kept:
            first = next(
                (r, t) for r in runners for t in r.candidates() if t.backend in self.backends
            )
            raise ValueError(
                f"--backends leaves no eligible tactic: {first[0].rejection(first[1])}"
            )
        if len(kept) < len(runners):
            shapes = counted(len(runners) - len(kept), "shape")
            say(f"Left out: {shapes} for which --backends leaves no tactic")
        return kept

    def _tune_all(self, tuner: Tuner, pending: list[Runner[Any]]) -> dict[Key, str]:
        shares = _group_with_parts(tuner, by_shape(pending))
        prepare(self.catalog, [runner for runner in pending if runner.key in shares])
        setup = Setup(self.catalog, self.table, _tune, self.backends, self.provenance)
        outcomes, failures = run_jobs(setup, shares, self.places, self.timeout), {}
        with closing(outcomes), Progress("tuning", len(pending)) as progress:
            for outcome in outcomes:
                failures[outcome.key] = outcome.failure or "its row could not be saved"
                progress.report(self._describe(outcome), *outcome.notes, steps=shares[outcome.key])
        return failures

    def _describe(self, outcome: JobOutcome) -> str:
        row = open_table(self.table).get(outcome.key)
        if outcome.failure or row is None:
            return f"{outcome.place}: not tuned: {outcome.key.without_device()}"
        gain = f", {row.speedup:.3f}x the default's speed" if row.speedup else ""
        result = f"{' '.join(row.tactic)} in {float(row.results['us']):.1f} us{gain}"
        return f"{outcome.place}: {result}: {outcome.key.without_device()}"


def _group_with_parts(tuner: Tuner, runners: Sequence[Runner[Any]]) -> Counter[Key]:
    """Returns the keys that need a job, each with how many of the runners that job tunes.

    A part is tuned along with its whole, so no second device needs to take it.
    """
    parts = {r.key: [part.key for part, _ in lookups(tuner, r)][1:] for r in runners}
    covered = {key for keys in parts.values() for key in keys}
    wholes = [key for key in parts if key not in covered]
    whole_of = {part: whole for whole in reversed(wholes) for part in parts[whole]}
    return Counter([*wholes, *(whole_of[key] for key in parts if key in covered)])


def _needs_tuning(tuner: Tuner, runner: Runner[Any]) -> bool:
    return any(choice.needs_tuning for _, choice in lookups(tuner, runner))
