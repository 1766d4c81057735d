"""Drops a table's faulty rows, and tunes their keys again where the device is at hand."""

from collections.abc import Collection

from autotune.offline.audit import Audit
from autotune.offline.findings import FIXABLE, Finding
from autotune.offline.tune import Campaign
from autotune.support.progress import counted, say
from autotune.tables.table import locked


def _drop(audit: Audit, lines: Collection[int]) -> None:
    with locked(audit.path) as file:
        copy = file.keep_copy("before-fix")
        rows = file.contents.rows
        for row in (audit.rows[line] for line in lines if line in audit.rows):
            if rows.get(row.key) == row:  # or another process has retuned it since
                del rows[row.key]
        file.write()
    say(f"Dropped {counted(len(lines), 'line')}. The table as it was is kept in {copy}")


def repair(audit: Audit, findings: Collection[Finding], campaign: Campaign) -> int:
    """Drops faulty rows, and retunes them and stale ones. Returns how many keys failed."""
    faulty = {finding.line for finding in findings if finding.kind in FIXABLE}
    stale = {finding.line for finding in findings if finding.kind == "stale"}
    runners = filter(None, map(audit.runner_at, sorted(faulty | stale)))
    here = {runner.key: runner for runner in runners if runner.device in campaign.places.values()}
    if faulty:
        _drop(audit, faulty)
    if not here:
        return 0
    failed = campaign.run(here.values())
    with locked(audit.path) as file:
        rows = file.contents.rows
        for key in here.keys() & rows.keys():
            rows[key] = rows[key].with_notes_of(audit.contents.rows.get(key))
        file.write()
    return failed
