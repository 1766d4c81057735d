"""Compiles real kernels for sm_90a, with no GPU."""

from dataclasses import replace

import pytest

from moe_gemm import GeGLU, ReLU2, SwiGLU
from moe_gemm.kernel_cache import KernelCache
from moe_gemm.kernels.specs import CombineSpec, SortSpec
from moe_gemm.problem import Problem
from moe_gemm.tactics import gemm_specs
from tests.compile import sass
from tests.tactics import tactic_pairs

pytest.importorskip("cutlass")
PLAIN = Problem(256, 256, 8, 8, 2, "bfloat16", SwiGLU())


def specs_of(problem):
    return [spec for pair in tactic_pairs(problem) for spec in gemm_specs(problem, *pair)]


def compile_and_read(specs, tmp_path):
    KernelCache(tmp_path, "sm_90").compile(specs, tmp_path)
    for spec in specs:
        assert ".target sm_90a" in (tmp_path / f"{spec.name}.ptx").read_text()
    found = {
        spec.name: sass.faults(tmp_path / f"{spec.name}.cubin", len(getattr(spec, "widths", ())))
        for spec in specs
    }
    return {name: faults for name, faults in found.items() if faults}


def test_every_tactic_compiles_to_sound_code(tmp_path):
    specs = [SortSpec(), CombineSpec("bfloat16"), CombineSpec("float16"), *specs_of(PLAIN)]
    assert compile_and_read(specs, tmp_path) == {}


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "float16"},
        {"hidden": 384, "intermediate": 128},
        {"activation": GeGLU(), "deterministic": True},
        {"activation": ReLU2(), "dtype": "float16", "hidden": 320, "intermediate": 64},
    ],
    ids=str,
)
def test_other_variants_compile_where_registers_are_scarce(tmp_path, change):
    scarce = {(256, 160, 1), (256, 16, 2), (128, 32, 2)}
    specs = specs_of(replace(PLAIN, **change))
    specs = [spec for spec in specs if (spec.n_tile, spec.token_tile, spec.ctas_per_sm) in scarce]
    assert len(specs) == 6
    assert compile_and_read(specs, tmp_path) == {}


def test_the_reader_sees_an_operand_overwritten_on_the_next_pass():
    def batch(register):
        return [
            f"HMUL2.BF16_V2 R{register + 1}, R4, R5 ;",
            f"HGMMA.64x8x16.F32.BF16 R24, R{register}, gdesc[UR4], R24, gsb0 ;",
            "WARPGROUP.DEPBAR.LE gsb0, 0x1 ;",
        ]

    assert sass.overwrites_in_flight(batch(32)) == [batch(32)[0]]
    assert sass.overwrites_in_flight(batch(32) + batch(36)) == []
