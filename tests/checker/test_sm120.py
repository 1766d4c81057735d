"""The warp-MMA family, as it is built for sm_120 and, with its emulation, for Hopper."""

from dataclasses import replace
from typing import NamedTuple

import pytest

from autotune import Device
from moe_gemm import GeGLU, ReLU2
from moe_gemm.backends.registry import FAMILIES
from moe_gemm.formats.registry import FORMATS
from tests.checker import test_split_k
from tests.checker.test_formats import FENCE_BEFORE_BULK_COPY
from tests.ptxsim import layer, planting
from tests.ptxsim.faults import Kind
from tests.ptxsim.layer_case import LayerCase
from tests.ptxsim.machine import Machine
from tests.ptxsim.planting import finds, remove
from tests.ptxsim.ptx_cache import compile_ptx
from tests.support.tactics import pairs_under

pytest.importorskip("cutlass")
W4A16 = LayerCase(0, tokens=14, hidden=272, intermediate=80, experts=3, top_k=2, arch="sm_120")
W4A4 = replace(W4A16, precision="w4a4")
ON_HOPPER = {"arch": "sm_90", "backend": "warp_mma"}


def pairs_of(case):
    tilings = case.family.tilings(Device(case.arch, "PTX checker", 2), case.problem)
    fitting = (tiling for tiling in tilings if case.tokens <= tiling.max_tokens)
    return [pair for tiling in fitting for pair in pairs_under(tiling, case.problem)]


class Run(NamedTuple):
    """FC2 has the other N tile."""

    case: LayerCase
    fc1: str

    @property
    def tactics(self):
        return next(pair for pair in pairs_of(self.case) if str(pair[0]) == self.fc1)


RUNS = {
    "W4A16": Run(W4A16, "n256_k64_t8_warp"),
    # Each scale block spans two warps, and the ring goes round within a tile.
    "W4A4": Run(replace(W4A4, tokens=24, hidden=816, biased=True), "n128_k64_t32_warp"),
    "W4A4, emulated": Run(replace(W4A4, seed=1, tokens=5, **ON_HOPPER), "n256_k64_t8_warp"),
    "W8A8": Run(replace(W4A16, tokens=6, weights="fp8", precision="w8a8"), "n128_k128_t8_warp"),
}
FC1, FC2 = 1, 2


def kernels(arch):
    runs = (run for run in RUNS.values() if run.case.arch == arch)
    return [spec for run in runs for spec in layer.kernels(run.case, run.tactics)]


@pytest.fixture(scope="module")
def cache(kernel_folder):
    """Compiles in one batch, to start the compiler only once."""
    compile_ptx(kernels("sm_120"), "sm_120", kernel_folder / "ptxsim")
    return kernel_folder / "ptxsim"


def execute(case, tactics, cache, kernel=FC1, edit=str):
    """The error, and the forms that ran."""
    specs, machine = layer.kernels(case, tactics), Machine(case.seed, 2, arch=case.arch)
    ptx = compile_ptx(specs, case.arch, cache)
    ptx[specs[kernel]] = edit(ptx[specs[kernel]])
    return layer.run_layer(case, tactics, ptx, machine), machine.forms


@pytest.mark.parametrize("name", RUNS)
def test_the_layer_runs_clean_and_meets_its_bounds(name, cache):
    error, forms = execute(RUNS[name].case, RUNS[name].tactics, cache)
    assert 0 < error <= 0.006
    assert any("block_scale" in form for form in forms) == (name == "W4A4")
    assert not any("wgmma" in form or "shared::cluster" in form for form in forms)


SWAPPED_SCALES = planting.replace(r"(%\w+), \{0, 0\}, (%\w+), \{0, 0\}", r"\2, {0, 0}, \1, {0, 0}")
PLANTED = {
    "tokens that are not transposed": (
        "W4A16",
        FC2,
        planting.replace(r"(ldmatrix\S*)\.trans", r"\1"),
        Kind.WRONG_RESULT,
    ),
    "the tokens' scales for the weights": (
        "W4A4",
        FC2,
        SWAPPED_SCALES,
        {Kind.WRONG_RESULT, Kind.UNINITIALISED},
    ),
    "no warp barriers": ("W4A4", FC1, remove("bar.warp.sync"), Kind.RACE),
    "no fence before a stage is refilled": (
        "W8A8",
        FC1,
        planting.replace(FENCE_BEFORE_BULK_COPY, ""),
        Kind.PROXY_FENCE,
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_found(name, cache):
    run, kernel, edit, kind = PLANTED[name]
    with finds(kind):
        execute(RUNS[run].case, RUNS[run].tactics, cache, kernel, edit)


LONG = replace(W4A4, tokens=2, experts=2, hidden=1552, intermediate=48)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["w4a4", "w4a16"])
def test_k_is_split(precision, cache):
    fc1 = replace(LONG, precision=precision, biased=True)
    fc2 = replace(fc1, hidden=112, intermediate=1552)
    test_split_k.execute(test_split_k.Run(fc1, "n128_k64_t8_warp_split", ([2], [])), cache)
    test_split_k.execute(test_split_k.Run(fc2, "n256_k128_t8_warp", ([], [2])), cache)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"hidden": 496, "intermediate": 240},
        {"activation": ReLU2(), "biased": True, "deterministic": True, "quantized_x": True},
        {"activation": GeGLU(), "dtype": "float16", "hidden": 112, **ON_HOPPER},
    ],
    ids=["long stages", "ReLU2, an NVFP4 x, ordered", "emulated"],
)
def test_every_w4a4_tactic(change, cache):
    case = replace(W4A4, tokens=120, experts=2, **change)
    for tactics in pairs_of(case):
        assert 0 < execute(case, tactics, cache)[0] <= 0.006, tactics


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "precision"), FAMILIES["sm120"].packings)
def test_every_format_in_a_wide_tile_and_in_the_direct_kernels(weights, precision, cache):
    size = 160 + -160 % FORMATS[weights].size_multiple
    case = replace(W4A16, weights=weights, precision=precision, hidden=size, intermediate=size)
    many, few = replace(case, tokens=50, experts=2), replace(case, tokens=3)
    runs = [(many, pair) for pair in pairs_of(many) if pair[0].token_tile == 64]
    runs += [(few, pair) for pair in pairs_of(few) if pair[0].n_tile is None]
    for each, tactics in runs:
        assert 0 < execute(each, tactics, cache)[0] <= 0.006, tactics
