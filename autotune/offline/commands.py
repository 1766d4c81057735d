"""The `tune`, `audit` and `merge` commands, for the ops of any catalog."""

import argparse
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from autotune.catalog import Catalog, recorded_runners
from autotune.keys import Key
from autotune.offline.audit import Audit
from autotune.offline.audit_timing import time_rows
from autotune.offline.findings import ERRORS, WARNINGS, Finding
from autotune.offline.merge import merge
from autotune.offline.pool import Places, visible_places
from autotune.offline.provenance import provenance
from autotune.offline.repair import repair
from autotune.offline.tune import Campaign
from autotune.runner import Runner
from autotune.support.command_line import add_command, run_command
from autotune.support.progress import counted, say
from autotune.tables.table import locked
from autotune.tuner import Tuner

TIMEOUT_S = 120.0
_SHOWN_PER_WARNING = 10


def _check_output(path: Path) -> None:
    """Refuses an output before the run, so that no result is lost and no other file replaced."""
    with locked(path) as file:
        if file.contents.faults and not file.contents.sheet.header:
            cause = next(iter(file.contents.faults.values()))
            raise ValueError(f"{path} exists and is not a table: {cause}")


def tune_table(
    catalog: Catalog,
    table: Path,
    recorded: Sequence[Path] = (),
    keys: Iterable[Key] = (),
    *,
    program: str,
    timeout: float = TIMEOUT_S,
    backends: tuple[str, ...] = (),
) -> int:
    """Tunes the recorded shapes and the keys into a table, and returns the exit status."""
    _check_output(table)
    tuner = Tuner(table)
    runners = recorded_runners(catalog, recorded, tuner)
    runners |= {key: catalog.rebuild(key, tuner) for key in keys}
    if not runners:
        raise ValueError(f"no recorded shape was found in {', '.join(map(str, recorded))}")
    made_by = provenance(program, catalog.versions())
    campaign = Campaign(catalog, table, visible_places(cpu=True), timeout, made_by, backends)
    try:
        return int(campaign.run(runners.values()) > 0)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"Finished rows are in {table}, and the same command resumes.")
        raise


def run_tune(catalog: Catalog, args: argparse.Namespace, more: Iterable[Key] = ()) -> int:
    """Tune recorded shapes into a table. Run it again to resume."""
    options = {"program": args.program, "timeout": args.timeout, "backends": args.backends}
    return tune_table(catalog, args.table, args.recorded, more, **options)


def run_merge(catalog: Catalog, args: argparse.Namespace) -> int:
    """Join tables. Of two rows with one key the fresh one is kept, and then the earlier."""
    count, conflicts = merge(catalog, args.tables, args.table)
    for conflict in conflicts:
        say(str(conflict))
    say(f"{args.table} has {counted(count, 'row')}; {counted(len(conflicts), 'conflict')}")
    return int(args.strict and bool(conflicts))


def _print_findings(path: Path, findings: Collection[Finding]) -> None:
    for kind in (*WARNINGS, *ERRORS):
        alike = sorted((f for f in findings if f.kind == kind), key=lambda finding: finding.line)
        level, shown = ("error", len(alike)) if kind in ERRORS else ("warning", _SHOWN_PER_WARNING)
        for finding in alike[:shown]:
            where = f"{path}, line {finding.line}" if finding.line else path
            say(f"{where}: {level}: {kind}: {finding.text}")
        if alike[shown:]:
            say(f"{path}: {level}: {kind}: {len(alike) - shown} more")


def _check(audit: Audit, recorded: Collection[Runner[Any]], gpus: Places) -> list[Finding]:
    devices = [runner.device for runner in recorded] if recorded else gpus.values()
    findings = [*audit.check_rows(), *audit.check_devices(dict.fromkeys(devices))]
    if recorded:
        hits, more = audit.check_against(recorded)
        # Rounded down, so that 100% means all.
        say(f"Hit rate: {hits} of {len(recorded)} recorded shapes ({100 * hits // len(recorded)}%)")
        findings += more
    return findings


def _report(audit: Audit, findings: Collection[Finding]) -> None:
    _print_findings(audit.path, findings)
    devices = Counter(row.key.device for row in audit.rows.values())
    rows = " and ".join(f"{counted(n, 'row')} for {card.describe()}" for card, n in devices.items())
    errors = sum(finding.is_error for finding in findings)
    totals = f"{counted(errors, 'error')}, {counted(len(findings) - errors, 'warning')}"
    say(f"{audit.path}: {rows or 'no rows'}; {totals}")


