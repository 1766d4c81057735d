"""Runs cases in a process of their own, which may crash or hang."""

import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from typing import NamedTuple

from moe_gemm.jit.cache import KernelCache, child_environment
from moe_gemm.verify.cases import Case, Faults, Outcome, blame, kernels_of

WORKER: tuple[str, ...] = ("-m", "moe_gemm.verify.worker")
SET_UP_SECONDS = 180.0
RUN_SECONDS = 20.0
EXIT_SECONDS = 10.0


class Answer(NamedTuple):
    """From the worker. It sends one when a case is set up, and one when it has run."""

    error: float | None = None
    fault: str | None = None
    spoiled: bool = False
    """Whether the process is of no further use."""
    out_of_memory: bool = False


class Report(NamedTuple):
    """Every case that ran, and how each faulty tactic failed."""

    outcomes: list[Outcome]
    faults: Faults
    obstacle: str | None = None
    """Why the other cases could not start. It says nothing about their kernels."""


class _CannotStartError(Exception):
    pass


class _Process:
    """Not a `multiprocessing.Process`, which a daemon may not start."""

    def __init__(self, resources: ExitStack) -> None:
        self._output = resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        self._pipe, other_end = Pipe()
        resources.enter_context(self._pipe)
        with other_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", *WORKER, str(other_end.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[other_end.fileno()],
                env=child_environment(),
            )
        assert self._process.stdin is not None
        resources.enter_context(self._process.stdin)
        resources.callback(self._wait)
        resources.callback(self._process.kill)

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # `receive` will tell how it ended
            self._pipe.send(message)

    def receive(self, seconds: float) -> Answer:
        with suppress(EOFError, ConnectionError):
            if not self._pipe.poll(seconds):
                return Answer(fault=f"no answer within {seconds:g} s", spoiled=True)
            return Answer(*self._pipe.recv())
        status = self._wait()
        self._output.seek(0)
        last_words = self._output.read().decode(errors="replace").strip().splitlines()[-1:]
        fault = ": ".join([f"the process ended with status {status}", *last_words])
        # No kernel causes this signal, but a host that is short of memory sends it.
        return Answer(fault=fault, spoiled=True, out_of_memory=status == -signal.SIGKILL)

    def _wait(self) -> int | None:
        # A process that is stuck in the driver may not end even when it is killed.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        return self._process.returncode


class _Worker(ExitStack):
    """Starts a process when a case needs one, and keeps it until a case spoils it."""

    def __init__(self, device_index: int, cache: KernelCache) -> None:
        super().__init__()
        self._greeting = device_index, cache
        self._process: _Process | None = None

    def run(self, case: Case) -> Outcome:
        if self._process is None:
            self._process = _Process(self)
            self._process.send(self._greeting)
        self._process.send(case)
        if fault := self._process.receive(SET_UP_SECONDS).fault:
            raise _CannotStartError(fault)
        answer = self._process.receive(RUN_SECONDS)
        if answer.out_of_memory:
            raise _CannotStartError(answer.fault)
        if answer.spoiled:
            self.close()
            self._process = None
        return Outcome(case, answer.error, answer.fault)


def verify(rounds: Sequence[Sequence[Case]], device_index: int, cache: KernelCache) -> Report:
    """A tactic that has failed sits the later rounds out, since each hang takes its time."""
    report = Report([], {})
    try:
        cache.compile(cache.missing(kernels_of(rounds)))
    except (OSError, RuntimeError) as error:
        return report._replace(obstacle=str(error).strip().splitlines()[-1])
    with _Worker(device_index, cache) as worker:
        for cases in rounds:
            first = len(report.outcomes)
            try:
                for case in cases:
                    if report.faults.keys().isdisjoint(case.names):
                        report.outcomes.append(worker.run(case))
            except (_CannotStartError, OSError) as error:
                return report._replace(obstacle=str(error))
            finally:
                # A hang can leave the GPU unable to start the next process. It still counts.
                report.faults.update(blame(report.outcomes[first:]))
    return report
