"""What is known of Triton and its targets without importing it."""

import re
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.version import Version
from typing_extensions import override

from moe_gemm.backends.triton.kernels.binary import Binary
from moe_gemm.jit.spec import Kernel, KernelSpec, Toolchain

DISTRIBUTIONS = ("triton", "pytorch-triton", "triton-nightly")
"""The names under which Triton is installed."""
OLDEST_VERSION = (3, 6)
OLDEST_CAPABILITY = 80
OLDEST_FP8_CAPABILITY = 89
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_LEAST_SHARED_KIB = 99


@cache
def version() -> str | None:
    """Returns the installed version, or None."""
    found = (wheel for name in DISTRIBUTIONS for wheel in metadata.distributions(name=name))
    return next((wheel.version for wheel in found), None)


def capability(arch: str) -> int:
    """90 for `sm_90`, and 0 for what is not an NVIDIA GPU."""
    match = re.fullmatch(r"sm_(\d+)", arch)
    return int(match[1]) if match else 0


def mma_kind(capability: int) -> str:
    """The tensor-core instruction that Triton uses: `wgmma`, `tcgen05` or `sync`."""
    return {9: "wgmma", 10: "tcgen05", 11: "tcgen05"}.get(capability // 10, "sync")


def multiplies_fp8(arch: str) -> bool:
    """Whether its tensor cores take FP8."""
    return capability(arch) >= OLDEST_FP8_CAPABILITY


def lacks_atomics(arch: str) -> bool:
    """Whether adding bfloat16 to memory takes a slow loop, so that all sums are ordered."""
    return 0 < capability(arch) < 90


def shared_limit(arch: str) -> int:
    """The most shared memory that a CTA can have, in bytes."""
    return 1024 * _SHARED_KIB.get(capability(arch), _LEAST_SHARED_KIB)


@cache
def rejection(arch: str, *, with_fp8: bool = False) -> str | None:
    """Why no Triton kernel, or none with FP8 activations, can run on this architecture, or None."""
    if capability(arch) < OLDEST_CAPABILITY:
        return f"the Triton kernels need sm_{OLDEST_CAPABILITY} or later, and the device is {arch}"
    if with_fp8 and not multiplies_fp8(arch):
        return f"FP8 activations need sm_{OLDEST_FP8_CAPABILITY} or later, and the device is {arch}"
    installed = version()
    if installed is None:
        return "Triton is not installed"
    if Version(installed).release < OLDEST_VERSION:
        return f"needs Triton {'.'.join(map(str, OLDEST_VERSION))} or later, not {installed}"
    return None


class TritonToolchain(Toolchain):
    """Its objects hold no host code."""

    title, suffix = "Triton", "bin"
    worker = "moe_gemm.backends.triton.kernels.build:serve"
    shared_source = Path(__file__).parent

    @override
    def versions(self) -> Mapping[str, str]:
        return {"triton": version() or "none"}

    @override
    def load(self, spec: KernelSpec, path: Path, code: bytes) -> Kernel:
        # The driver's bindings take long to import, and only GPU work needs them.
        from moe_gemm.backends.triton.kernels.launch import TritonKernel  # noqa: PLC0415

        return TritonKernel(spec, Binary.from_bytes(code))
