"""The tables in the wheel are sound, and serve what they are said to."""

import pytest

from autotune import Device
from moe_gemm.cli import main as cli
from moe_gemm.cli.deployment import block_runners
from moe_gemm.ops.presets import MODELS, Workload
from moe_gemm.settings import SHIPPED_TABLES, read_settings
from moe_gemm.tuning.planner import Planner
from tools.make_tables import MAX_TOKENS, RANKS

pytest.importorskip("triton", reason="some rows name its kernels")
CARDS = {"h100_80gb_hbm3.csv": "NVIDIA H100 80GB HBM3", "h200.csv": "NVIDIA H200"}


@pytest.mark.parametrize("name", CARDS)
def test_the_audit_passes(name, capsys):
    # On another card than the table's, that is a warning.
    assert cli.main(["audit", str(SHIPPED_TABLES / name), "--no-timing"]) == 0
    report = capsys.readouterr().out
    assert "; 0 errors" in report and "stale" not in report


@pytest.mark.parametrize("card", CARDS.values())
def test_every_bucket_of_every_model_hits(card):
    planner = Planner(read_settings(), Device("sm_90", card, 132))
    for name, sizes in RANKS.items():
        for ranks in sizes:
            options = "DEP", ranks, (MAX_TOKENS,), "bfloat16", "w4a16", False
            for runner in block_runners(Workload(name, MODELS[name], *options), planner):
                found = {(choice.source, choice.stale) for choice in planner.lookup(runner)}
                assert found == {("shipped", False)}, runner.key
