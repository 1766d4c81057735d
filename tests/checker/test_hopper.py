"""Our Hopper kernels give right results on an H100, so they must here, until a fault is planted."""

from dataclasses import replace

import pytest

from moe_gemm import GeGLU, ReLU2
from moe_gemm.backends.cutedsl import pipeline
from tests.ptxsim import layer, planting
from tests.ptxsim.__main__ import main
from tests.ptxsim.faults import Kind
from tests.ptxsim.layer_case import EXPERT_OFFSET, LayerCase
from tests.ptxsim.machine import Machine
from tests.ptxsim.planting import READS_EARLY, add_to_operand, finds, remove, skip_wait_before
from tests.ptxsim.ptx_cache import compile_ptx

pytest.importorskip("cutlass")
SMALL = LayerCase(seed=0, tokens=24, hidden=432, intermediate=80, experts=3, top_k=2)
SORT, FC1, FC2 = range(3)
NARROW = (128, 8, 2)
W4A4 = replace(SMALL, precision="w4a4", tokens=12, hidden=176)
RUNS = {
    "plain": (SMALL, NARROW),
    "an SM left free": (replace(SMALL, tokens=5, max_sms=1), NARROW),
    "one token": (replace(SMALL, seed=1, tokens=1, top_k=4), NARROW),
    "ReLU2, ordered": (
        replace(
            SMALL,
            seed=2,
            tokens=8,
            hidden=496,
            intermediate=112,
            activation=ReLU2(),
            deterministic=True,
        ),
        (256, 8, 1),
    ),
    "GeGLU, float16": (
        replace(SMALL, seed=3, tokens=70, hidden=176, activation=GeGLU(), dtype="float16"),
        (128, 64, 1),
    ),
    "W4A4, biases": (replace(W4A4, seed=4, biased=True), NARROW),
    "W4A4, NVFP4 input": (replace(W4A4, seed=5, tokens=4, quantized_x=True, biased=True), NARROW),
}


def tactics_for(case, n_tile, token_tile, ctas_per_sm):
    """FC1 has this N tile, and FC2 the other one if there are two. Its math warps add the rows."""
    wanted = (n_tile, token_tile, ctas_per_sm)
    pairs = layer.all_tactics(case)
    fc1, fc2 = next(p for p in pairs if (p[0].n_tile, p[0].token_tile, p[0].ctas_per_sm) == wanted)
    return fc1, replace(fc2, sends_rows=False)


def run(case, layout, cache_dir, sm_count=2, kernel=SORT, edit=str):
    """The error, and the forms that were executed."""
    tactics, machine = tactics_for(case, *layout), Machine(case.seed, sm_count)
    specs = layer.kernels(case, tactics)
    ptx = compile_ptx(specs, "sm_90", cache_dir)
    ptx[specs[kernel]] = edit(ptx[specs[kernel]])
    return layer.run_layer(case, tactics, ptx, machine), machine.forms


def kernels():
    return [s for c, layout in RUNS.values() for s in layer.kernels(c, tactics_for(c, *layout))]


@pytest.fixture(scope="module")
def cache(kernel_folder):
    """Compiles in one batch, to start the compiler only once."""
    compile_ptx(kernels(), "sm_90", kernel_folder / "ptxsim")
    return kernel_folder / "ptxsim"


def test_a_case_has_an_empty_expert_tails_and_foreign_ids():
    local = SMALL.inputs[1].flatten() - EXPERT_OFFSET
    counts = [int((local == expert).sum()) for expert in range(SMALL.experts)]
    assert min(counts) == 0 and max(counts) > 16 and any(count % 8 for count in counts)
    assert local.min() < 0 and local.max() >= SMALL.experts


@pytest.mark.every_compiler
@pytest.mark.parametrize("name", RUNS)
def test_the_layer_runs_clean_and_meets_its_bounds(name, cache):
    # Above zero, because the output is rounded: zero would mean that nothing was compared.
    assert 0 < run(*RUNS[name], cache)[0] <= 0.006


