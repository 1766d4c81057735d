"""`moe-gemm doctor` and the first-use check, on a Hopper that is made out to be untried."""

import pytest
import torch

from moe_gemm import SwiGLU, TilePolicy
from moe_gemm.backends import registry
from moe_gemm.backends.registry import FAMILIES
from moe_gemm.backends.sm90.a16_tactics import TILINGS
from moe_gemm.cli import main as cli
from moe_gemm.ops.moe import Problem
from moe_gemm.verify import cases, first_use, rounds
from moe_gemm.verify.has_run import HAVE_RUN
from tests.support.cases import Random
from tests.support.planted_worker import plant

pytestmark = pytest.mark.hopper
HIDDEN, INTERMEDIATE = cases.SIZES[0]
SCALES = (2.0**-10, 0.0078)


@pytest.fixture(autouse=True)
def untried(monkeypatch, have_run):
    """With one layout and one size, so that there are few kernels."""
    monkeypatch.setattr(FAMILIES["sm90"], "all_tilings", lambda _: TILINGS[:1])
    monkeypatch.delitem(HAVE_RUN, ("sm90", "sm_90"))
    monkeypatch.setattr(registry, "verdicts", registry.verdicts.__wrapped__)
    monkeypatch.setattr(registry, "offered", registry.offered.__wrapped__)
    monkeypatch.setattr(cases, "SIZES", cases.SIZES[:1])


def fc2_tactics():
    problem = Problem(HIDDEN, INTERMEDIATE, 4, 4, 2, "bfloat16", SwiGLU())
    return {t.n_tile: str(t) for t in TILINGS[0].tactics(problem, "fc2") if not t.splits_k}


def build(**options):
    case = Random("cuda", 4, HIDDEN, INTERMEDIATE)
    return case, case.layer(backend="cutedsl", **options)


def test_doctor_describes_the_gpu_and_verifies_its_tactics(capsys, monkeypatch):
    status = cli.main(["doctor", "--verify", "--precision", "w4a4"])
    report = capsys.readouterr().out
    print(report)
    assert (status, report.splitlines()[-1]) == (0, "Faults found: none")
    assert torch.cuda.get_device_name(0) in report and "none found" not in report
    problem = Problem(HIDDEN, INTERMEDIATE, 4, 4, 2, "bfloat16", SwiGLU(), "w4a4")
    every_case = (case for round_ in cases.rounds_for(problem, "sm_90") for case in round_)
    tactics = len({name for case in every_case for name in case.names})
    assert report.count("ok, error 0.00") == tactics >= 6 and "error 0.0000" not in report

    # Its record spares the first layer the check.
    monkeypatch.setattr(first_use, "verify", None)
    monkeypatch.setattr(first_use, "_known", {})
    assert build(precision="w4a4", input_scales=SCALES)[1].backend == "cutedsl"


def test_first_use_passes_sound_kernels(cache_dir):
    case, layer = build()
    case.check(layer, case.inputs(20))
    (record,) = (cache_dir / "verified").glob("sm_90-*.json")
    assert '"faults": []' in record.read_text()


def test_first_use_checks_triton_if_that_is_what_runs(cache_dir, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.delitem(HAVE_RUN, ("triton", "sm_90"))
    every_pair, tried = cases._every_pair, []

    def first_pairs(*arguments):
        tried.append(every_pair(*arguments)[:2])
        return tried[-1]

    monkeypatch.setattr(cases, "_every_pair", first_pairs)
    case = Random("cuda", 4, HIDDEN, INTERMEDIATE)
    case.check(case.layer(backend="triton"), case.inputs(20))
    assert {pair.fc1.backend for pairs in tried for pair in pairs} == {"triton"}
    (record,) = (cache_dir / "verified").glob("sm_90-*.json")
    assert '"faults": []' in record.read_text()


def test_first_use_retires_a_tactic_with_a_wrong_result(monkeypatch, tmp_path):
    names = fc2_tactics()
    plant(monkeypatch, {f"fc2 {names[128]}": "wrong"}, tmp_path / "log", on_gpu=True)
    with pytest.warns(UserWarning, match=rf"not used: fc2 {names[128]} \(wrong result[^()]*\)\. "):
        case, layer = build()
    assert layer.explain(20, 2)["fc2"]["choice"]["name"] == names[256]
    case.check(layer, case.inputs(20))
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="failed its check"):
        build(policy=TilePolicy(fc2_n_tile=128))


def test_doctor_outlives_a_bad_access_and_a_hang(capsys, monkeypatch, tmp_path):
    names = fc2_tactics()
    failures = {f"fc2 {names[128]}": "crash", f"fc2 {names[256]}": "hang"}
    plant(monkeypatch, failures, tmp_path / "log", on_gpu=True)
    monkeypatch.setattr(rounds, "RUN_SECONDS", 3)
    # One FC1 is enough, and each failure costs a process.
    every_pair = cases._every_pair
    monkeypatch.setattr(cases, "_every_pair", lambda *arguments: every_pair(*arguments)[:2])
    status = cli.main(
        ["doctor", "--verify", "--precision", "w4a16", "--weights", "nvfp4", "--backend", "cutedsl"]
    )
    report = capsys.readouterr().out
    print(report)
    faults = [line for line in report.splitlines() if line.startswith("FAULT fc2")]
    assert (status, len(faults)) == (1, 2)
    assert names[128] in faults[0] and "illegal" in faults[0].lower()
    assert f"{names[256]}: no answer within 3 s" in faults[1]
    assert float(torch.ones(4, device="cuda").sum()) == 4
