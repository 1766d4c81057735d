"""Draws a run's chart, if matplotlib is installed."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from bench_moe.peers import PEERS
from bench_moe.results import Run
from bench_moe.tables import by_arm


def plotting() -> ModuleType:
    """Returns `bench_moe.plot`. Raises `ValueError` if matplotlib is missing."""
    try:
        return importlib.import_module("bench_moe.plot")
    except ImportError as error:
        raise ValueError("a chart needs matplotlib: pip install matplotlib") from error


def draw_runs(runs: Mapping[str, Run], path: Path) -> None:
    """Draws every arm of every run. If there are several runs, the lines bear their names."""
    series = {
        f"{name}: " * (len(runs) > 1) + (arm if arm in PEERS else f"moe-gemm, {arm}"): results
        for name, run in runs.items()
        for arm, results in by_arm(run.results).items()
    }
    if series:
        plotting().draw(series, "\n".join(dict.fromkeys(r.title for r in runs.values())), path)
