"""The direct kernels, which take a few tokens with no sort, and FC2's bulk copies."""

from dataclasses import replace

import pytest
import torch

from moe_gemm import GeGLU, ReLU2
from moe_gemm.backends.sm90.a16_tactics import Sm90Tactic
from moe_gemm.backends.sm90.direct import Sm90DirectTactic
from moe_gemm.ops.reference import run_experts
from tests.ptxsim import layer
from tests.ptxsim.faults import Kind
from tests.ptxsim.layer_case import LayerCase, check_accuracy
from tests.ptxsim.machine import Machine
from tests.ptxsim.planting import READS_EARLY, finds, remove
from tests.ptxsim.ptx_cache import compile_ptx

pytest.importorskip("cutlass")
FEW = LayerCase(seed=0, tokens=7, hidden=432, intermediate=80, experts=3, top_k=2)
WIDE, NARROW = (
    (Sm90DirectTactic(32), Sm90DirectTactic(32)),
    (Sm90DirectTactic(32), Sm90DirectTactic(16)),
)
BULK = Sm90Tactic(128, 64, 64, 1), Sm90Tactic(256, 64, 64, 1, sends_rows=True)
MANY = replace(FEW, seed=3, tokens=70, hidden=304, activation=GeGLU(), dtype="float16")
BIASED = replace(FEW, seed=1, tokens=2, top_k=4, biased=True, activation=ReLU2(), dtype="float16")
FP8 = replace(FEW, tokens=3, weights="fp8", precision="w8a8")
EIGHT_BIT = replace(FP8, hidden=416, intermediate=96)
RUNS = {
    "several groups": (FEW, WIDE, 2),
    "idle CTAs, biases, an expert named twice": (replace(BIASED, hidden=1232), WIDE, 5),
    "more routes than a warp has lanes, and more steps": (
        LayerCase(2, tokens=8, hidden=672, intermediate=160, experts=12, top_k=10, weights="mxfp4"),
        NARROW,
        1,
    ),
    "FP8 blocks": (replace(FP8, intermediate=144), NARROW, 2),
    "FP8 rows, float16, biases": (
        replace(BIASED, weights="fp8_channel", precision="w8a8"),
        WIDE,
        2,
    ),
    "MXFP4 as W4A8": (replace(EIGHT_BIT, weights="mxfp4", precision="w4a8"), NARROW, 2),
    "NVFP4 as W4A8": (replace(FP8, weights="nvfp4", precision="w4a8"), NARROW[::-1], 2),
    "BF16": (replace(FP8, weights="bf16", precision="bf16", activation=ReLU2()), NARROW, 2),
    "INT4 as AWQ has it": (
        replace(FEW, tokens=3, hidden=256, intermediate=128, weights="int4_g128_zp_f16"),
        NARROW,
        2,
    ),
    "bulk copies": (MANY, BULK, 1),
}
FC1, FC2 = -2, -1


def kernels():
    return [spec for case, tactics, _ in RUNS.values() for spec in layer.kernels(case, tactics)]


@pytest.fixture(scope="module")
def cache(kernel_folder):
    compile_ptx(kernels(), "sm_90", kernel_folder / "ptxsim")
    return kernel_folder / "ptxsim"


def run(name, cache, kernel=FC1, edit=str):
    case, tactics, sm_count = RUNS[name]
    specs = layer.kernels(case, tactics)
    ptx = compile_ptx(specs, "sm_90", cache)
    ptx[specs[kernel]] = edit(ptx[specs[kernel]])
    return layer.run_layer(case, tactics, ptx, Machine(case.seed, sm_count))


def run_changed(cache, **changes):
    """The call once it has run, and what torch makes of it."""
    launcher = layer.make_pipeline(FEW, WIDE, 2)
    call = layer.make_call(FEW, launcher)._replace(**changes)
    ptx = compile_ptx(layer.kernels(FEW, WIDE), "sm_90", cache)
    layer.simulate(launcher, call, ptx, Machine(0, 2))
    inputs = call.x, call.local_ids(), call.factors(), None, torch.float64
    return call, run_experts(FEW.problem, launcher.weights, *inputs)


@pytest.mark.every_compiler
@pytest.mark.parametrize("name", RUNS)
def test_the_layer_runs_clean_and_meets_its_bounds(name, cache):
    assert 0 < run(name, cache) <= 0.006


def test_an_expert_map_replaces_the_offset(cache):
    slots = torch.tensor([1, -1, 7, 2, 0, 2, 1, -1, -1], dtype=torch.int32)
    call, expected = run_changed(cache, expert_map=slots)
    assert check_accuracy(call.out, expected) > 0


def test_with_no_local_route_the_output_is_zeros(cache):
    ids = torch.full((FEW.tokens, FEW.top_k), (1 << 32) + 4)
    call, _ = run_changed(cache, ids=ids, weights=torch.full(ids.shape, torch.nan))
    assert call.out.unique().tolist() == [0.0]


PLANTED = {
    "no wait for a stage": ("several groups", FC1, remove("cp.async.wait_group"), READS_EARLY),
    "no wait for FC1": ("several groups", FC2, remove("griddepcontrol.wait"), READS_EARLY),
    "no warp barriers": ("several groups", FC1, remove("bar.warp.sync"), Kind.RACE),
    "no wait for the copies": ("bulk copies", FC2, remove("cp.async.bulk.wait_group"), Kind.RACE),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name, cache):
    run_name, kernel, edit, kind = PLANTED[name]
    with finds(kind):
        run(run_name, cache, kernel, edit)
