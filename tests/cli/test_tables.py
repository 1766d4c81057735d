"""The commands on real tables of our own ops."""

import pytest

from autotune.tables.table_format import RESULT_COLUMNS
from moe_gemm.backends.cutedsl.kernels.route_spec import RouteSpec
from moe_gemm.cli import main as cli
from moe_gemm.jit.cache import KernelCache
from moe_gemm.settings import SHIPPED_TABLES
from tests.support.scripted import read_csv, write_csv

RESULTS = (*RESULT_COLUMNS, "provenance")


@pytest.fixture
def rows():
    """What DeepSeek-R1 at DEP4 has for 4 tokens on an H100, with its router."""
    return [
        row
        for row in read_csv(SHIPPED_TABLES / "h100_80gb_hbm3.csv")
        if row["tokens"] == "4"
        and (
            (row["num_experts"], row["local_experts"], row["top_k"]) == ("256", "64", "8")
            or (row["n"], row["k"]) == ("256", "7168")
        )
    ]


@pytest.fixture
def audit(rows, tmp_path, capsys):
    shapes = [
        {name: text for name, text in row.items() if name not in RESULTS} | {"format": 1}
        for row in rows
        if row["op"] in ("layer", "linear")
    ]
    against = ["--against", str(write_csv(tmp_path / "recorded.csv", shapes))]

    def run():
        table = write_csv(tmp_path / "table.csv", rows)
        return cli.main(["audit", str(table), *against, "--no-timing"]), capsys.readouterr().out

    return run


def test_sound_rows_pass(audit):
    status, out = audit()
    assert (status, "2 of 2 recorded shapes (100%)" in out) == (0, True)
    assert out.endswith("0 errors, 0 warnings\n")


@pytest.mark.parametrize(
    ("op", "change", "finding"),
    [
        ("linear", {"n": 192}, "line {}: n is 192 there and 256 in the call"),
        ("layer", {"intermediate": 1984}, "line {}: intermediate is 1984 there and 2048 in"),
        ("layer", {"hidden": 7104}, "line {}: hidden is 7104 there and 7168 in the call"),
        ("linear", {"us": 0}, "line {}: error: damaged: us is '0'"),
        ("layer", {"us": 0}, "line {}: error: damaged: us is '0'"),
        ("linear", {"us": 9999}, "line {}: error: slower"),
        ("layer", {"us": 9999}, "line {}: error: slower"),
        (
            "layer",
            {"device": "NVIDIA H200"},
            "line {}: warning: other device: it is for NVIDIA H200",
        ),
        ("layer", {"tactic": "t7_c1"}, "line {}: error: bad tactic"),
    ],
)
def test_a_planted_fault_is_found(audit, rows, op, change, finding):
    index = next(index for index, row in enumerate(rows) if row["op"] == op)
    rows[index] |= change
    status, out = audit()
    assert status == 1
    assert finding.format(index + 2) in out


def test_a_duplicate_key_is_found(audit, rows):
    rows.append(rows[0])
    status, out = audit()
    assert (status, "error: duplicate: line 2 has the same key" in out) == (1, True)


def test_compiling_a_table_covers_its_rows_and_its_routers_kernel(rows, tmp_path, monkeypatch):
    specs = []
    monkeypatch.setattr(KernelCache, "missing", lambda _, wanted: list(wanted))
    monkeypatch.setattr(KernelCache, "compile", lambda _, wanted, *a, **k: specs.extend(wanted))
    assert cli.main(["compile", str(write_csv(tmp_path / "t.csv", rows)), "--arch", "sm_90"]) == 0
    of_table = set(specs)
    assert RouteSpec("sigmoid", 256, 8) in of_table
    specs.clear()
    flags = "--model deepseek_r1 --world_size 4 --num_tokens 4 --arch sm_90 --block"
    assert cli.main(["compile", *flags.split()]) == 0
    ungrouped = {RouteSpec(scoring, 256, 1) for scoring in ("softmax", "sigmoid", "sqrtsoftplus")}
    assert of_table - set(specs) == ungrouped


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("tune recorded --dtype fp16", "--dtype needs --model"),
        ("tune recorded --block", "--block needs --model"),
        ("compile table.csv --world_size 4", "--world_size needs --model"),
        ("compile .", ". is a folder"),
        ("audit absent.csv", "absent.csv: No such file"),
    ],
)
def test_what_would_be_ignored_is_refused(capsys, command, message):
    assert cli.main(command.split()) == 2
    assert f"moe-gemm: error: {message}" in capsys.readouterr().err


def test_a_lost_column_is_named(rows, tmp_path, capsys):
    table = write_csv(tmp_path / "t.csv", [{n: t for n, t in rows[0].items() if n != "us"}])
    assert cli.main(["audit", str(table)]) == 2
    assert "line 1: not a table: the header has no column us" in capsys.readouterr().err


@pytest.mark.parametrize("time", ["3,919.62", "3.919,62", "3\xa0919,62", "3'919.62"])
def test_a_time_with_grouped_thousands_is_read(rows, tmp_path, time):
    table, merged = write_csv(tmp_path / "t.csv", [rows[0] | {"us": time}]), tmp_path / "m.csv"
    assert cli.main(["merge", str(table), "-o", str(merged)]) == 0
    assert read_csv(merged)[0]["us"] == "3919.62"