def _time(audit: Audit, places: Places, args: argparse.Namespace) -> list[Finding]:
    timed, findings = time_rows(audit, places, args.timeout)
    if args.timing and not (timed or findings):
        here = " or ".join(dict.fromkeys(device.describe() for device in places.values()))
        raise ValueError(f"--timing was given, but no usable row of {audit.path} is for {here}")
    say(f"Checked against the reference and timed: {timed} of {len(audit.rows)} rows")
    return findings


def run_audit(catalog: Catalog, args: argparse.Namespace) -> int:
    """Check a table. The exit status is 1 if it has errors."""
    audit, gpus = Audit(catalog, args.table), visible_places(cpu=False)
    places = {} if args.timing is False else visible_places(cpu=bool(args.timing))
    recorded = recorded_runners(catalog, args.against, audit.tuner).values()
    if args.against and not recorded:
        raise ValueError(
            f"--against found no recorded shape in {', '.join(map(str, args.against))}"
        )
    findings = [*_check(audit, recorded, gpus), *_time(audit, places, args)]
    _report(audit, findings)
    failed = 0
    if args.fix:
        made_by = provenance(args.program, catalog.versions())
        campaign = Campaign(catalog, args.table, places, args.timeout, made_by)
        failed = repair(audit, findings, campaign)
        say("After the fix:")
        audit = Audit(catalog, args.table)
        untouched = [f for f in findings if f.kind in ("not timed", "other routing")]
        findings = _check(audit, recorded, gpus)
        _report(audit, findings)
        findings += untouched
    return int(failed > 0 or any(finding.is_error or args.strict for finding in findings))


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above zero, got {text!r}")


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


def _add_timeout(parser: argparse.ArgumentParser) -> None:
    limit = f"after which a candidate counts as hung (default: {TIMEOUT_S:g})"
    parser.add_argument("--timeout", type=_seconds, default=TIMEOUT_S, metavar="S", help=limit)


def _add_output(parser: argparse.ArgumentParser, default: str = "") -> None:
    text = "its other rows are kept" + f" (default: {default})" * bool(default)
    parser.add_argument("-o", "--output", dest="table", type=Path, required=not default, help=text)


def add_tune(subparsers: Any, catalog: Catalog, default_table: str = "") -> argparse.ArgumentParser:
    """Adds `tune`. A caller that describes a default table must set `args.table` itself."""
    parser = add_command(subparsers, "tune", partial(run_tune, catalog), run_tune.__doc__)
    _add_timeout(parser)
    parser.add_argument(
        "recorded",
        nargs="*" if default_table else "+",
        type=Path,
        metavar="RECORDED",
        help="recorded files, folders of them, or tables",
    )
    _add_output(parser, default_table)
    text = "only these, separated by commas, compete with the default"
    parser.add_argument("--backends", type=_names, default=(), metavar="NAMES", help=text)
    return parser


def add_audit(subparsers: Any, catalog: Catalog) -> None:
    """Adds `audit` to a command line."""
    parser = add_command(subparsers, "audit", partial(run_audit, catalog), run_audit.__doc__)
    _add_timeout(parser)
    parser.add_argument("table", type=Path, metavar="TABLE")
    parser.add_argument(
        "--against",
        nargs="+",
        action="extend",
        default=[],
        type=Path,
        metavar="RECORDED",
        help="recorded files or folders, whose shapes must all hit",
    )
    parser.add_argument(
        "--timing",
        action=argparse.BooleanOptionalAction,
        help="run the rows, the CPU's too, or none (default: those of the GPUs at hand)",
    )
    parser.add_argument("--fix", action="store_true", help="retune or drop faulty rows")
    parser.add_argument("--strict", action="store_true", help="warnings fail the audit too")


def add_merge(subparsers: Any, catalog: Catalog) -> None:
    """Adds `merge` to a command line."""
    parser = add_command(subparsers, "merge", partial(run_merge, catalog), run_merge.__doc__)
    parser.add_argument("tables", nargs="+", type=Path, metavar="TABLE")
    _add_output(parser)
    parser.add_argument("--strict", action="store_true", help="exit with 1 if there are conflicts")


def main(catalog: Catalog, argv: Sequence[str] | None = None) -> int:
    """Runs `tune`, `audit` or `merge` for a catalog, and returns the exit status."""
    parser = argparse.ArgumentParser()
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for add in (add_tune, add_audit, add_merge):
        add(subparsers, catalog)
    return run_command(parser, argv)
