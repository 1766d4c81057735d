"""Shares kernels out among compiler processes, one on each core."""

import logging
import os
import re
import tempfile
from collections import deque
from collections.abc import Callable, Collection
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import cast

from autotune.support.files import describe_error
from autotune.support.progress import Progress
from autotune.support.supervisor import Worker, WorkerEndedError, WorkerError
from moe_gemm.jit.claims import Claim, Claims
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.jit.worker import Built

MAX_WORKERS = 32
_OUTPUT_SHOWN = 4000
_POLL_SECONDS = 0.25
_LLVM_WRITE_FAILURE = re.compile(r"LLVM ERROR: IO failure on output stream: (.+)")
"""LLVM ends the process when it cannot write a file, so no `OSError` comes back."""

log = logging.getLogger(__name__)


def _environment(arch: str, scratch: str) -> dict[str, str]:
    # Triton's switches change the code, and are no part of the fingerprint. Its tools may be moved.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("TRITON_") or name.endswith("_PATH")
    }
    # Unless it is told the architecture, the DSL starts the CUDA driver to look for a GPU.
    target = {"CUTE_DSL_ARCH": f"{arch}a", "CUDA_VISIBLE_DEVICES": ""}
    # Triton's own cache would be a second copy, in a home folder that may be read-only.
    return inherited | target | {"TMPDIR": scratch, "TRITON_CACHE_DIR": scratch}


class _Compiler(ExitStack):
    """One core's process. It is replaced when the next kernel needs another toolchain."""

    def __init__(self, arch: str) -> None:
        super().__init__()
        self._arch = arch
        self._spec: KernelSpec | None = None

    def begin(self, spec: KernelSpec) -> int:
        """Returns the descriptor that becomes readable when the kernel is done."""
        if self._spec is None or self._spec.toolchain is not spec.toolchain:
            self.close()
            scratch = tempfile.TemporaryDirectory(prefix="moe-gemm-", ignore_cleanup_errors=True)
            environ = _environment(self._arch, self.enter_context(scratch))
            self._worker = self.enter_context(Worker(spec.toolchain.worker, environ=environ))
        self._spec = spec
        self._worker.send((spec, self._arch))
        return self._worker.fileno()

    def finish(self) -> tuple[str, Built]:
        spec = self._spec
        assert spec is not None
        failed = f"the {spec.toolchain.title} compiler failed on {spec.name} for {self._arch}"
        where = f"its scratch files are in {tempfile.gettempdir()}, which TMPDIR sets"
        try:
            answer = self._worker.receive()
        except WorkerEndedError as ended:
            if unwritten := _LLVM_WRITE_FAILURE.search(ended.output):
                raise WorkerError(f"{failed}: {unwritten[1]}; {where}") from None
            output = ended.output[-_OUTPUT_SHOWN:]
            raise WorkerError(f"{failed} (exit status {ended.status}):\n{output}") from None
        if isinstance(answer, OSError):
            raise WorkerError(f"{failed}: {describe_error(answer)}; {where}")
        name, built = answer
        return name, built


def _claim_next(queue: deque[KernelSpec], claims: Claims, progress: Progress) -> KernelSpec | None:
    """Takes from the queue the first kernel that is ours, and drops those that are done."""
    for spec in list(queue):
        if (claim := claims.take(spec)) is not Claim.THEIRS:
            queue.remove(spec)
            if claim is Claim.OURS:
                return spec
            progress.advance(spec.name)
    return None


def compile_all(
    specs: Collection[KernelSpec],
    arch: str,
    keep: Callable[[KernelSpec, str, Built], None],
    claims: Claims,
) -> None:
    """Gives each kernel that it claims to `keep`, and waits for those that others have claimed.

    A process that fails is not replaced. The others go on, and then its `WorkerError` is raised.
    """
    queue = deque(sorted(specs, key=lambda spec: (spec.toolchain.title, -spec.compile_effort)))
    count = min(len(queue), len(os.sched_getaffinity(0)), MAX_WORKERS)
    log.info("compiling %d kernels for %s in up to %d processes", len(queue), arch, count)
    failures = []
    with ExitStack() as stack, Progress("compiling", len(queue)) as progress:
        idle = [stack.enter_context(_Compiler(arch)) for _ in range(count)]
        busy: dict[int, tuple[_Compiler, KernelSpec]] = {}
        while True:
            while idle and (claimed := _claim_next(queue, claims, progress)):
                compiler = idle.pop()
                busy[compiler.begin(claimed)] = compiler, claimed
            if not (busy or (queue and idle)):
                break
            for descriptor in wait(list(busy), _POLL_SECONDS if queue and idle else None):
                compiler, spec = busy.pop(cast(int, descriptor))
                try:
                    name, built = compiler.finish()
                except WorkerError as failure:
                    failures.append(failure)
                else:
                    keep(spec, name, built)
                    progress.advance(spec.name)
                    idle.append(compiler)
                claims.release(spec)
    if failures:
        raise failures[0]
