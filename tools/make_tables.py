"""Remakes the shipped table of the GPU at hand: `python tools/make_tables.py`.

Fresh rows are kept, so an interrupted run resumes. Delete the table to tune everything again.
"""

import re
import sys

import torch

from autotune import Device
from autotune.commands import tune_table
from autotune.progress import showing_progress
from moe_gemm.backends.registry import auto_precision
from moe_gemm.cli.deployment import block_runners
from moe_gemm.formats.nvfp4 import NVFP4
from moe_gemm.ops.presets import MODELS, Workload
from moe_gemm.settings import SHIPPED_TABLES, read_settings
from moe_gemm.tuning.catalog import MoECatalog
from moe_gemm.tuning.planner import Planner

RANKS = {"deepseek_r1": (4, 8), "qwen3_235b": (4, 8), "kimi_k2": (4, 8), "qwen3_30b": (1,)}
MAX_TOKENS = 16384


def main() -> int:
    """Returns the exit status."""
    device = Device.of(torch.device("cuda", 0))
    # With no variables, so that a pin in the environment cannot get into the keys.
    planner = Planner(read_settings(environ={}), device)
    precision = auto_precision(NVFP4, device.arch, has_input_scales=True)
    workloads = [
        Workload(name, MODELS[name], "DEP", ranks, (MAX_TOKENS,), "bfloat16", precision, False)
        for name, sizes in RANKS.items()
        for ranks in sizes
    ]
    keys = [runner.key for workload in workloads for runner in block_runners(workload, planner)]
    name = re.sub(r"\W+", "_", device.name.lower().removeprefix("nvidia "))
    table, program = SHIPPED_TABLES / f"{name}.csv", "python tools/make_tables.py"
    with showing_progress():
        return tune_table(MoECatalog(), table, keys=keys, program=program)


if __name__ == "__main__":
    sys.exit(main())
