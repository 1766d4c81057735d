"""`tune` and `merge`, with real worker processes."""

import re
import runpy
import signal

import pytest
import torch

from autotune import Device
from autotune.offline.tune import Campaign
from tests.support.cases import ROOT, run_python
from tests.support.disks import file_size_limit
from tests.support.scripted import CPU, Scripted, Whole, command, read_csv, row, shape, write_csv
from tests.support.toy import CARD


@pytest.fixture
def table(tmp_path):
    return tmp_path / "table.csv"


@pytest.fixture
def tune(tmp_path, table, capsys, forked_workers):
    def run(shapes, *flags):
        status = command("tune", write_csv(tmp_path / "shapes.csv", shapes), "-o", table, *flags)
        return status, "".join(capsys.readouterr())

    return run


def winners(table):
    return [record["tactic"] for record in read_csv(table)]


def test_tune_reports_its_wins_and_keeps_other_rows(tune, table):
    others = [row(Scripted(device=CARD)), row(n=64)]
    write_csv(table, others)
    elsewhere = shape(Scripted(device=Device("sm_100", "Next Card", 148)))
    status, text = tune([shape(), shape(tokens=7), shape(script="a100 B25"), elsewhere])
    assert status == 0
    for line in (
        "Left out: 1 shape for Next Card",
        "[2/2] cpu: own b50 in 50.0 us, 2.000x",
        "Wins: own 1, other 1",
        "scripted: 2.828x in the geometric mean of 2 rows, 4.000x at best",
    ):
        assert line in text
    rows = read_csv(table)
    assert [bool(record["provenance"]) for record in rows] == [False, True, True, False]
    assert f"torch {torch.__version__}" in rows[1]["provenance"]
    before = table.read_bytes()
    assert tune([shape()]) == (0, f"1 shape, of which {table} has 1\n")
    assert table.read_bytes() == before


def test_one_dies_one_hangs_and_the_third_wins(tune, table):
    status, text = tune([shape(script="crash hang c70")], "--timeout", 3)
    assert (status, winners(table)) == (0, ["c70"])
    assert "own crash crashed (exit status 3), and is rejected" in text
    assert "own hang hung" in text
    assert read_csv(table)[0]["default_us"] == ""


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("raise", "own raise raised RuntimeError: illegal address"),
        ("late", "own late crashed"),
        ("wrong", "wrong result and is rejected: half the columns"),
    ],
)
def test_a_failing_candidate_is_named_also_inside_a_part(tune, table, name, cause):
    status, text = tune([shape(Whole(f"a100 {name} c70", None))])
    assert (status, winners(table)) == (0, ["b2", "c70", "c70"])
    assert cause in text


def test_shapes_that_fail_are_listed_and_the_others_are_kept(tune, table):
    status, text = tune([shape(script="a100 hungry"), shape(script="crash"), shape()])
    assert (status, winners(table)) == (1, ["b50"])
    listed = [line for line in text.splitlines() if line.startswith("Not tuned")]
    assert "hungry" in listed[0] and listed[0].endswith("out of memory on the GPU")
    assert listed[1].endswith("every tactic crashed (exit status 3)")


@pytest.mark.parametrize("script", ["greedy", "vast", "killed"])
def test_a_host_that_is_out_of_memory_is_named_as_the_cause(tune, table, script):
    status, text = tune([shape(script=script), shape(Whole(script, None)), shape()])
    assert (status, winners(table)) == (1, ["b50"])
    listed = [line for line in text.splitlines() if line.startswith("Not tuned")]
    assert len(listed) == 2 and "wrong" not in text
    assert all("host" in line and "out of memory" in line for line in listed)


def test_a_missing_part_and_a_stale_row_are_tuned_from_the_table_itself(table):
    whole = row(Whole("a100 b50", None), tactic="b2", us=1)
    write_csv(table, [whole, row(tactic="a100", build="r0")])
    assert command("tune", table, "-o", table) == 0
    assert [(r["n"], r["tactic"], r["us"], r["build"]) for r in read_csv(table)] == [
        ("2688", "b2", "1", "r1"),
        ("2", "b50", "50", "r1"),
        ("2688", "b50", "50", "r1"),
    ]


@pytest.mark.parametrize(
    ("script", "backend", "winner"),
    [("a100 b50 C70", "other", "C70"), ("a100 b70 C50", "own", "b70"), ("a9 C70", "other", "a9")],
)
def test_backends_limit_who_competes_with_the_default(tune, table, script, backend, winner):
    assert tune([shape(script=script)], "--backends", backend)[0] == 0
    assert winners(table) == [winner]


def test_shapes_are_spread_over_the_devices_of_their_kind(tune, table, monkeypatch):
    places = {torch.device("cpu", 0): CPU, torch.device("cpu", 1): CPU, torch.device("cpu"): CARD}
    monkeypatch.setattr("autotune.offline.commands.visible_places", lambda cpu: places)
    status, text = tune([*(shape(n=n) for n in range(4)), shape(Scripted(device=CARD))])
    assert (status, len(read_csv(table))) == (0, 5)
    assert min(text.count("] cpu:0:"), text.count("] cpu:1:")) >= 1
    assert text.count("] cpu: ") == 1


