"""A program that compiles FlashInfer's Blackwell kernels to PTX, with no GPU.

Its argument is a JSON list. Each item has the output path, the fields of a `Variant`, and top-k.
It writes the PTX there, and beside it the cubin, and the threads, shared bytes and stages.
"""

import importlib
import json
import shlex
import shutil
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from types import ModuleType

from cutlass import BFloat16, Float4E2M1FN, Float8E4M3FN, Float32, Int32, Uint8, cute

_MOE = "fused_moe.cute_dsl.blackwell.blockscaled_contiguous_"
_PACKAGES = ("", ".cute_dsl", ".fused_moe", ".fused_moe.cute_dsl", ".jit", ".quantization")
_PACKAGES += (".gemm", ".gemm.kernels", ".gemm.kernels.cute_dsl")


def import_kernel(name: str) -> ModuleType:
    """Skips the packages' `__init__` and the C++ builder, which need all of its dependencies."""
    root = Path(metadata.distribution("flashinfer-python").locate_file("flashinfer"))
    for suffix in _PACKAGES:
        package = sys.modules[f"flashinfer{suffix}"] = ModuleType(f"flashinfer{suffix}")
        package.__path__ = [str(root.joinpath(*suffix.split(".")))]
    builder = sys.modules["flashinfer.jit.moe_utils"] = ModuleType("flashinfer.jit.moe_utils")
    builder.gen_moe_utils_module = None
    return importlib.import_module(f"flashinfer.{name}")


def _pointer(kind):
    return cute.runtime.make_ptr(kind, 1024, cute.AddressSpace.gmem, assumed_align=32)


def _moe(op: str, ctas: int, n_tile: int, top_k: int) -> tuple:
    shape = (16, (128 * ctas, n_tile), (ctas, 1))
    operands = [Float4E2M1FN, Float4E2M1FN, Float8E4M3FN, Float8E4M3FN]
    if op == "gather":
        module = import_kernel(_MOE + "gather_grouped_gemm_act_fusion")
        kernel = module.BlockScaledContiguousGatherGroupedGemmKernel(*shape, True, top_k)
        kinds, size_count = [*operands, Float4E2M1FN, Float8E4M3FN], 5
    else:
        module = import_kernel(_MOE + "grouped_gemm_finalize_fusion")
        kernel = module.Sm100BlockScaledContiguousGroupedGemmFinalizeFusionKernel(*shape)
        kinds, size_count = [*operands, BFloat16], 6
    pointers = map(_pointer, (*kinds, Float32, *[Int32] * 4, Float32))
    named = {"tile_size": 128 * ctas, "scaling_vector_size": 16, "max_active_clusters": 1}
    # Sizes are run-time arguments, so their values here do not matter.
    arguments = [*pointers, None, *[512] * size_count]
    return kernel, arguments, {**named, "stream": cute.runtime.make_fake_stream()}


def _dense(ctas: int, n_tile: int, groups: int, steps: int) -> tuple:
    def matrix(kind):
        shape = cute.sym_int(), cute.sym_int()
        options = {"stride_order": (1, 0), "assumed_align": 32}
        return cute.runtime.make_fake_compact_tensor(kind, shape, **options)

    module = import_kernel("gemm.kernels.dense_blockscaled_gemm_sm100")
    shape = (128 * ctas, n_tile), (ctas, groups)
    kernel = module.Sm100BlockScaledPersistentDenseGemmKernel(16, *shape)
    # Its constructor takes only 4 or 8, so it is never in service with shorter stages.
    kernel.mma_inst_tile_k = steps
    alpha = cute.runtime.make_fake_compact_tensor(Float32, (1,))
    arguments = [*map(matrix, (Uint8, Uint8, BFloat16)), 4, 1, 12, 1]
    arguments += [*map(_pointer, [Float8E4M3FN] * 2), alpha, 1, cute.runtime.make_fake_stream()]
    return kernel, arguments, {}


def _low_latency(n_tile: int, splits: int, steps: int) -> tuple:
    module = import_kernel("gemm.kernels.cute_dsl.low_latency_blockscaled_gemm")
    # It aligns its stages to 128 bytes only. With five, they are in step with the 32-byte swizzle.
    stages, scale_stages = 5, 1
    kernel = module.LowLatencyBlockscaledGemmKernel(
        Float32, (128, n_tile, 64 * steps), stages, scale_stages, split_k=splits, use_scale=True
    )
    kinds = [Float4E2M1FN, Float8E4M3FN, Float4E2M1FN, Float8E4M3FN, BFloat16, Float32]
    sizes = tuple(Int32(512) for _ in "mnkl")
    return kernel, [*map(_pointer, kinds), None, sizes, cute.runtime.make_fake_stream()], {}


def build(path: Path, op: str, ctas: int, n_tile: int, groups: int, steps: int, top_k: int) -> None:
    if op == "low_latency":
        kernel, arguments, named = _low_latency(n_tile, groups, steps)
    elif op == "dense":
        kernel, arguments, named = _dense(ctas, n_tile, groups, steps)
    else:
        kernel, arguments, named = _moe(op, ctas, n_tile, top_k)
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch sm_100a --keep-ptx --keep-cubin --dump-dir {shlex.quote(folder)}"
        cute.compile(getattr(kernel, "wrapper", kernel), *arguments, **named, options=options)
        for suffix in (".ptx", ".cubin"):
            shutil.copy(next(Path(folder).glob(f"*{suffix}")), path.with_suffix(suffix))
    # The low-latency kernel allocates piece by piece, so it gets all that a CTA can have.
    shared_bytes = 227 * 1024 if op == "low_latency" else kernel.shared_storage.size_in_bytes()
    sizes = [kernel.threads_per_cta, shared_bytes, kernel.num_ab_stage]
    path.with_suffix(".json").write_text(json.dumps(sizes))


if __name__ == "__main__":
    for name, *options in json.loads(sys.argv[1]):
        build(Path(name), *options)
