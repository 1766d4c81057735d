"""Runs cases in a process of their own, which may crash or hang."""

import json
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from queue import Empty, SimpleQueue
from typing import IO, NamedTuple

from moe_gemm.kernel_cache import KernelCache, child_environment
from moe_gemm.verify.cases import Case, Outcome, blame, kernels_of

WORKER: tuple[str, ...] = ("-m", "moe_gemm.verify.worker")
SET_UP_SECONDS = 180.0
RUN_SECONDS = 20.0


class CannotStartError(Exception):
    """The check did not get as far as running a kernel, so it says nothing about them."""


class Answer(NamedTuple):
    """A line from the worker. It sends one when a case is set up, and one when it has run."""

    error: float | None = None
    fault: str | None = None
    spoiled: bool = False
    """Whether the process is of no further use."""
    out_of_memory: bool = False


class Report(NamedTuple):
    """Every case that ran, and by op and name how each faulty tactic failed."""

    outcomes: list[Outcome]
    faults: dict[tuple[str, str], str]


def _forward_lines(stream: IO[bytes], lines: SimpleQueue[bytes]) -> None:
    with stream:
        for line in stream:
            lines.put(line)
    lines.put(b"")


class _Worker:
    """Not made with multiprocessing, which a daemon process may not use."""

    def __init__(self, request: IO[bytes], errors: IO[bytes]) -> None:
        self._errors, self._lines = errors, SimpleQueue[bytes]()
        self._process = subprocess.Popen(
            [sys.executable, "-P", *WORKER],
            stdin=request,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=child_environment(),
        )
        pipe = self._process.stdout, self._lines
        threading.Thread(target=_forward_lines, args=pipe, daemon=True).start()

    def receive(self, seconds: float) -> Answer:
        try:
            line = self._lines.get(timeout=seconds)
        except Empty:
            return Answer(fault=f"no answer within {seconds:g} s", spoiled=True)
        if line:
            return Answer(*json.loads(line))
        ending = f"the process ended with status {self._process.wait()}"
        self._errors.seek(0)
        last_words = self._errors.read().decode(errors="replace").strip().splitlines()[-1:]
        return Answer(fault=": ".join([ending, *last_words]), spoiled=True)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()


def _run_some(cases: Sequence[Case], device_index: int, cache: KernelCache) -> Iterator[Outcome]:
    """Up to and including the first case that spoils the process."""
    with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as errors:
        pickle.dump((cases, device_index, cache), request)
        request.seek(0)
        worker = _Worker(request, errors)
        try:
            for case in cases:
                if fault := worker.receive(SET_UP_SECONDS).fault:
                    raise CannotStartError(fault)
                answer = worker.receive(RUN_SECONDS)
                if answer.out_of_memory:
                    raise CannotStartError(answer.fault)
                yield Outcome(case, answer.error, answer.fault)
                if answer.spoiled:
                    return
        finally:
            worker.stop()


def verify(rounds: Sequence[Sequence[Case]], device_index: int, cache: KernelCache) -> Report:
    """A tactic that has failed sits the later rounds out, since each hang takes its time."""
    report = Report([], {})
    try:
        cache.compile(cache.missing(kernels_of(rounds)))
        for every_case in rounds:
            cases = [case for case in every_case if report.faults.keys().isdisjoint(case.names)]
            outcomes: list[Outcome] = []
            while len(outcomes) < len(cases):
                outcomes += _run_some(cases[len(outcomes) :], device_index, cache)
            report.outcomes.extend(outcomes)
            report.faults.update(blame(outcomes))
    except OSError as error:
        raise CannotStartError(str(error)) from error
    return report
