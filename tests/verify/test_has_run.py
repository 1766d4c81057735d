"""Which kernels get the first-use check on Hopper, and that it covers all that a module can run."""

import logging
from dataclasses import replace

import pytest
import torch

import autotune
from autotune import MismatchError, Trial
from moe_gemm import SwiGLU
from moe_gemm.backends.cutedsl.kernels import toolchain as cute
from moe_gemm.backends.registry import FAMILIES
from moe_gemm.backends.triton.kernels import toolchain as triton
from moe_gemm.ops.linear import LinearProblem
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.settings import read_settings
from moe_gemm.tuning.planner import Planner
from moe_gemm.verify import cases, worker
from moe_gemm.verify.has_run import HAVE_RUN
from moe_gemm.verify.subjects import first_use_kernels, unrun_subjects
from tests.support.cases import uniform
from tests.support.toy import CARD
from tests.verify.test_first_use import blackwell, plant  # noqa: F401

SHIPPED = dict(HAVE_RUN)
FORMS = [("nvfp4", "w4a16"), ("mxfp4", "w4a8"), ("fp8", "w8a8"), ("bf16", "bf16")]


def layer(weights="nvfp4", precision="w4a16", sizes=(256, 128), top_k=2, dtype="bfloat16"):
    return Problem(*sizes, 256, 32, top_k, dtype, SwiGLU(), precision, weights=weights)


@pytest.fixture
def install(monkeypatch, have_run):
    def install(cutedsl, triton_version):
        monkeypatch.setattr("moe_gemm.verify.has_run.HAVE_RUN", SHIPPED)
        monkeypatch.setattr(cute, "compiler_versions", lambda: {"nvidia-cutlass-dsl": cutedsl})
        monkeypatch.setattr(triton, "version", lambda: triton_version)

    pytest.importorskip("triton")
    assert triton.rejection("sm_90") is None
    return install


@pytest.fixture
def on_hopper(request, monkeypatch):
    plant_failures = request.getfixturevalue("plant")
    monkeypatch.setattr(autotune.Device, "of", lambda _: CARD)
    return plant_failures


@pytest.mark.parametrize(
    ("versions", "problem", "wanted", "checked"),
    [
        (("4.8.0", "3.6.0"), layer(), "auto", []),
        (("4.8.1", "3.6.0"), layer(), "auto", ["sm90"]),
        (("4.9.1", "3.7.0"), layer(), "auto", ["sm90", "triton"]),
        (("4.9.1", "3.7.0"), layer(), "cutedsl", ["sm90"]),
        (("4.9.1", "3.7.0"), layer(), "torch", []),
        (("4.8.0", "3.6.0"), layer(), "warp_mma", []),
        (("4.9.1", "3.6.0"), layer(), "warp_mma", ["warp_mma"]),
        (("4.8.0", "3.7.0"), layer(), "triton", ["triton"]),
        (("4.8.0", "3.7.0"), layer("fp8", "w8a8"), "auto", []),
        (("4.8.0", "3.7.0"), layer("fp8", "w8a8"), "triton", ["triton"]),
        (("4.9.1", "3.6.0"), LinearProblem(256, 256, *["bfloat16"] * 3), "auto", ["sm90"]),
    ],
)
def test_the_compiler_and_the_family_that_runs_decide(install, versions, problem, wanted, checked):
    install(*versions)
    assert [s.family.name for s in unrun_subjects(problem, "sm_90", wanted)] == checked


def test_a_new_compiler_is_checked_once_in_one_process_and_says_so(install, on_hopper, caplog):
    install("4.9.1", "3.7.0")
    started = on_hopper()
    with caplog.at_level(logging.WARNING):
        assert [uniform("cpu").backend for _ in range(2)] == ["cutedsl"] * 2
    (line,) = caplog.messages
    assert "only as built by CuTeDSL 4.8.0" in line and len(started()) == 1


@pytest.mark.parametrize(
    ("versions", "left"), [(("4.9.1", "3.6.0"), "triton"), (("4.8.0", "3.7.0"), "cutedsl")]
)
def test_with_no_check_a_layer_keeps_to_the_backend_that_has_run(
    install, on_hopper, versions, left
):
    install(*versions)
    on_hopper({"start": "memory"})
    with pytest.warns(UserWarning, match="does not use unverified kernels"):
        built = uniform("cpu")
    assert {t["backend"] for t in built.explain(64, 2)["layer"]["candidates"]} == {left}
    assert built.backend == left


@pytest.mark.parametrize(("weights", "precision"), FORMS)
@pytest.mark.parametrize(
    "call", [((7168, 2048), 8), ((2944, 384), 13), ((4096, 14336), 2, "float16")], ids=str
)
def test_the_check_has_every_kernel_that_the_layer_may_launch(install, weights, precision, call):
    install("4.9.1", "3.7.0")
    problem = layer(weights, precision, *call)
    runner = Planner(read_settings(), CARD).runner(problem, 1)
    used = {
        spec
        for tiling in runner.eligible
        for gemm in runner.gemms[tiling]
        for tactic in gemm.eligible
        for spec in runner.context.kernels(gemm._completed(tactic))
    }
    subjects = unrun_subjects(problem, "sm_90")
    assert used == {spec for subject in subjects for spec in cases.kernels_of(subject.rounds())}


@pytest.mark.parametrize("k", [256, 2880, 7168, 7296])
def test_the_check_has_every_kernel_that_a_product_may_launch(install, k):
    install("4.9.1", "3.6.0")
    problem = LinearProblem(512, k, "nvfp4", "bfloat16", "bfloat16")
    tactics = [t for t in FAMILIES["sm90"].linear_tactics(CARD) if not t.rejection(problem, CARD)]
    used = {spec for tactic in tactics for spec in tactic.kernels(problem)}
    assert used and used <= set(first_use_kernels(problem, "sm_90"))


@pytest.mark.parametrize(("weights", "precision"), FORMS)
def test_one_tile_takes_every_ring_of_stages_round(weights, precision):
    problem = layer(weights, precision, (7168, 8192))
    own = cases.own_rounds(cases.small_layer(problem), "sm_90", FAMILIES["sm90"])[0]
    for case in own + cases.rounds_for(problem, "sm_90")[-1]:
        for op in GEMMS if case.max_tokens > 4096 else ():
            kernel = getattr(case, op).kernel(case.problem, op)
            assert case.problem.matrix(op)[1] > kernel.stages * kernel.stage_k, kernel.name


class Meddler:
    """Stands in for a neighbour, and for the replays beside it."""

    def __init__(self, errors):
        self.errors, self.starts = errors, 0

    def start(self):
        self.starts += 1

    def errors_beside(self, neighbours, replays):
        return torch.tensor([*neighbours[0].errors, *[0.004] * replays][:replays])


def test_one_spoilt_replay_fails_a_case_and_names_the_neighbour(monkeypatch):
    monkeypatch.setattr(worker, "Replayed", lambda _: Meddler([]))
    trial = Trial(run=print, check=lambda: 0.003)
    assert worker._check_in_company(trial, print, {"calm": Meddler([])}) == 0.003
    with pytest.raises(MismatchError, match=r"beside rough, 1 of \d+ replays differ"):
        worker._check_in_company(trial, print, {"calm": Meddler([]), "rough": Meddler([0.16])})

    def check():
        if rough.starts:
            raise MismatchError("row 3 is wrong")

    rough = Meddler([])
    with pytest.raises(MismatchError, match="beside rough, row 3 is wrong"):
        worker._check_in_company(replace(trial, check=check), None, {"rough": rough})
