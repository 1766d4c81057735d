"""Whatever ends a cell or a run, the cells that are finished are kept."""

import os

import pytest
import torch

from autotune import MismatchError
from autotune.timing import time_on_host
from bench_moe import cli as bench
from bench_moe import generate, linear, measure
from bench_moe.failures import Failures
from tests.bench.runs import SMALL, cells, spoil_layer
from tests.support.disks import file_size_limit


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.json"


def run(out, flags=""):
    return bench.main(f"{SMALL} --num_tokens 3 5 7 -o {out} {flags}".split())


@pytest.mark.parametrize("flags", ["", "--block"])
@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (None, 1, "wrong result: autotune at 5 tokens: relative error"),
        (RuntimeError("bad launch"), 2, "failed: autotune at 5 tokens: RuntimeError: bad launch"),
        (torch.OutOfMemoryError(), 2, "at 5 tokens: out of memory on the GPU"),
    ],
)
def test_one_cell_fails(monkeypatch, capsys, out, flags, error, status, message):
    spoil_layer(monkeypatch, 5, error)
    assert run(out, flags) == status
    assert cells(out) == [(3, "autotune"), (7, "autotune")]
    assert cells(out, "failures") == [(5, "autotune")]
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("ranks", "offset"), [(2, 3), (4, 0), (4, 5)])
def test_a_cell_that_is_wrong_on_one_rank_has_no_time(monkeypatch, out, ranks, offset):
    spoil_layer(monkeypatch, 7, offset=offset)
    assert run(out, f"--world_size {ranks} --routing balanced") == 1
    assert cells(out) == [(3, "autotune"), (5, "autotune")]


def test_a_wrong_arm_costs_no_other_arm(monkeypatch, capsys, out):
    check, calls = measure.check_output, iter(range(99))
    monkeypatch.setattr(measure, "check_output", lambda a, b: check(a * (next(calls) != 2), b))
    assert run(out, "--compare autotune,default") == 1
    assert cells(out, "failures") == [(5, "autotune")] and len(cells(out)) == 5
    assert "(at 2 of 3 sizes)" in capsys.readouterr().out


def test_ctrl_c_keeps_the_sizes_that_every_rank_has_run(monkeypatch, capsys, out):
    spoil_layer(monkeypatch, 7, KeyboardInterrupt())
    assert run(out, f"--world_size 2 --plot {out.with_suffix('.svg')}") == 130
    assert cells(out) == [(3, "autotune"), (5, "autotune")]
    assert "Not finished at 7 tokens" in capsys.readouterr().out
    assert out.with_suffix(".svg").exists()


def test_a_run_with_no_time_at_all_leaves_the_old_file(monkeypatch, out):
    out.write_text("earlier")
    spoil_layer(monkeypatch, 3, KeyboardInterrupt())
    assert (run(out), out.read_text()) == (130, "earlier")


@pytest.mark.parametrize("room", [1000, 10_000], ids=["for neither", "for the JSON"])
def test_a_full_disk_spoils_no_file(capsys, out, room):
    picture = out.with_suffix(".png")
    assert run(out, f"--plot {picture}") == 0
    spoilt = out if room == 1000 else picture
    before = spoilt.read_bytes()
    capsys.readouterr()
    with file_size_limit(room):
        assert run(out, f"--plot {picture}") == 2
    printed, errors = capsys.readouterr()
    assert spoilt.read_bytes() == before and f"{spoilt}: File too large" in errors
    assert "geometric mean" in printed and not list(out.parent.glob(".*"))


def test_the_json_can_go_into_a_pipe():
    reader, writer = os.pipe()
    with os.fdopen(reader) as pipe:
        assert run(f"/dev/fd/{writer}") == 0
        os.close(writer)
        assert '"format": 1' in pipe.read()


@pytest.mark.filterwarnings("ignore")
def test_the_dense_benchmark_goes_on_past_a_failing_arm_and_a_wrong_cell(monkeypatch, capsys):
    check = linear.check_output
    monkeypatch.setattr(linear, "time_on_gpu", time_on_host)
    monkeypatch.setattr(linear, "check_output", lambda a, b: check(a * (len(a) != 2), b))
    linear.measure((16, 32), [1, 2, 3], 1, torch.device("cpu"), failures := Failures())
    assert failures.report() == 1
    printed, errors = capsys.readouterr()
    assert [line.count(" torch") for line in printed.splitlines()] == [2, 0, 2]
    assert "failed: cutedsl only at 16 x 32" in errors
    assert "wrong result: nvfp4 at 16 x 32, 2 tokens" in errors


def test_the_generation_benchmark_goes_on_past_a_wrong_case(monkeypatch, capsys):
    def measure(model, case, iters):
        if case.batch == 1:
            raise MismatchError("the logits are not finite")
        return "9 tokens/s"

    monkeypatch.setattr(generate, "measure", measure)
    assert generate.report(torch.empty(0), "ours", 1, generate.CASES, 1).report() == 1
    printed, errors = capsys.readouterr()
    assert printed.count("9 tokens/s") == 2 and "wrong result: ours, batch 1" in errors
