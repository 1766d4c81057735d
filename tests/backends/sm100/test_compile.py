"""Compiles real kernels for sm_100a and sm_103a, with no GPU."""

import re
import struct
from dataclasses import replace
from itertools import product

import pytest

from moe_gemm import GeGLU, ReLU2, SwiGLU
from moe_gemm.backends.cutedsl.kernels.specs import SortSpec
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.cli import resources
from moe_gemm.ops.moe import Problem
from moe_gemm.verify.cases import kernels_of, rounds_for
from tests.ptxsim import flashinfer_cases
from tests.ptxsim.ptx_cache import compile_files
from tests.support import compare_flashinfer as compare
from tests.support import sass, scoreboards
from tests.support.cases import ROOT

pytest.importorskip("cutlass")
PLAIN = Problem(256, 256, 8, 8, 2, "bfloat16", SwiGLU(), "w4a4")
ARCHS = ("sm_100", "sm_103")
SM_REGISTERS, CTA_SHARED_BYTES, TMEM_COLUMNS = 64 * 1024, 227 * 1024, 512


def check(specs, arch, kernel_folder):
    for spec, cubin in compile_files(specs, arch, kernel_folder / "ptxsim").items():
        ptx, usage = cubin.with_suffix(".ptx").read_text(), resources.read_usage(cubin)
        assert f".target {arch}a" in ptx
        assert usage.stack_bytes == 0, f"{spec.name} spills"
        assert 0 < -(-usage.registers // 8) * 8 * spec.threads <= SM_REGISTERS, spec.name
        assert spec.shared_bytes <= CTA_SHARED_BYTES
        # All shared memory is dynamic, so the spec's count is the whole of it.
        assert not re.search(r"^\s*\.shared", ptx, re.MULTILINE), spec.name
        if isinstance(spec, Sm100Spec):
            (columns,) = re.findall(r"tcgen05\.alloc.*, (\d+);", ptx)
            assert int(columns) == spec.tmem_columns <= TMEM_COLUMNS
            assert ptx.count("tcgen05.mma") == 4 + 3  # A whole stage, and a short one.
            # Under every CuTeDSL, or the checker's arguments would not be the launch's.
            assert len(re.findall(r"^\s*\.param", ptx, re.MULTILINE)) == sum(
                len(group._fields) for group in spec.arguments
            )


@pytest.mark.parametrize(
    "arch", [pytest.param("sm_100", marks=pytest.mark.every_compiler), "sm_103"]
)
def test_every_tactic_compiles_within_an_sm_with_no_spills(arch, kernel_folder):
    specs = kernels_of(rounds_for(PLAIN, arch)[:1])
    assert sum(isinstance(spec, Sm100Spec) for spec in specs) == 18
    check(specs, arch, kernel_folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "activation", "biased"),
    list(product(ARCHS, [SwiGLU(), GeGLU(), ReLU2()], [False, True])),
    ids=str,
)
def test_so_does_every_variant(arch, activation, biased, kernel_folder):
    problem = replace(PLAIN, activation=activation, biased=biased)
    check(specs := kernels_of(rounds_for(problem, arch)), arch, kernel_folder)
    for spec, cubin in compile_files(specs, arch, kernel_folder / "ptxsim").items():
        if isinstance(spec, Sm100Spec):
            assert not scoreboards.early_hand_overs(scoreboards.read(cubin)), spec.name


def test_the_report_agrees_with_the_disassembler_and_shows_a_spill(kernel_folder, tmp_path):
    spec = Sm100Spec("swiglu", "nvfp4", 128, 16)
    cubin = compile_files([spec], "sm_100", kernel_folder / "ptxsim")[spec]
    registers = re.search(r"EIATTR_REGCOUNT.*?\.word\s+(0x\w+)", sass.nvdisasm(cubin), re.DOTALL)
    (kept := tmp_path / f"{spec.name}.cubin").write_bytes(cubin.read_bytes())
    _, row, flag = resources.report([spec], tmp_path)
    numbers = int(registers[1], 16), 0, spec.shared_bytes, spec.tmem_columns
    assert row.split() == [spec.name, *map(str, numbers)]
    assert flag == "CuTeDSL kernels that spill: none of 1"

    frame = re.compile(rb"(\x04\x11\x08\x00....)\0{4}", re.DOTALL)
    spilling = frame.sub(lambda match: match[1] + struct.pack("<I", 24), cubin.read_bytes())
    kept.write_bytes(spilling)
    _, row, flag = resources.report([spec, SortSpec()], tmp_path)
    assert (row.split()[2], flag) == ("24", "CuTeDSL kernels that spill: 1 of 1")


@pytest.mark.parametrize(
    ("spec", "fences"),
    [
        (Sm100Spec("swiglu", "nvfp4", 256, 256), (1, 2)),
        (Sm100Spec("atomic", "bfloat16", 256, 256, 2), (0, 0)),
    ],
    ids=["fc1", "fc2"],
)
def test_only_the_hand_over_to_fc2_has_device_wide_fences(spec, fences, kernel_folder):
    cubin = compile_files([spec], "sm_100", kernel_folder / "ptxsim")[spec]
    assert compare.device_fences(sass.disassemble(cubin)) == fences


@pytest.mark.every_compiler
@pytest.mark.parametrize(
    "spec",
    [
        Sm100Spec("swiglu", "nvfp4", 128, 16, splits_k=True),
        Sm100Spec("atomic", "bfloat16", 256, 256, 2),
    ],
    ids=["split", "pair"],
)
def test_an_accumulator_is_freed_only_after_its_load_has_ended(spec, kernel_folder):
    """Both free it before they need the sums, so nothing else makes them wait."""
    code = scoreboards.read(compile_files([spec], "sm_100", kernel_folder / "ptxsim")[spec])
    assert not scoreboards.early_hand_overs(code)
    (load,) = (each for each in code if each.text.startswith("LDTM"))
    hasty = [each._replace(wait_mask=each.wait_mask & ~(1 << load.signals)) for each in code]
    assert any(text.startswith("SYNCS.ARRIVE") for text in scoreboards.early_hand_overs(hasty))


def test_loops_are_counted_without_their_waits_slow_paths():
    listing = """
        .L_tile:
        MOV R0 ;
        .L_columns:
        LDTM.x32 R4 ;
        .L_waited:
        LDTM.x32 R36 ;
        BRA `(.L_columns) ;
        BRA `(.L_tile) ;
        .L_stage:
        UTCOMMA.4X ;
        UTCOMMA.4X ;
        BRA `(.L_stage) ;
        EXIT ;
        BRA `(.L_waited) ;
    """
    lines = [line.strip() for line in listing.splitlines()]
    assert compare.instructions_per_step(lines) == 1.5
    assert compare.instructions_per_tile(lines, 256) == 2 + 4 * 3


@pytest.mark.slow
@pytest.mark.skipif(not flashinfer_cases.is_installed(), reason=flashinfer_cases.NEEDS)
def test_the_docs_hold_the_comparison_with_flashinfer(kernel_folder):
    assert (
        compare.table(kernel_folder / "ptxsim")
        in (ROOT / "docs/internals/blackwell.md").read_text()
    )