def test_several_sorting_ctas_and_fc2_in_slabs(cache, monkeypatch):
    case = replace(SMALL, hidden=1104, experts=2)
    monkeypatch.setattr(pipeline, "ROUTES_PER_SORT_CTA", 20)
    monkeypatch.setattr(pipeline, "SLAB_BYTES", 2 * case.tokens * 512)
    assert pipeline._slab_blocks(case.problem, 256, case.tokens) == 2
    assert 0 < run(case, NARROW, cache)[0] <= 0.006


BULK_LOAD = "cp.async.bulk.shared"
PLANTED = {
    "more bytes expected": (FC1, add_to_operand("mbarrier.arrive.expect_tx", 2, 16), Kind.DEADLOCK),
    "fewer bytes copied": (FC1, add_to_operand(BULK_LOAD, 2, -16), Kind.DEADLOCK),
    "64-byte swizzle": (FC1, add_to_operand("wgmma.mma_async", 2, 1 << 62, 64), Kind.WRONG_RESULT),
    "scales of the wrong K step": (
        FC2,
        planting.replace(r"(shf\.l\.wrap\.b32 [^;]*), 8;", r"\1, 0;"),
        Kind.WRONG_RESULT,
    ),
    "weights from too far on": (FC1, add_to_operand(BULK_LOAD, 1, 1 << 20, 64), Kind.OUT_OF_BOUNDS),
    "a misaligned gather": (FC1, add_to_operand("cp.async.cg", 1, 8, 64), Kind.MISALIGNED),
    "no wait for a full stage": (FC1, skip_wait_before("wgmma.fence"), READS_EARLY),
    "no wait for an empty stage": (FC1, skip_wait_before("cp.async.cg"), Kind.RACE),
    "no wait for the last wgmma": (FC2, remove("wgmma.wait_group.sync.aligned 0"), Kind.RACE),
    "no wait for the sort": (FC1, remove("griddepcontrol.wait"), READS_EARLY),
    "no barrier in the sort": (SORT, remove("bar.sync"), READS_EARLY),
    "no barrier after the inits": (FC1, remove("bar.sync"), READS_EARLY),
    "no warp barriers": (FC2, remove("bar.warp.sync"), Kind.RACE),
    "no release": (FC1, planting.replace(r"red\.release", "red.relaxed"), Kind.RACE),
    "no acquire": (FC2, planting.replace(r"ld\.acquire", "ld.relaxed"), Kind.RACE),
    "no announcement": (FC1, remove("red.release"), Kind.DEADLOCK),
    "no wgmma fence": (FC1, remove("wgmma.fence"), Kind.RACE),
    "no fence after the gather": (FC1, remove("fence.proxy.async"), Kind.PROXY_FENCE),
    "no fence after FC1": (FC2, remove("fence.proxy.async"), Kind.PROXY_FENCE),
    "a fence of the wrong space": (
        FC2,
        planting.replace(r"async\.global;", "async.shared::cta;"),
        Kind.PROXY_FENCE,
    ),
    "no cleared output": (FC1, remove("st.global.v4"), Kind.UNINITIALISED),
    "an unknown descriptor bit": (
        FC1,
        add_to_operand("wgmma.mma_async", 2, 1 << 49, 64),
        Kind.UNSUPPORTED,
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name, cache):
    kernel, edit, kind = PLANTED[name]
    with finds(kind):
        # On one SM, so that the rings go round.
        run(SMALL, NARROW, cache, 1, kernel, edit)


def test_the_command_prints_the_error_and_fails_on_a_fault(cache, monkeypatch, capsys):
    monkeypatch.setenv("MOE_GEMM_CACHE_DIR", str(cache))
    compiled_anyway = [tactics_for(SMALL, *NARROW)]
    monkeypatch.setattr(layer, "all_tactics", lambda _: compiled_anyway)
    sizes = "--tokens 3 --hidden 432 --intermediate 80 --experts 3 --top_k 2"
    arguments = f"--arch sm_90 --seed 5 {sizes} --all-tactics".split()
    assert main(arguments) == 0
    assert "relative error 0.00" in capsys.readouterr().out

    monkeypatch.setattr(layer, "EXPERT_OFFSET", EXPERT_OFFSET + 1)
    assert main(arguments) == 1
    assert "FAULT: wrong result" in capsys.readouterr().out
