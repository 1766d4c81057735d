"""Puts two independent pieces of work on parallel branches of a CUDA graph."""

import sys
from collections.abc import Callable
from functools import cache
from typing import TypeVar

import torch
from torch.compiler import is_compiling

A = TypeVar("A")
B = TypeVar("B")

MAX_TOKENS = 256
"""Beyond about this many, a dense GEMM is bound by the tensor cores and fills the card alone."""
PRIORITY = -1
"""It is high, so that a small kernel takes a free SM before the next persistent one does."""
_HAS_BINDINGS = sys.platform == "linux" and torch.version.cuda is not None


def side_by_side(main: Callable[[], A], side: Callable[[], B], tokens: torch.Tensor) -> tuple[A, B]:
    """Returns both results, ready on the current stream. Neither may write what the other reads."""
    if not _should_fork(tokens):
        return main(), side()
    trunk = torch.cuda.current_stream(tokens.device)
    branch = _branch_of(trunk)
    # The allocator needs no `record_stream`: a branch serves one trunk, and waits for it before
    # it can reuse any memory. The trunk in turn waits before the caller can free an input.
    branch.wait_stream(trunk)
    try:
        with torch.cuda.stream(branch):
            side_result = side()
        return main(), side_result
    finally:
        trunk.wait_stream(branch)


def _should_fork(tokens: torch.Tensor) -> bool:
    """A small eager call is bound by the host, to which a fork would only add."""
    if is_compiling() or not (_HAS_BINDINGS and tokens.is_cuda):
        return False
    return 0 < tokens.shape[0] <= MAX_TOKENS and torch.cuda.is_current_stream_capturing()


@cache
def _branch_of(trunk: torch.cuda.Stream) -> torch.cuda.Stream:
    """Each stream gets its own branch, since graphs that shared one would share cuBLAS's workspace.

    `torch.cuda.Stream()` deals out 32 streams in turn, so another thread may be using its result.
    """
    from cuda.bindings import driver  # noqa: PLC0415 - only installed on Linux

    with torch.cuda.device(trunk.device):
        flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        status, handle = driver.cuStreamCreateWithPriority(flags, PRIORITY)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cannot create a stream on {trunk.device}: {status.name}")
    return torch.cuda.ExternalStream(int(handle), trunk.device)
