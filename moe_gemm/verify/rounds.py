"""Runs rounds of cases in a worker process, which may crash or hang."""

import signal
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from autotune.support.progress import Progress
from autotune.support.supervisor import Worker, WorkerEndedError
from moe_gemm.jit.cache import KernelCache
from moe_gemm.verify.cases import AnyCase, Faults, Outcome, blame, kernels_of

WORKER = "moe_gemm.verify.worker:serve"
SET_UP_SECONDS = 180.0
RUN_SECONDS = 20.0


class Answer(NamedTuple):
    """The worker sends one when a case is set up, and one when it has run."""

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


def _answer(worker: Worker, seconds: float) -> Answer:
    try:
        return Answer(*worker.receive(seconds))
    except TimeoutError as silence:
        return Answer(fault=str(silence), spoiled=True)
    except WorkerEndedError as ended:
        # No kernel causes this signal, but a host that is short of memory sends it.
        return Answer(fault=str(ended), spoiled=True, out_of_memory=ended.status == -signal.SIGKILL)


class _Examiner(ExitStack):
    """Starts a worker when a case needs one, and keeps it until a case spoils it."""

    def __init__(self, device_index: int, cache: KernelCache) -> None:
        super().__init__()
        self._greeting = device_index, cache
        self._worker: Worker | None = None

    def run(self, case: AnyCase) -> Outcome:
        if self._worker is None:
            self._worker = self.enter_context(Worker(WORKER))
            self._worker.send(self._greeting)
        self._worker.send(case)
        if fault := _answer(self._worker, SET_UP_SECONDS).fault:
            raise _CannotStartError(fault)
        answer = _answer(self._worker, RUN_SECONDS)
        if answer.out_of_memory:
            raise _CannotStartError(answer.fault)
        if answer.spoiled:
            self.close()
            self._worker = None
        return Outcome(case, answer.error, answer.fault)


def verify(rounds: Sequence[Sequence[AnyCase]], device_index: int, cache: KernelCache) -> Report:
    """A tactic that has failed sits the later rounds out, since each hang takes its time."""
    report = Report([], {})
    try:
        cache.compile(cache.missing(kernels_of(rounds)))
    except (OSError, RuntimeError) as error:
        return report._replace(obstacle=str(error).strip().splitlines()[-1])
    total = sum(map(len, rounds))
    with _Examiner(device_index, cache) as examiner, Progress("checking", total) as progress:
        for cases in rounds:
            first = len(report.outcomes)
            try:
                for case in cases:
                    if report.faults.keys().isdisjoint(case.names):
                        report.outcomes.append(examiner.run(case))
                    progress.advance(" with ".join(name for _, name in case.names))
            except (_CannotStartError, OSError) as error:
                return report._replace(obstacle=str(error))
            finally:
                # A hang can leave the GPU unable to start the next process. It still counts.
                report.faults.update(blame(report.outcomes[first:]))
    return report
