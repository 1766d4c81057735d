"""Runs the compiler on one kernel. As a program it is the worker of `moe_gemm.jit.cache`."""

import importlib
import pickle
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from cutlass import Float32, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels.specs import Address
from moe_gemm.backends.cutedsl.kernels.toolchain import ENTRY_POINT
from moe_gemm.jit import cache as kernel_cache
from moe_gemm.jit.spec import KernelSpec

_SCALARS = {Address: Int64, int: Int32, float: Float32}


def build(spec: KernelSpec, arch: str, folder: Path) -> None:
    """Writes `kernel.o`, `kernel.ptx` and `kernel.cubin` into an empty folder. Needs no GPU."""
    samples = [
        tuple(_SCALARS[kind](0) for kind in arguments.__annotations__.values())
        for arguments in spec.arguments
    ]
    compiled = cute.compile(
        importlib.import_module(spec.module).launch,
        spec,
        *samples,
        Int32(1),
        cute.runtime.make_fake_stream(),
        options=f"--enable-tvm-ffi --gpu-arch {arch}a --keep-ptx --keep-cubin "
        f"--dump-dir {shlex.quote(str(folder))}",
    )
    for suffix in (".ptx", ".cubin"):
        next(folder.glob(f"*{suffix}")).rename(folder / f"kernel{suffix}")
    compiled.export_to_c(str(folder / "kernel.o"), ENTRY_POINT)


def main() -> None:
    """Builds the kernels that the parent process names on standard input."""
    # tvm-ffi imports torch if it can, which would cost every worker seconds and is of no use here.
    sys.modules["torch"] = None  # type: ignore[assignment]
    specs, arch, folder, ptx_dir = pickle.load(sys.stdin.buffer)
    for spec in specs:
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            build(spec, arch, scratch)
            code = (scratch / "kernel.o").read_bytes()
            kernel_cache.save_object(folder / kernel_cache.file_name(spec, arch), code)
            if ptx_dir is not None:
                for suffix in ("ptx", "cubin"):
                    shutil.copy(scratch / f"kernel.{suffix}", ptx_dir / f"{spec.name}.{suffix}")


if __name__ == "__main__":
    main()
