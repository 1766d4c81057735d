"""Lets processes that share a cache split the compiling between them."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from enum import Enum, auto
from pathlib import Path

from autotune.support.files import lock_beside, make_trusted_folder
from moe_gemm.jit.spec import KernelSpec

PATIENCE_SECONDS = 300.0
"""A process that holds a kernel for longer may be stopped, so the kernel is compiled here too."""


class Claim(Enum):
    """Says which process compiles a kernel."""

    OURS = auto()
    THEIRS = auto()
    DONE = auto()


class Claims(ExitStack):
    """Holds a file lock on each kernel that this process is compiling. It never blocks on one.

    The system frees a lock when its holder dies, and another process then claims that kernel.

    Args:
        path_of: Gives the file that a kernel's object will be.
        is_done: Says whether a kernel is in the cache by now.
    """

    def __init__(
        self, path_of: Callable[[KernelSpec], Path], is_done: Callable[[KernelSpec], bool]
    ) -> None:
        super().__init__()
        self._path_of, self._is_done = path_of, is_done
        self._locks: dict[KernelSpec, ExitStack] = {}
        self._first_tried: dict[KernelSpec, float] = {}

    def take(self, spec: KernelSpec) -> Claim:
        """Tries to claim a kernel. A claim that is ours lasts until `release`."""
        path, lock = self._path_of(spec), ExitStack()
        try:
            make_trusted_folder(path.parent)
            lock.enter_context(lock_beside(path, timeout=0))
        except TimeoutError:
            now = time.monotonic()
            if now - self._first_tried.setdefault(spec, now) < PATIENCE_SECONDS:
                return Claim.THEIRS
        except OSError:
            pass  # Where there are no locks, each process compiles for itself.
        if self._is_done(spec):
            lock.close()
            return Claim.DONE
        self._locks[spec] = self.enter_context(lock)
        return Claim.OURS

    def release(self, spec: KernelSpec) -> None:
        """Ends a claim, once the kernel is saved or has failed."""
        self._locks.pop(spec).close()
