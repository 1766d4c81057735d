"""Files that earlier builds wrote. They are never regenerated: every later build must read them."""

from pathlib import Path

from moe_gemm.cli import main as cli
from moe_gemm.tuning.expert_counts import ExpertCounts

LOOP = Path(__file__).parent / "samples" / "loop"


def test_a_stored_table_serves_its_recorded_shapes(capsys):
    table, recorded = str(LOOP / "format2.csv"), str(LOOP / "recorded")
    assert cli.main(["audit", table, "--against", recorded, "--no-timing"]) == 0
    assert "12 of 12 recorded shapes (100%)" in capsys.readouterr().out


def test_stored_expert_counts_are_read():
    batch = ExpertCounts([LOOP / "recorded"]).typical(num_experts=8, top_k=2, tokens=20)
    assert (batch.tokens, sum(batch.counts)) == (20, 40)
