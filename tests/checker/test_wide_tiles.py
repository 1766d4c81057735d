"""What Hopper adds for experts with many rows: the rescaling pass, pairs, and the widest tile."""

from dataclasses import replace

import pytest

from tests.ptxsim import layer, planting
from tests.ptxsim.faults import Kind
from tests.ptxsim.layer_case import LayerCase
from tests.ptxsim.machine import Machine
from tests.ptxsim.planting import READS_EARLY, finds, remove
from tests.ptxsim.ptx_cache import compile_ptx

pytest.importorskip("cutlass")
FP8 = LayerCase(0, 100, 272, 272, experts=3, top_k=2, precision="w8a8", weights="fp8")
MXFP4 = replace(FP8, seed=1, hidden=480, intermediate=160, precision="w4a8", weights="mxfp4")
BF16 = replace(FP8, seed=2, hidden=400, intermediate=144, precision="bf16", weights="bf16")
RUNS = {
    "FP8, rescaled, in pairs": (FP8, "n256_s128_t128_c1_g128_rescaled_pair", 32),
    "BF16 in pairs": (BF16, "n256_k64_t160_c1_pair", 32),
    "MXFP4, the widest tile": (MXFP4, "n128_s512_t192_c1_g64_rescaled", 192),
}
"""A narrower token tile than the tactic's own gives a pair tiles to share, with few tokens."""
PAIRS = "FP8, rescaled, in pairs"


def tactics_for(name):
    case, fc1_name, token_tile = RUNS[name]
    fc1, fc2 = next(pair for pair in layer.all_tactics(case) if str(pair[0]) == fc1_name)
    return tuple(replace(t, token_tile=token_tile) for t in (fc1, fc1 if fc1.multicasts else fc2))


def kernels():
    return [s for name, (case, *_) in RUNS.items() for s in layer.kernels(case, tactics_for(name))]


@pytest.fixture(scope="module")
def ptx(kernel_folder):
    return compile_ptx(kernels(), "sm_90", kernel_folder / "ptxsim")


def run(name, ptx, sm_count=2):
    """The error, and the forms that were executed."""
    case, machine = RUNS[name][0], Machine(0, sm_count)
    return layer.run_layer(case, tactics_for(name), ptx, machine), machine.forms


@pytest.mark.parametrize("name", RUNS)
def test_the_layer_runs_clean_and_meets_its_bounds(name, ptx):
    error, forms = run(name, ptx, sm_count=4)
    assert 0 < error <= 0.006
    assert any("multicast" in form for form in forms) == ("pairs" in name)
    assert any(form.endswith("e4m3x2.f16x2") for form in forms) == ("BF16" not in name)


WAIT_FOR_PARTNER = r"(generic\.release[^}]*?arrive\.relaxed[^}]*?)mbarrier\.try_wait[^;]*;"
PLANTED = {
    "codes that keep their old scale": (
        "rescale",
        planting.replace(r"@\S+ st\.global\.v4[^;]*;", ""),
        Kind.WRONG_RESULT,
    ),
    "no acquire of FC1's tile": (
        "rescale",
        planting.replace(r"ld\.acquire", "ld.relaxed"),
        Kind.RACE,
    ),
    "no announcement to FC2": ("rescale", remove("red.release"), Kind.DEADLOCK),
    "no wait for the other loader": (
        "fc1",
        planting.replace(WAIT_FOR_PARTNER, r"\1mov.pred over, -1;"),
        READS_EARLY,
    ),
    "a rank in the descriptor": (
        "fc2",
        planting.replace(r"(and\.b32[^;]*)\b(262143|16383);", r"\1-1;"),
        {*READS_EARLY, Kind.WRONG_RESULT},
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name, ptx):
    kernel, edit, kind = PLANTED[name]
    spec = next(s for s in layer.kernels(FP8, tactics_for(PAIRS)) if s.name.startswith(kernel))
    with finds(kind):
        run(PAIRS, ptx | {spec: edit(ptx[spec])})
