"""The tables in the wheel are sound, and serve what they are said to."""

import pytest

from autotune import Device
from moe_gemm.cli import main as cli
from moe_gemm.settings import SHIPPED_TABLES, read_settings
from moe_gemm.tuning.planner import Planner
from tests.support.scripted import read_csv, write_csv
from tools.make_tables import DEPLOYMENTS, prune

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
    for deployment in DEPLOYMENTS:
        for runner in deployment.runners(planner.device):
            found = {(choice.source, choice.stale) for choice in planner.lookup(runner)}
            assert found == {("shipped", False)}, runner.key


def test_remaking_keeps_only_fresh_rows_that_tuning_would_make(tmp_path):
    runners = list(DEPLOYMENTS[0].runners(Device("sm_90", CARDS["h200.csv"], 132)))
    table = write_csv(tmp_path / "table.csv", read_csv(SHIPPED_TABLES / "h200.csv"))
    assert prune(table, runners) > 0
    rows = read_csv(table)
    assert {row["local_experts"] for row in rows} == {"64", ""}
    assert sum(row["op"] in ("layer", "linear") for row in rows) == len(runners)
    assert sum(row["op"] == "fc1" for row in rows) > sum(row["op"] == "layer" for row in rows)

    widest = next(row for row in rows if row["op"] == "fc1" and row["tokens"] == "16384")
    assert prune(write_csv(table, [*rows, widest | {"tokens": "1"}]), runners) == 1
    assert read_csv(table) == rows

    dense = [row for row in rows if row["op"] == "linear"]
    prune(write_csv(table, [r if r in dense else r | {"build": "old"} for r in rows]), runners)
    assert [(r["n"], r["tactic"]) for r in read_csv(table)] == [
        (r["n"], r["tactic"]) for r in dense
    ]
