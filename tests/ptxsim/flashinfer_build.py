"""A program that compiles FlashInfer's Blackwell MoE kernels to PTX, with no GPU.

Arguments: the output path, `gather` or `finalize`, CTAs per MMA, the N tile, and top-k.
It writes the PTX there, and beside it the launch's threads and shared bytes.
"""

import importlib
import importlib.util
import json
import shlex
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from cutlass import BFloat16, Float4E2M1FN, Float8E4M3FN, Float32, Int32, cute

_KERNELS = "flashinfer.fused_moe.cute_dsl.blackwell.blockscaled_contiguous_"
_PACKAGES = ("", ".cute_dsl", ".fused_moe", ".fused_moe.cute_dsl", ".jit", ".quantization")


def import_kernel(name: str) -> ModuleType:
    """Skips the packages' `__init__` and the C++ builder, which need all of its dependencies."""
    root = Path(importlib.util.find_spec("flashinfer").origin).parent
    for suffix in _PACKAGES:
        package = sys.modules[f"flashinfer{suffix}"] = ModuleType(f"flashinfer{suffix}")
        package.__path__ = [str(root.joinpath(*suffix.split(".")))]
    builder = sys.modules["flashinfer.jit.moe_utils"] = ModuleType("flashinfer.jit.moe_utils")
    builder.gen_moe_utils_module = None
    return importlib.import_module(_KERNELS + name)


def build(path: Path, op: str, ctas: int, n_tile: int, top_k: int) -> None:
    shape = (16, (128 * ctas, n_tile), (ctas, 1))
    operands = [Float4E2M1FN, Float4E2M1FN, Float8E4M3FN, Float8E4M3FN]
    if op == "gather":
        module = import_kernel("gather_grouped_gemm_act_fusion")
        kernel = module.BlockScaledContiguousGatherGroupedGemmKernel(*shape, True, top_k)
        kinds, size_count = [*operands, Float4E2M1FN, Float8E4M3FN], 5
    else:
        module = import_kernel("grouped_gemm_finalize_fusion")
        kernel = module.Sm100BlockScaledContiguousGroupedGemmFinalizeFusionKernel(*shape)
        kinds, size_count = [*operands, BFloat16], 6
    pointers = [
        cute.runtime.make_ptr(kind, 1024, cute.AddressSpace.gmem, assumed_align=32)
        for kind in (*kinds, Float32, *[Int32] * 4, Float32)
    ]
    with tempfile.TemporaryDirectory() as folder:
        cute.compile(
            kernel.wrapper,
            *pointers,
            None,
            # Sizes are run-time arguments, so their values here do not matter.
            *[512] * size_count,
            tile_size=128 * ctas,
            scaling_vector_size=16,
            max_active_clusters=1,
            stream=cute.runtime.make_fake_stream(),
            options=f"--gpu-arch sm_100a --keep-ptx --dump-dir {shlex.quote(folder)}",
        )
        path.write_text(next(Path(folder).glob("*.ptx")).read_text())
    sizes = [kernel.threads_per_cta, kernel.shared_storage.size_in_bytes()]
    path.with_suffix(".json").write_text(json.dumps(sizes))


if __name__ == "__main__":
    build(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