def test_an_interrupted_run_keeps_its_rows_and_resumes(tune, table, monkeypatch, forked_workers):
    shapes = [shape(), shape(script="b50 hang")]
    with monkeypatch.context() as patch:
        patch.setattr(Campaign, "_describe", lambda *_: signal.default_int_handler(0, None))
        status, text = tune(shapes)
    assert (status, "the same command resumes" in text) == (130, True)
    assert (len(read_csv(table)), [w.returncode for w in forked_workers]) == (1, [-9])
    status, text = tune([shape(), shape(n=1)])
    assert (status, "[1/1]" in text, len(read_csv(table))) == (0, True, 2)


@pytest.mark.parametrize(
    ("shapes", "flags", "message"),
    [
        ([shape(), shape(n="many")], [], "shapes.csv, line 3: n is 'many', not a whole number"),
        ([shape(op="Scripted")], [], "line 2: op is 'Scripted', not one of scripted, whole"),
        ([shape(owner="me")], [], "owner is 'me', and the key of such a call leaves it blank"),
        ([shape(tokens=0)], [], "tokens is 0"),
        ([shape(Scripted(device=CARD))], [], "the shapes are for Test Card (sm_90, 132 SMs)"),
        ([shape()], ["--backends", "own,tritn"], "--backends must be some of own, got 'tritn'"),
    ],
)
def test_bad_input_is_refused_before_any_tuning(tune, table, shapes, flags, message):
    status, text = tune(shapes, *flags)
    assert (status, message in text, table.exists()) == (2, True, False)


def test_a_file_that_is_no_table_is_never_the_output(tune, table):
    table.write_text("precious")
    status, text = tune([shape()])
    assert (status, "is not a table" in text, table.read_text()) == (2, True, "precious")


def test_the_count_that_is_announced_is_the_one_that_is_reached(tune):
    shapes = [shape(Whole("a100 b50", None)), shape(n=1), shape(n=7)]  # the second is a part
    status, text = tune(shapes)
    assert (status, re.findall(r"\[\d/\d\]", text)[1:]) == (0, ["[3/3]"])
    assert text.startswith("3 shapes") and "Tuned 3 of 3 shapes" in text


def test_nothing_to_tune_or_merge_is_no_success(tmp_path, table, capsys):
    (folder := tmp_path / "recorded").mkdir()
    (empty := tmp_path / "empty.csv").touch()
    for name, path in (("tune", folder), ("tune", empty), ("merge", empty)):
        assert command(name, path, "-o", table) == 2
        assert f"was found in {path}" in capsys.readouterr().err
    assert not table.exists()


def test_a_row_that_cannot_be_saved_is_no_success(tmp_path, table, capsys, forked_workers):
    shapes = write_csv(tmp_path / "shapes.csv", [shape()])
    with file_size_limit(100):
        status = command("tune", shapes, "-o", table)
    assert (status, "File too large" in capsys.readouterr().out, table.exists()) == (1, True, False)


def test_merge_prefers_fresh_then_earlier_and_reports_conflicts(tmp_path, table, capsys):
    first = [row(n=1), row(n=2, build="r0", notes="mine"), row(n=3), row(n=4, tactic="gone")]
    second = [row(n=1, tactic="a100"), row(n=2, tactic="a100"), row(n=3, us=51), row(n=4)]
    paths = [write_csv(tmp_path / "first.csv", first), write_csv(tmp_path / "second.csv", second)]
    write_csv(table, [row(n=5), row(n=6, format=3)])
    with pytest.warns(UserWarning, match="later than 2"):
        assert command("merge", *paths, "-o", table) == 0
    text = capsys.readouterr().out
    assert winners(table) == ["b50", "a100", "b50", "b50", "b50", "b50"]
    assert read_csv(table)[1]["notes"] == "mine"
    assert f"kept    {paths[1]}, line 3 (own a100" in text
    assert text.endswith("has 6 rows; 3 conflicts\n")
    assert command("merge", *paths, "-o", tmp_path / "new.csv", "--strict") == 1


def test_merge_refuses_a_damaged_table_and_writes_nothing(tmp_path, table, capsys):
    damaged = write_csv(tmp_path / "damaged.csv", [row(), row(n=1, us=0)])
    assert command("merge", damaged, "-o", table) == 2
    assert "line 3: us is '0'" in capsys.readouterr().err
    assert not table.exists()


def test_the_manuals_own_op_goes_round_the_loop(tmp_path, monkeypatch, capsys):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/internals/tuner.md").read_text(), re.DOTALL
    )
    for name, block in zip(("row_sums.py", "tool.py"), blocks[-2:], strict=True):
        (tmp_path / name).write_text(block)
    monkeypatch.chdir(tmp_path)
    runpy.run_path("row_sums.py", run_name="__main__")
    assert "Wins: torch 1" in run_python("tool.py", "tune", "recorded", "-o", "my_table.csv")
    runpy.run_path("row_sums.py", run_name="__main__")
    assert re.fullmatch(r"split1 default\nsplit\d+ cache\n", capsys.readouterr().out)
