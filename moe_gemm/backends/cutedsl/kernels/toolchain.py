"""CuTeDSL, as the kernel cache sees it. Importing this does not load the compiler."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import ClassVar

from typing_extensions import override

from moe_gemm.jit.spec import Kernel, KernelSpec, Toolchain

ENTRY_POINT = "launch"
_PACKAGES = (
    "nvidia-cutlass-dsl",
    "nvidia-cutlass-dsl-libs-cu12",
    "nvidia-cutlass-dsl-libs-cu13",
    "apache-tvm-ffi",
)


def compiler_versions() -> dict[str, str]:
    """The installed packages that shape the machine code."""
    versions = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


class CuteToolchain(Toolchain):
    """Its objects hold host code too, so they depend on the host's processor."""

    title, suffix = "CuTeDSL", "o"
    worker = "moe_gemm.backends.cutedsl.kernels.build:serve"
    shared_source = Path(__file__).parent

    @override
    def versions(self) -> Mapping[str, str]:
        return {"machine": platform.machine(), **compiler_versions()}

    @override
    def load(self, spec: KernelSpec, path: Path, code: bytes) -> Kernel:
        # The import takes up to a second, and only GPU work needs it.
        from cutlass import cute  # noqa: PLC0415

        return getattr(cute.runtime.load_module(str(path), enable_tvm_ffi=True), ENTRY_POINT)


class CuteSpec:
    """A `KernelSpec` whose module holds `launch(spec, *arguments, grid, stream)`."""

    toolchain: ClassVar[Toolchain] = CuteToolchain()
