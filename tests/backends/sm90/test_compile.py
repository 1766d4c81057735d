"""Compiles real kernels for sm_90a, with no GPU."""

from dataclasses import replace

import pytest

from moe_gemm import GeGLU, ReLU2, SwiGLU
from moe_gemm.backends.cutedsl.family import gemm_specs
from moe_gemm.backends.cutedsl.kernels.specs import CombineSpec
from moe_gemm.backends.sm90.direct import Sm90DirectTiling
from moe_gemm.ops.moe import GEMMS, Problem
from tests.checker import test_direct, test_formats, test_hopper, test_wide_tiles
from tests.ptxsim.ptx_cache import compile_files
from tests.support import sass
from tests.support.every_value import INT4_KERNELS
from tests.support.tactics import tactic_pairs

pytest.importorskip("cutlass")
PLAIN = Problem(256, 256, 8, 8, 2, "bfloat16", SwiGLU())
SCARCE = {(256, 160, 1), (256, 8, 2), (128, 32, 2)}
"""N tile, token tile and CTAs per SM of the tactics that have the fewest registers to spare."""


def specs_of(problem):
    return [spec for pair in tactic_pairs(problem) for spec in gemm_specs(problem, *pair)]


def scarce_specs(problem):
    specs = {s for s in specs_of(problem) if (s.n_tile, s.token_tile, s.ctas_per_sm) in SCARCE}
    plain = [spec for spec in specs if not spec.sends_rows and not spec.multicasts]
    assert len(plain) == 2 * len(SCARCE) - problem.w4a4
    direct = [
        (t, op)
        for d in Sm90DirectTiling.offered(problem)
        for op in GEMMS
        for t in d.tactics(problem, op)
    ]
    return [*specs, *(t.kernel(problem, op) for t, op in direct if not t.rejection(problem, op))]


def compile_and_read(specs, kernel_folder):
    found = {}
    for spec, cubin in compile_files(specs, "sm_90", kernel_folder / "ptxsim").items():
        assert ".target sm_90a" in cubin.with_suffix(".ptx").read_text()
        found[spec.name] = sass.faults(cubin, len(getattr(spec, "widths", ())))
    return {name: faults for name, faults in found.items() if faults}


@pytest.mark.every_compiler
def test_the_checkers_kernels_and_the_tightest_compile_to_sound_code(kernel_folder):
    specs = [CombineSpec("float16"), *test_hopper.kernels(), *scarce_specs(PLAIN)]
    specs += test_formats.kernels() + test_direct.kernels() + test_wide_tiles.kernels()
    assert compile_and_read(specs, kernel_folder) == {}


@pytest.mark.slow
def test_every_tactic_compiles_to_sound_code(kernel_folder):
    assert compile_and_read(specs_of(PLAIN), kernel_folder) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float16"},
        {"hidden": 384, "intermediate": 128},
        {"activation": GeGLU(), "deterministic": True},
        {"activation": ReLU2(), "dtype": "float16", "hidden": 320, "intermediate": 64},
        {"biased": True},
        {"biased": True, "weights": "mxfp4", "dtype": "float16"},
        *({"weights": weights} for weights in INT4_KERNELS),
        {"precision": "w4a4"},
        {"precision": "w4a4", "activation": GeGLU(), "biased": True},
        {"weights": "bf16", "precision": "bf16", "biased": True},
    ],
    ids=str,
)
def test_other_variants_compile_where_registers_are_scarce(kernel_folder, change):
    assert compile_and_read(scarce_specs(replace(PLAIN, **change)), kernel_folder) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("weights", "precision"),
    [
        ("mxfp4", "w4a16"),
        ("mxfp4", "w4a8"),
        ("nvfp4", "w4a8"),
        ("fp8", "w8a8"),
        ("int4", "w4a16"),
        ("fp12", "w12a16"),
    ],
)
def test_every_tactic_of_other_formats_compiles_to_sound_code(kernel_folder, weights, precision):
    specs = specs_of(replace(PLAIN, weights=weights, precision=precision))
    assert compile_and_read(specs, kernel_folder) == {}


def test_the_reader_sees_an_operand_overwritten_on_the_next_pass():
    def batch(register):
        return [
            f"HMUL2.BF16_V2 R{register + 1}, R4, R5 ;",
            f"HGMMA.64x8x16.F32.BF16 R24, R{register}, gdesc[UR4], R24, gsb0 ;",
            "WARPGROUP.DEPBAR.LE gsb0, 0x1 ;",
        ]

    assert sass.overwrites_in_flight(batch(32)) == [batch(32)[0]]
    assert sass.overwrites_in_flight(batch(32) + batch(36)) == []
