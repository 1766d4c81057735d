"""`bench_moe --show`: prints a saved run again, or compares several."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bench_moe.charts import draw_runs
from bench_moe.results import Run, not_results, read_run
from bench_moe.tables import arms_side_by_side, by_arm, describe_run, side_by_side, times_of


def version_line(run: Run) -> str:
    """Lists the versions that the run's times depend on."""
    versions = (run.environment["versions"] | run.environment.get("peer_versions", {})).items()
    return ", ".join(f"{name} {version}" for name, version in versions if version)


def gaps(run: Run) -> list[str]:
    """Says why each missing cell or peer is missing."""
    absent = [f"left out: {name}: {reason}" for name, reason in run.left_out.items()]
    return [*run.failure_lines(of_peers=False), *run.failure_lines(of_peers=True), *absent]


def _in_full(run: Run) -> Iterator[str]:
    yield "\n".join([run.title, version_line(run), *run.environment["notes"]])
    yield describe_run(run)
    if len(by_arm(run.results)) > 1:
        yield arms_side_by_side(run)
    yield "\n".join(gaps(run))


def _compared(runs: Mapping[str, Run]) -> Iterator[str]:
    first = next(iter(runs.values())).workload
    for name, run in runs.items():
        lines = [run.title, version_line(run), *gaps(run)]
        shared = (field for field in first if field in run.workload)
        if others := [field for field in shared if run.workload[field] != first[field]]:
            lines.append(f"Its workload differs from the first run's in {', '.join(others)}.")
        yield f"{name}: " + "\n    ".join(lines)
    arms = {name: by_arm(run.results) for name, run in runs.items()}
    for arm in dict.fromkeys(arm for own in arms.values() for arm in own):
        series = {name: times_of(own[arm]) for name, own in arms.items() if arm in own}
        yield f"{arm}, in microseconds:\n{side_by_side(series)}"


def show(paths: Sequence[Path], chart: Path | None) -> int:
    """Returns the exit status. It measures nothing, and needs no GPU."""
    runs = {str(path): read_run(path) for path in paths}
    for name, run in runs.items():
        try:
            parts = list(_in_full(run))
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
            raise not_results(Path(name), error) from error
    print("\n\n".join(filter(None, _compared(runs) if len(runs) > 1 else parts)))
    if chart:
        draw_runs(runs, chart)
    return 0
