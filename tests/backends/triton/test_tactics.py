"""Which Triton tactics are offered, with no GPU and no compiler."""

from dataclasses import replace

import pytest

from autotune import Device
from moe_gemm import SwiGLU
from moe_gemm.backends import registry as backends
from moe_gemm.backends.triton.kernels import toolchain
from moe_gemm.backends.triton.linear import triton_linears
from moe_gemm.formats.registry import MAIN_FORMATS
from moe_gemm.ops.linear import LinearProblem
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import read_settings
from moe_gemm.tuning.planner import Planner
from tests.support.cases import run_python
from tests.support.triton_cases import TRITON

PROBLEM = Problem(7168, 2048, 256, 64, 8, "bfloat16", SwiGLU())
ADA = Device("sm_89", "Ada", 128)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    def pretend(version):
        monkeypatch.setattr(toolchain, "version", lambda: version)
        toolchain.rejection.cache_clear()
        backends.verdicts.cache_clear()
        backends.offered.cache_clear()

    pretend("3.6.0")
    yield pretend
    pretend(None)


@pytest.mark.parametrize("arch", ["sm_80", "sm_86", "sm_89", "sm_100"])
@pytest.mark.parametrize(("weights", "precision"), [("nvfp4", "w4a16"), ("bf16", "bf16")])
def test_it_is_the_default_where_cutedsl_has_no_kernels(arch, weights, precision):
    layouts = backends.offered(
        Device(arch, "GPU", 100), replace(PROBLEM, weights=weights, precision=precision), "auto"
    )
    assert layouts[0].backend == "triton"


def test_rejections_give_the_reason(installed):
    assert "w4a4" in TRITON.rejection(ADA, replace(PROBLEM, precision="w4a4"))
    assert "sm_75" in TRITON.rejection(Device("sm_75", "Turing", 40), PROBLEM)
    installed("3.5.1+git")
    assert "3.6 or later" in TRITON.rejection(ADA, PROBLEM)
    installed(None)
    with pytest.raises(ValueError, match="Triton is not installed"):
        backends.offered(ADA, PROBLEM, "triton")


@pytest.mark.parametrize("arch", ["cpu", "sm_80", "sm_90", "sm_100"])
def test_every_format_and_precision_is_run_or_rejected_with_a_reason(arch):
    planner = Planner(read_settings(), Device(arch, "GPU", 0 if arch == "cpu" else 100))
    for name, weights in MAIN_FORMATS.items():
        for precision in weights.precisions:
            report = planner.explain(replace(PROBLEM, weights=name, precision=precision), 64)
            layer = report["layer"]
            assert "triton" in {t["backend"] for t in layer["candidates"] + layer["rejected"]}


def test_the_token_tile_grows_with_the_batch():
    def best(tokens):
        def estimate(layout):
            return sum(
                min(
                    tactic.estimate(PROBLEM, op, tokens, ADA)
                    for tactic in layout.tactics(PROBLEM, op)
                )
                for op in ("fc1", "fc2")
            )

        return min(TRITON.tilings(ADA, PROBLEM), key=estimate).token_tile

    assert (best(4), best(32768)) == (16, 128)


def test_only_a_skinny_linear_is_split():
    def best(n, tokens):
        problem = LinearProblem(n, 7168, "bfloat16", "bfloat16", "bfloat16")
        return min(triton_linears(ADA), key=lambda t: t.estimate(problem, tokens, 128)).splits

    assert best(64, 4) >= 16
    assert best(4096, 8192) == 1


def test_scratch_has_room_for_the_rows_where_sums_must_be_ordered():
    hopper = Device("sm_90", "Hopper", 132)
    unordered, ordered = (backends.scratch_bytes(d, PROBLEM, "triton", 100) for d in (hopper, ADA))
    assert ordered - unordered >= 2 * 100 * PROBLEM.top_k * PROBLEM.hidden


def test_listing_kernels_does_not_import_triton():
    script = (
        "import sys; from tests.support.triton_cases import LayerCase, LinearCase; "
        "print(len(LayerCase().specs + LinearCase().specs), 'triton' in sys.modules)"
    )
    assert run_python("-c", script) == "4 False\n"
