"""Hopper's kernels for FP8, MXFP4, INT4 and FP12 weights, and for 8-bit activations."""

from dataclasses import replace

import pytest

from moe_gemm import GeGLU, ReLU2
from tests.ptxsim import layer, planting
from tests.ptxsim.faults import KernelError, Kind
from tests.ptxsim.layer_case import LayerCase
from tests.ptxsim.machine import Machine
from tests.ptxsim.planting import finds, remove
from tests.ptxsim.ptx_cache import compile_ptx

pytest.importorskip("cutlass")
FP8 = LayerCase(0, 24, 432, 144, experts=3, top_k=2, precision="w8a8", weights="fp8")
MXFP4 = replace(FP8, seed=1, hidden=480, intermediate=160, precision="w4a8", weights="mxfp4")
FENCE_BEFORE_BULK_COPY = r"fence\.proxy\.async\.shared::cta;(?=((?!try_wait)[\s\S])*?expect_tx)"
RUNS = {
    "FP8 blocks": (FP8, "n256_s128_t16_c1_g128"),
    "FP8 blocks and an FP8 x": (replace(FP8, tokens=5, quantized_x=True), "n256_s128_t16_c1_g128"),
    "FP8 rows, ReLU2, ordered": (
        replace(FP8, tokens=6, weights="fp8_channel", activation=ReLU2(), deterministic=True),
        "n256_s128_t8_c1_g64",
    ),
    "MXFP4, biases": (replace(MXFP4, biased=True), "n128_s256_t32_c1_g64"),
    "NVFP4, float16, wide x": (
        replace(MXFP4, tokens=3, hidden=2064, weights="nvfp4", activation=GeGLU(), dtype="float16"),
        "n256_s128_t8_c2_g128",
    ),
    "FP8 blocks as W8A16": (replace(FP8, tokens=6, precision="w8a16"), "n256_k64_t8_c2"),
    "FP8 rows as W8A16, float16": (
        replace(FP8, tokens=6, weights="fp8_channel", precision="w8a16", dtype="float16"),
        "n256_k64_t8_c2",
    ),
    "MXFP4 as W4A16": (replace(MXFP4, tokens=6, precision="w4a16"), "n128_k256_t8_c2"),
    "INT4": (replace(MXFP4, tokens=6, weights="int4", precision="w4a16"), "n256_k128_t8_c2"),
    "FP12": (replace(FP8, tokens=6, weights="fp12", precision="w12a16"), "n256_k64_t8_c2"),
}


def tactics_for(case, fc1):
    return next(pair for pair in layer.all_tactics(case) if str(pair[0]) == fc1)


def kernels():
    return [s for case, fc1 in RUNS.values() for s in layer.kernels(case, tactics_for(case, fc1))]


@pytest.fixture(scope="module")
def ptx(kernel_folder):
    return compile_ptx(kernels(), "sm_90", kernel_folder / "ptxsim")


def run(name, ptx, sm_count=2):
    case, fc1 = RUNS[name]
    return layer.run_layer(case, tactics_for(case, fc1), ptx, Machine(case.seed, sm_count))


@pytest.mark.parametrize("name", RUNS)
def test_the_layer_runs_clean_and_meets_its_bounds(name, ptx):
    assert 0 < run(name, ptx) <= 0.006


PLANTED = {
    "x in the wrong order": ("sort", planting.replace(r"(shfl\.sync\.bfly[^;]*), 2,", r"\1, 4,")),
    "a wrong sign bit": ("fc1", planting.replace("0x80808080", "0x80808000")),
    "scales of the wrong token": ("fc2", planting.replace("5188", "9284")),
}


@pytest.mark.parametrize("name", PLANTED)
def test_wrong_arithmetic_is_found(name, ptx):
    kernel, edit = PLANTED[name]
    case, fc1 = RUNS["MXFP4, biases"]
    specs = [s for s in layer.kernels(case, tactics_for(case, fc1)) if s.name != "sort"]
    spec = next(spec for spec in specs if spec.name.startswith(kernel))
    with finds(Kind.WRONG_RESULT):
        run("MXFP4, biases", ptx | {spec: edit(ptx[spec])})


def test_a_run_is_awaited_before_it_is_added(ptx):
    case, fc1 = RUNS["FP8 blocks"]
    spec = tactics_for(case, fc1)[0].kernel(case.problem, "fc1")
    with finds(Kind.RACE):
        run("FP8 blocks", ptx | {spec: remove("wgmma.wait_group.sync.aligned 0")(ptx[spec])})


@pytest.mark.parametrize("op", ["fc1", "fc2"])
def test_a_stage_is_not_refilled_while_a_load_of_it_may_be_in_flight(op, ptx):
    """Without these fences, FP8 is wrong on an H100 whenever another kernel shares its SMs."""
    case, fc1 = RUNS["FP8 blocks"]
    spec = tactics_for(case, fc1)[op == "fc2"].kernel(case.problem, op)
    unfenced = planting.replace(FENCE_BEFORE_BULK_COPY, "")
    with pytest.raises(KernelError, match=r"this write .* with no fence after the read"):
        run("FP8 blocks", ptx | {spec: unfenced(ptx[spec])}, sm_count=1)
