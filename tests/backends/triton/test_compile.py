"""The Triton kernels through the real compiler, for GPUs that need not be present."""

import re

import pytest

from moe_gemm.backends.triton.kernels import toolchain
from moe_gemm.backends.triton.kernels.decoders import DECODERS
from moe_gemm.backends.triton.kernels.specs import TritonLoop, reduce_spec, sort_spec
from moe_gemm.backends.triton.tiles import shared_bytes
from moe_gemm.jit import cache as kernel_cache
from moe_gemm.jit import naming
from moe_gemm.jit.cache import KernelCache
from tests.support import sass
from tests.support.triton_cases import (
    FURTHER_FORMATS,
    LINEAR_OPTIONS,
    LayerCase,
    LinearCase,
    every_linear_tile,
    every_tactic,
)

pytest.importorskip("triton")
from moe_gemm.backends.triton.kernels.build import binary_of, compile_spec

ARCHS = ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120"]


@pytest.fixture(autouse=True)
def triton_cache(monkeypatch, request):
    """By fingerprint, since Triton's own key does not cover a decoder that is passed in."""
    folder = request.config.cache.mkdir("triton") / naming.fingerprint(sort_spec())
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))


def loop_of(spec):
    constants = spec.constants
    decoder = next(
        d
        for d in DECODERS.values()
        if (str(d), d.pointee and d.granularity) == (constants["variant"], constants["granularity"])
    )
    sizes = (constants[name] for name in ("mma", "n_tile", "token_tile", "stage_k"))
    return TritonLoop(decoder, *sizes, spec.stages)


def check_compiles(spec, arch, folder):
    compiled = compile_spec(spec, arch)
    binary, ptx = binary_of(compiled), compiled.asm["ptx"]
    assert f".target {arch}" in ptx
    assert binary.threads == 32 * spec.warps
    assert binary.parameters >= len(spec.arguments[0]._fields)
    assert not re.search(r"atom\S*\.cas", ptx), spec.name
    if "decoder" not in spec.constants:
        return
    assert compiled.metadata.num_stages == spec.stages, spec.name
    budget = shared_bytes(loop_of(spec))
    assert binary.shared_bytes <= budget <= toolchain.shared_limit(arch), spec.name
    if "x" in spec.multiples:
        assert "cp.async.cg" in ptx, spec.name
    if spec.pointees["biases"] == "float32":
        assert not re.search(r"ld\.global\S*\.b16", ptx), spec.name
    if arch == "sm_90" and not loop_of(spec).decoder.is_plain:
        (folder / "kernel.cubin").write_bytes(binary.cubin)
        loops = sass.main_loops(sass.disassemble(folder / "kernel.cubin"))
        assert loops and not any(map(sass.overwrites_in_flight, loops)), spec.name


@pytest.mark.parametrize(
    "case",
    [
        LayerCase("w4a16", 16, arch="sm_80"),
        LayerCase("bf16", 128, arch="sm_89"),
        LayerCase("w4a16", 64, dtype="float16", arch="sm_90"),
        LayerCase("w4a16", 32, (128, 128), arch="sm_100"),
        LayerCase("bf16", 32, arch="sm_120"),
        LinearCase(splits=4, arch="sm_86"),
        LINEAR_OPTIONS[0],
        LayerCase("w4a16", 32, (128, 128), weights="mxfp4", arch="sm_90"),
        LinearCase("int4_zp_f16", (128, 64), k=416, arch="sm_90"),
        LinearCase("fp12", (128, 64), arch="sm_90"),
        LayerCase("w8a16", 16, (128, 128), arch="sm_80"),
        LayerCase("w8a8", 64, (128, 128), arch="sm_100"),
        LinearCase("fp8_channel", precision="w8a8", arch="sm_89"),
    ],
    ids=str,
)
def test_a_sample_compiles_within_its_budget(case, tmp_path):
    for spec in case.specs:
        check_compiles(spec, case.arch, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ARCHS)
def test_every_tactic_compiles_within_its_budget(arch, tmp_path):
    cases = every_tactic(lambda _: (1,), arch=arch) + every_linear_tile(arch=arch)
    # Each architecture has another part of the further formats' tactics.
    further = every_tactic(lambda _: (1,), FURTHER_FORMATS, arch=arch)
    cases += further[ARCHS.index(arch) :: len(ARCHS)]
    for spec in dict.fromkeys(spec for case in cases for spec in case.specs):
        check_compiles(spec, arch, tmp_path)


def test_the_cache_builds_them_in_a_worker_and_mends_them(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(kernel_cache, "_loaded", {})
    cache, spec = KernelCache(tmp_path, "sm_86"), reduce_spec("float16")
    cache.compile([spec], ptx_dir=tmp_path)
    assert ".target sm_86" in (tmp_path / f"{spec.name}.ptx").read_text()
    assert cache.missing([spec, sort_spec()]) == [sort_spec()]

    path = cache.find(spec)
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert cache.missing([spec]) == [spec]
    path.write_bytes(whole)
    (kernel,) = cache.load([spec])
    assert kernel._binary.cubin == (tmp_path / f"{spec.name}.cubin").read_bytes()


def test_another_triton_makes_other_files(monkeypatch):
    fingerprint, spec = naming._fingerprint.__wrapped__, sort_spec()
    before = fingerprint(type(spec))
    monkeypatch.setattr(toolchain, "version", lambda: "99.0")
    assert fingerprint(type(spec)) != before
