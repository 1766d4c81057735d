"""A program that compiles FlashInfer's dense NVFP4 GEMM for sm_120a to PTX, with no GPU.

Its argument is the output path. Beside the PTX it writes the threads and the shared bytes.
"""

import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from cutlass import BFloat16, Float8E4M3FN, Float32, Uint8, cute

from tests.ptxsim.flashinfer_build import import_kernel


def _matrix(kind):
    shape = cute.sym_int(), cute.sym_int()
    return cute.runtime.make_fake_compact_tensor(kind, shape, stride_order=(1, 0), assumed_align=32)


def build(path: Path) -> None:
    module = import_kernel("gemm.kernels.dense_blockscaled_gemm_sm120_b12x")
    kernel = module.DenseGemmKernel(16, (128, 128), (1, 1))
    scales = cute.runtime.make_ptr(Float8E4M3FN, 1024, cute.AddressSpace.gmem, assumed_align=32)
    alpha = cute.runtime.make_fake_compact_tensor(Float32, (1,))
    # Sizes are run-time arguments, so their values here do not matter.
    arguments = [*map(_matrix, (Uint8, Uint8, BFloat16)), 4, 1, 12, 1, scales, scales, alpha, 1]
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch sm_120a --keep-ptx --dump-dir {shlex.quote(folder)}"
        cute.compile(kernel.wrapper, *arguments, cute.runtime.make_fake_stream(), options=options)
        shutil.copy(next(Path(folder).glob("*.ptx")), path.with_suffix(".ptx"))
    path.write_text(json.dumps([kernel.threads_per_cta, kernel.shared_storage.size_in_bytes()]))


if __name__ == "__main__":
    build(Path(sys.argv[1]))
