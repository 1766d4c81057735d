"""`--report` and `--show`."""

import json
import sys

import pytest

from autotune.support.files import lock_beside
from bench_moe import cli as bench
from bench_moe import report
from bench_moe.results import read_run
from moe_gemm.cli import doctor
from moe_gemm.cli import main as cli
from moe_gemm.jit.cache import KernelCache
from tests.bench.runs import SMALL, cells, spoil_layer
from tests.support.cases import ROOT
from tests.support.disks import file_size_limit
from tests.support.scripted import read_csv

pytestmark = pytest.mark.filterwarnings("ignore:.*(unused|left out)")
RELEASED = ROOT / "tests/samples/0.1.0/benchmark.json"
ARMS = ["autotune", "default", "n128", "n256"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "report"


@pytest.fixture
def checks(monkeypatch):
    """Stands in for the doctor, who compiles. Each check takes its status from the list's end."""
    statuses = [0]

    def check(args):
        print(f"checked {args.weights} as {args.precision}")
        return statuses.pop()

    monkeypatch.setattr(doctor, "doctor", check)
    return statuses


@pytest.fixture
def run(folder, checks, forked_workers):
    def run(flags="--peers none"):
        sizes = f"{SMALL} --num_experts 4 --iters 1 --num_tokens 1 2"
        return bench.main(f"{sizes} --report {folder} {flags}".split())

    return run


def test_a_report_has_a_page_a_chart_the_results_and_a_table(run, folder):
    assert run("") == 0
    assert sorted(path.name for path in folder.iterdir()) == [
        "chart.png",
        "report.md",
        "results.json",
        "tuned.csv",
    ]
    assert cells(folder / "results.json") == [(n, arm) for n in (1, 2) for arm in [*ARMS, "torch"]]
    page = (folder / "report.md").read_text()
    for text in ("Every check passed", "DEP4", "torch 2.", "(chart.png)", "checked nvfp4 as w4a16"):
        assert text in page
    assert "left out: humming" in page
    assert {(row["fc2_pin"] or "0", row["tokens"]) for row in read_csv(folder / "tuned.csv")} == {
        ("0", "1"),
        ("0", "2"),
    }
    assert cli.main(["audit", str(folder / "tuned.csv"), "--strict"]) == 0
    sources = [set(result["sources"].values()) for result in read_run(folder).results[:2]]
    assert sources == [{"table"}, {"default"}]


def test_a_stopped_report_keeps_what_it_has_and_goes_on(run, folder, monkeypatch, capsys):
    tune = report.tune_table

    def tune_then_spoil(*arguments, **options):
        status = tune(*arguments, **options)
        spoil_layer(patch, 2, KeyboardInterrupt())
        return status

    with monkeypatch.context() as patch:
        patch.setattr(report, "tune_table", tune_then_spoil)
        assert run() == 130
    assert "the same command resumes" in capsys.readouterr().err
    assert "not finished" in (folder / "report.md").read_text()
    first = read_run(folder).results
    assert [result["num_tokens"] for result in first] == [1] * 4

    monkeypatch.setattr(report, "tune_table", None)
    assert run() == 0
    assert read_run(folder).results[:4] == first and len(read_run(folder).results) == 8
    before = (folder / "results.json").read_text()
    assert (run(), (folder / "results.json").read_text()) == (0, before)


def test_faults_are_on_the_page_and_a_finished_run_tries_them_again(
    run, folder, checks, monkeypatch
):
    checks.append(1)
    with monkeypatch.context() as patch:
        spoil_layer(patch, 2, RuntimeError("bad\x1b[2J launch"), offset=1)
        assert run() == 2
    page = (folder / "report.md").read_text()
    assert "found faults" in page and "check: FAULTS" in page
    assert r"n256 at 2 tokens: RuntimeError: bad\x1b[2J launch (rank 1)" in page
    assert run() == 0
    assert "Every check passed" in (folder / "report.md").read_text()


def test_a_step_that_breaks_down_does_not_stop_the_others(run, folder, checks):
    checks.clear()
    assert run() == 1
    assert "failed: doctor: IndexError" in (folder / "report.md").read_text()
    assert len(read_run(folder).results) == 8


def test_one_batch_compiles_what_checking_tuning_and_the_pins_need(launched, folder, monkeypatch):
    def compile_once(_, specs):
        batch.update(specs)
        raise KeyboardInterrupt

    batch = set()
    monkeypatch.setattr(KernelCache, "missing", lambda _, specs: list(specs))
    monkeypatch.setattr(KernelCache, "compile", compile_once)
    assert bench.main(f"--report {folder} --num_tokens 300 --peers none -q".split()) == 130
    names = " ".join(spec.name for spec in batch)
    assert all(
        part in names for part in ("atomic_bfloat16_n128", "atomic_bfloat16_n256", "_float16")
    )
    assert len({spec.toolchain for spec in batch}) == 2


def test_without_matplotlib_only_the_chart_is_missing(run, folder, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="needs matplotlib"):
        patch.setitem(sys.modules, "bench_moe.plot", None)
        assert run() == 0
    assert "There is no chart" in (folder / "report.md").read_text()
    assert not (folder / "chart.png").exists()
    assert run() == 0 and (folder / "chart.png").exists()


def test_a_folder_is_never_spoilt(run, folder, capsys, monkeypatch):
    def refused(cause, flags="--peers none"):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        assert run(flags) == 2 and cause in capsys.readouterr().err
        assert {path: path.read_bytes() for path in folder.iterdir()} == before

    folder.mkdir(parents=True)
    (folder / "report.md").write_text("mine")
    refused("has a report.md but no results.json")
    (folder / "report.md").rename(folder / "results.json")
    refused("does not hold bench_moe's results")
    (folder / "results.json").unlink()
    assert run() == 0
    refused("differs in seed", "--seed 5")
    with lock_beside(folder / "results.json"):
        refused("another run is writing")
    with file_size_limit(500):
        refused("File too large")
    monkeypatch.setenv("MOE_GEMM_FC2_N_TILE", "128")
    refused("MOE_GEMM_FC2_N_TILE must be unset")


def test_a_released_file_is_shown_and_compared(tmp_path, capsys):
    assert bench.main(["--show", str(RELEASED)]) == 0
    assert "9508.9" in capsys.readouterr().out
    document = json.loads(RELEASED.read_text())
    document["results"][0]["layer_us"] /= 2
    document["workload"] |= {"seed": 1, "name": "$\\x{$"}
    (other := tmp_path / "other.json").write_text(json.dumps(document), encoding="utf-16")
    assert bench.main(f"--show {RELEASED} {other} --plot {tmp_path}/both.svg".split()) == 0
    text = capsys.readouterr().out
    assert "4754.5 (0.50x)" in text and "differs from the first run's in name, seed" in text
    assert "other.json: moe-gemm, autotune" in (tmp_path / "both.svg").read_text()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "its format is 2"),
        ('"results"', '"rows"', "results"),
        ('"layer_us": 9508', '"layer_us": -9508', "has the time -9508"),
        ('"num_tokens": 4', '"num_tokens": "4"', "token count '4'"),
        ('"versions"', '"releases"', "no field 'versions'"),
        ("{", "[" * 100_000, "recursion"),
    ],
    ids=lambda text: text[:12],
)
def test_a_damaged_file_is_refused_with_its_cause(tmp_path, capsys, old, new, cause):
    (path := tmp_path / "run.json").write_text(RELEASED.read_text().replace(old, new, 1))
    assert bench.main(["--show", str(path)]) == 2
    message = capsys.readouterr().err
    assert f"{path} does not hold bench_moe's results" in message and cause in message


@pytest.mark.hopper
def test_on_a_gpu_each_arm_runs_its_own_rows(folder, checks):
    flags = f"--model qwen3_30b --num_tokens 4 16 --peers torch --iters 3 --report {folder}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "subjects_of", lambda *_: [])
        assert bench.main(flags.split()) == 0
    results = read_run(folder).results
    assert len(results) == 10 and all(result["roofline_share"] > 0 for result in results)
    sources = {"autotune": "table", "default": "default", "n128": "cache", "n256": "cache"}
    for result in (result for result in results if result["arm"] != "torch"):
        assert (result["backend"], result["sources"]["fc2"]) == ("cutedsl", sources[result["arm"]])
