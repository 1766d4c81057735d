"""Remakes the shipped table of the GPU at hand: `python tools/make_tables.py`.

Fresh rows are kept, so an interrupted run resumes. Delete the table to tune everything again.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from autotune import Device, Key, Runner, Tuner
from autotune.offline.commands import tune_table
from autotune.support.progress import counted, say, showing_progress
from autotune.tables.table import locked
from moe_gemm.backends.registry import auto_precision
from moe_gemm.cli.deployment import block_runners, layer_runners
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.presets import MODELS, Workload
from moe_gemm.settings import SHIPPED_TABLES, read_settings
from moe_gemm.tuning.catalog import MoECatalog
from moe_gemm.tuning.planner import Planner

MAX_TOKENS = 16384
MAX_DISPATCHED_TOKENS = 256
"""For each rank, with a low-latency dispatcher. Every expert has room for those of all ranks."""


class Deployment(NamedTuple):
    """A preset, as it is served. DEP's rows also serve TEP, and TTP's also serve DTP.

    With `expert_major`, it also has the rows for a dispatcher that sends tokens sorted by expert.
    """

    model: str
    weights: str
    parallel_mode: str
    ranks: int
    expert_major: bool = False

    def runners(self, device: Device) -> Iterator[Runner[Any]]:
        """All that its block looks up, in the precision that a user gets by default."""
        precision = auto_precision(FORMATS[self.weights], device.arch, has_input_scales=True)
        workload = Workload(
            self.model,
            MODELS[self.model],
            self.parallel_mode,
            self.ranks,
            (MAX_TOKENS,),
            "bfloat16",
            precision,
            deterministic=False,
            weights=self.weights,
        )
        # With no variables, so that a pin in the environment cannot get into the keys.
        planner = Planner(read_settings(environ={}), device)
        yield from block_runners(workload, planner)
        if self.expert_major:
            model = replace(workload.model, top_k=1)
            rows = model.num_experts * MAX_DISPATCHED_TOKENS
            yield from layer_runners(replace(workload, model=model, token_counts=(rows,)), planner)


DEPLOYMENTS = (
    Deployment("deepseek_r1", "nvfp4", "DEP", 4, expert_major=True),
    Deployment("deepseek_r1", "nvfp4", "DEP", 8, expert_major=True),
    Deployment("qwen3_235b", "nvfp4", "DEP", 4),
    Deployment("qwen3_235b", "nvfp4", "DEP", 8),
    Deployment("kimi_k2", "nvfp4", "DEP", 4),
    Deployment("kimi_k2", "nvfp4", "DEP", 8),
    Deployment("qwen3_30b", "nvfp4", "DEP", 1),
    Deployment("deepseek_r1", "nvfp4", "TTP", 8),
    Deployment("qwen3_235b", "nvfp4", "TTP", 4),
    Deployment("deepseek_r1", "fp8", "TTP", 8),
    Deployment("deepseek_r1", "fp8", "DEP", 8, expert_major=True),
    Deployment("gpt_oss_120b", "mxfp4", "DEP", 1),
)


def _fresh_keys(tuner: Tuner, runner: Runner[Any]) -> Iterator[Key]:
    choice = tuner.lookup(runner)
    if not choice.needs_tuning:
        yield runner.key
    for tactic in {choice.tactic, *runner.search()}:
        for part in runner.parts(tactic):
            yield from _fresh_keys(tuner, part)


def prune(table: Path, runners: Iterable[Runner[Any]]) -> int:
    """Drops the rows that are stale or that tuning these would not make, and counts them.

    Tuning alone would leave the rows of a layout that is no longer searched.
    """
    tuner = Tuner(table)
    kept = {key for runner in runners for key in _fresh_keys(tuner, runner)}
    with locked(table) as file:
        rows = file.contents.rows
        dropped = rows.keys() - kept
        for key in dropped:
            del rows[key]
        if dropped:
            file.write()
    return len(dropped)


def main() -> int:
    """Returns the exit status."""
    device = Device.of(torch.device("cuda", 0))
    runners = [runner for deployment in DEPLOYMENTS for runner in deployment.runners(device)]
    name = re.sub(r"\W+", "_", device.name.lower().removeprefix("nvidia "))
    table, program = SHIPPED_TABLES / f"{name}.csv", "python tools/make_tables.py"
    say(f"Dropped {counted(prune(table, runners), 'row')} from {table}")
    with showing_progress():
        return tune_table(MoECatalog(), table, keys=[r.key for r in runners], program=program)


if __name__ == "__main__":
    sys.exit(main())
