"""Runs a table's rows on their devices, beside the default and a fresh tuning's winner."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from statistics import median
from typing import Any

from autotune.decision import MAX_FINAL_ROUNDS, fewer_for_draws, is_clearly_slower
from autotune.offline.audit import Audit
from autotune.offline.findings import Finding
from autotune.offline.pool import Places, run_jobs
from autotune.offline.tune import by_shape, prepare
from autotune.offline.worker import Setup, WatchedJudge, tactic_name
from autotune.runner import MismatchError, Runner
from autotune.support.progress import Progress
from autotune.tables.table_format import Row
from autotune.tuner import Tuner


@dataclass(frozen=True)
class Race:
    """The samples of `current`, `retuned` and, if it is right, `default`, taken in turns."""

    samples: Mapping[str, list[float]]
    retuned: str
    routing: str

    def loses_to(self, rival: str) -> bool:
        """Returns whether the row's tactic is slower by more than the noise."""
        samples = self.samples
        return rival in samples and is_clearly_slower(samples["current"], samples[rival])

    def __str__(self) -> str:
        return ", ".join(f"{arm} {median(times):.1f} us" for arm, times in self.samples.items())


def _race(runner: Runner[Any], tuner: Tuner, judge: WatchedJudge) -> Race | str:
    """Races a row in a worker. Returns text if the row's tactic failed."""
    tactic = tuner.lookup(runner).tactic
    if failure := judge.failure(runner, tactic):
        return f"{tactic_name(tactic)} {failure}"
    try:
        current = judge.admit(runner, tactic)
    except MismatchError as mismatch:
        return f"{tactic_name(tactic)} does not match the reference: {mismatch}"
    entries = judge.entries(runner, judge.contenders(runner)) or [current]
    retuned, _, _ = judge.pick(runner, entries)
    arms = {"default": entries[0]} if entries[0].tactic == runner.default() else {}
    arms |= {"current": current, "retuned": retuned}
    # Arms with one tactic share their samples, so noise cannot set a tactic against itself.
    trials = {tactic_name(entry.tactic): entry.trial for entry in arms.values()}
    rounds = fewer_for_draws(MAX_FINAL_ROUNDS, current.trial)
    times = dict(zip(trials, judge.time(runner, [*trials.values()], rounds), strict=True))
    samples = {arm: times[tactic_name(entry.tactic)] for arm, entry in arms.items()}
    return Race(samples, tactic_name(retuned.tactic), current.trial.routing)


def _judge(line: int, row: Row, race: Race) -> Iterator[Finding]:
    name, routing = " ".join(row.tactic), row.results.get("routing", race.routing)
    if race.loses_to("default"):
        kind, rival = "slower", "the default"
    elif race.loses_to("retuned"):
        kind, rival = "beatable", race.retuned
    else:
        return
    if routing != race.routing:
        kind = "other routing"
        rival += f" on routing {race.routing!r}, but was tuned on {routing!r}"
    yield Finding(kind, line, f"{name} loses to {rival}: {race}")


def time_rows(audit: Audit, places: Places, timeout: float) -> tuple[int, list[Finding]]:
    """Runs the rows that a call would use. Returns their number, and what that showed."""
    here = (
        audit.runner_at(n) for n, row in audit.rows.items() if row.key.device in places.values()
    )
    runners = by_shape(r for r in here if r and audit.tuner.lookup(r).source != "default")
    if not runners:
        return 0, []
    prepare(audit.catalog, runners)
    findings: list[Finding] = []
    jobs = run_jobs(
        Setup(audit.catalog, audit.path, _race), (r.key for r in runners), places, timeout
    )
    with closing(jobs), Progress("timing", len(runners)) as progress:
        for outcome in jobs:
            line = audit.contents.lines[outcome.key.label]
            result = outcome.failure or outcome.result
            progress.report(f"{outcome.place}: line {line}: {result}", *outcome.notes)
            if isinstance(result, Race):
                findings += _judge(line, audit.rows[line], result)
            else:
                findings.append(Finding("not timed" if outcome.failure else "wrong", line, result))
    return len(runners) - sum(finding.kind == "not timed" for finding in findings), findings
