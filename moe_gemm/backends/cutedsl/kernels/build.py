"""Runs the compiler on one kernel. The kernel cache does so in a worker process."""

import importlib
import shlex
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

from cutlass import Float32, Int32, Int64, cute

from moe_gemm.backends.cutedsl.kernels.specs import Address
from moe_gemm.backends.cutedsl.kernels.toolchain import ENTRY_POINT
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.jit.worker import Built, answer_specs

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


def _build_in_scratch(spec: KernelSpec, arch: str) -> Built:
    with tempfile.TemporaryDirectory() as name:
        build(spec, arch, Path(name))
        return Built(*(Path(name, f"kernel.{kind}").read_bytes() for kind in ("o", "ptx", "cubin")))


def serve(pipe: Connection) -> None:
    """Builds the kernels that the parent process sends."""
    # tvm-ffi imports torch if it can, which would cost every worker seconds and is of no use here.
    sys.modules["torch"] = None  # type: ignore[assignment]
    answer_specs(pipe, _build_in_scratch)
