"""A number past its limit is refused at once, by a message that gives the limit."""

import pytest

from bench_moe import cli as bench
from moe_gemm.cli import main as cli
from moe_gemm.ops.moe import MAX_ROUTES, MAX_SIZE
from moe_gemm.tuning.expert_counts import read_batches
from tests.support.cases import ROOT
from tests.support.scripted import read_csv, write_csv

HUGE = "1" + "0" * 400
WORKLOAD_COMMANDS = ("explain", "compile", "tune", "bench_moe")


def refusal(capsys, command, *flags):
    try:
        status = bench.main(flags) if command == "bench_moe" else cli.main([command, *flags])
    except SystemExit as stop:
        status = stop.code
    assert status == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert len(message) < 300
    return message


@pytest.mark.parametrize("command", WORKLOAD_COMMANDS)
@pytest.mark.parametrize(
    ("flag", "value", "limit"),
    [
        ("--num_tokens", HUGE, MAX_SIZE),
        ("--num_tokens", HUGE * 20, MAX_SIZE),
        ("--num_tokens", MAX_ROUTES // 8 + 1, MAX_ROUTES // 8),
        ("--hidden_size", MAX_SIZE + 1, MAX_SIZE),
        ("--num_experts", HUGE, MAX_SIZE),
        ("--world_size", 4097, 4096),
    ],
    ids=lambda value: str(value)[:14],
)
def test_a_workloads_number(capsys, command, flag, value, limit):
    message = refusal(capsys, command, "--model", "deepseek_r1", flag, str(value))
    assert flag in message and str(limit) in message


@pytest.mark.parametrize("flag", ["--iters", "--seed", "--peer_timeout"])
def test_a_measurements_number(capsys, flag):
    assert "expected a whole number from" in refusal(capsys, "bench_moe", flag, HUGE)


def test_the_ranks_of_a_checkpoint(capsys):
    assert "to 4096" in refusal(capsys, "check", ".", "--ep_size", "1000000000")


@pytest.mark.filterwarnings("ignore:.*damaged lines")
@pytest.mark.parametrize("command", ["tune", "compile"])
@pytest.mark.parametrize("column", ["tokens", "hidden", "sm_count"])
def test_a_number_in_a_recorded_shape(capsys, tmp_path, command, column):
    layer = next(r for r in read_csv(ROOT / "tests/samples/0.1.0/h100.csv") if r["op"] == "layer")
    for value in [HUGE] + [1 << 40] * (column != "sm_count"):
        shapes = write_csv(tmp_path / "shapes.csv", [{**layer, column: value}])
        assert cli.main([command, str(shapes)]) == 2
        message = capsys.readouterr().err
        assert column in message and "at most" in message


def test_a_number_in_recorded_counts(tmp_path):
    cells = {"format": 1, "num_experts": 1, "top_k": 1, "tokens": HUGE, "expert_0": HUGE}
    with pytest.raises(ValueError, match="401 digits"):
        read_batches(write_csv(tmp_path / "counts.csv", [cells]))
