"""Compiles real kernels for sm_120a and sm_121a, with no GPU."""

import re
from dataclasses import replace

import pytest

from moe_gemm import GeGLU, ReLU2, SwiGLU
from moe_gemm.backends.cutedsl.decodings import DECODINGS
from moe_gemm.backends.registry import FAMILIES
from moe_gemm.backends.sm120.guest import GuestTactic
from moe_gemm.backends.sm120.kernels.spec import WarpSpec, WarpW4A4Spec
from moe_gemm.backends.sm120.tactics import WarpTactic, WarpTiling
from moe_gemm.cli import resources
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.verify.cases import kernels_of, rounds_for
from tests.checker import test_sm120
from tests.ptxsim.ptx_cache import compile_files
from tests.support import sass

pytest.importorskip("cutlass")
W4A4 = Problem(256, 256, 8, 8, 2, "bfloat16", SwiGLU(), "w4a4")
SM_REGISTERS, CTA_SHARED_BYTES = 64 * 1024, 101_376
ONE_PER_DECODER = {(each.decoder, key[1]): key for key, each in DECODINGS.items()}.values()


def faults(spec, cubin):
    ptx, usage = cubin.with_suffix(".ptx").read_text(), resources.read_usage(cubin)
    lines = sass.disassemble(cubin)
    found = {
        "spills": usage.stack_bytes > 0,
        "registers": not 0 < -(-usage.registers // 8) * 8 * spec.threads <= SM_REGISTERS,
        "shared memory": spec.shared_bytes > CTA_SHARED_BYTES,
        # All shared memory is dynamic, so the spec's count is the whole of it.
        "static shared memory": re.search(r"^\s*\.shared", ptx, re.MULTILINE),
        "a call into the driver": any(line.startswith("CALL.ABS") for line in lines),
    }
    if isinstance(spec, WarpSpec):
        wanted = spec.register_split or ()
        kept = re.findall(r"USETMAXREG.*(0x\w+)", "\n".join(lines))
        found["setmaxnreg"] = {int(count, 16) for count in kept} != set(wanted)
        # It waits for registers that must be among those with which the CTA started.
        found["the pool"] = wanted and 2 * wanted[0] + wanted[1] > 3 * usage.registers
        is_native = isinstance(spec, WarpW4A4Spec) and not spec.is_emulated
        found["FP4 tensor cores"] = any(line.startswith("OMMA.SF") for line in lines) != is_native
    return [name for name, is_found in found.items() if is_found]


def check(specs, arch, kernel_folder):
    cubins = compile_files(specs, arch, kernel_folder / "ptxsim")
    for cubin in cubins.values():
        assert f".target {arch}a" in cubin.with_suffix(".ptx").read_text()
    found = {spec.name: faults(spec, cubin) for spec, cubin in cubins.items()}
    assert found and {name: some for name, some in found.items() if some} == {}


@pytest.mark.every_compiler
def test_the_tightest_kernels_compile_for_sm_121(kernel_folder):
    w4a4 = WarpTactic(256, 128, 128).kernel(W4A4, "fc1")
    w8a8 = WarpTactic(256, 128, 64).kernel(replace(W4A4, weights="fp8", precision="w8a8"), "fc2")
    check([w4a4, w8a8], "sm_121", kernel_folder)


def test_the_checkers_kernels_compile_to_sound_code(kernel_folder):
    check(test_sm120.kernels("sm_120"), "sm_120", kernel_folder)


@pytest.mark.slow
@pytest.mark.parametrize("arch", FAMILIES["sm120"].archs)
@pytest.mark.parametrize(("weights", "precision"), ONE_PER_DECODER)
def test_every_tactic_compiles_within_an_sm(weights, precision, arch, kernel_folder):
    problem = replace(W4A4, weights=weights, precision=precision)
    check(kernels_of(rounds_for(problem, arch)[:1]), arch, kernel_folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"activation": GeGLU(), "biased": True, "dtype": "float16"},
        {"activation": ReLU2(), "biased": True, "deterministic": True},
        {"precision": "w4a16", "biased": True, "dtype": "float16"},
        {"weights": "fp8", "precision": "w8a8", "biased": True, "deterministic": True},
    ],
    ids=str,
)
def test_other_variants_compile_where_registers_are_scarce(change, kernel_folder):
    problem = replace(W4A4, **change)
    tactics = ((t, op) for op in GEMMS for t in WarpTiling(128).tactics(problem, op))
    specs = [t.kernel(problem, op) for t, op in tactics if not t.rejection(problem, op)]
    check(specs, "sm_120", kernel_folder)


@pytest.mark.slow
def test_the_emulation_compiles_for_hopper(kernel_folder):
    check([GuestTactic(256, 128, 128).kernel(W4A4, op) for op in GEMMS], "sm_90", kernel_folder)
