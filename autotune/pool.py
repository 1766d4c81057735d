"""One worker per device. A worker that crashes or hangs is replaced, and its job goes on."""

import multiprocessing
import os
import signal
import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from autotune.keys import Device, Key
from autotune.worker import Candidate, Job, Setup, serve

START_LIMIT_S = 300.0
_EXIT_WAIT_S = 10.0

Places = Mapping[torch.device, Device]
"""Where workers may run, and the kind of each."""


def visible_places(*, cpu: bool) -> Places:
    """Every visible GPU, and the CPU if it is wanted."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return {place: Device.of(place) for place in gpus + [torch.device("cpu")] * cpu}


@dataclass
class Outcome:
    """How a key's job ended: with the task's result, or with a failure."""

    key: Key
    place: torch.device
    result: Any = None
    failure: str = ""
    notes: list[str] = field(default_factory=list)


def _death(process: BaseProcess) -> str:
    process.join(_EXIT_WAIT_S)
    status = process.exitcode or 0
    cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return f"crashed ({cause})"


class _Worker:
    """One device's process, which starts with its first job."""

    def __init__(self, setup: Setup, place: torch.device, timeout: float) -> None:
        self._setup, self._place, self._timeout = setup, place, timeout
        self._process: BaseProcess | None = None
        self._running: Candidate | None = None
        self.pipe: Connection
        self.deadline = 0.0
        self.is_busy = False

    def begin(self, key: Key) -> None:
        self._job, self._outcome, self.is_busy = Job(key), Outcome(key, self._place), True
        self._attempt()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join(_EXIT_WAIT_S)
            self.pipe.close()
            self._process = None

    def advance(self) -> Outcome | None:
        """Takes one message, or notices a hang. Returns the outcome when the job is over."""
        if self.pipe.poll():
            self._receive()
        elif time.monotonic() >= self.deadline:
            self._recover(f"hung (no progress within --timeout, {self._timeout:g} s)")
        return None if self.is_busy else self._outcome

    def _start(self) -> None:
        # The server imports torch once and never starts CUDA, so a replacement is quick and clean.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        self.pipe, theirs = context.Pipe()
        arguments = self._setup, self._place, dict(os.environ), theirs
        process = context.Process(target=serve, args=arguments, daemon=True)
        process.start()
        self._process = process
        theirs.close()

    def _attempt(self) -> None:
        if self._process is None:
            self._start()
        self._running, self.deadline = None, time.monotonic() + START_LIMIT_S
        with suppress(OSError):  # if it has died, the next read says how
            self.pipe.send(self._job)

    def _receive(self) -> None:
        assert self._process is not None
        try:
            kind, value = self.pipe.recv()
        except (EOFError, OSError):
            kind, value = "raised", _death(self._process)
        self.deadline = time.monotonic() + self._timeout
        match kind:
            case "running":
                self._running = value
            case "note":
                self._note(value)
            case "done":
                self._outcome.result, self.is_busy = value, False
            case "gave up":
                self._outcome.failure, self.is_busy = value, False
            case "raised":
                self._recover(value)

    def _note(self, text: str) -> None:
        if text not in self._outcome.notes:
            self._outcome.notes.append(text)

    def _recover(self, how: str) -> None:
        self.stop()
        if self._running is not None:
            key, name = self._running
            self._job.failed[self._running] = how
            self._note(f"{key.fields['op']}'s {name} {how}, and is rejected")
        elif not self._job.one_by_one:
            self._job.one_by_one = True
            self._note(f"the worker {how}, so its candidates are tried one by one")
        else:
            self._outcome.failure, self.is_busy = f"the worker {how}", False
            return
        self._attempt()


def run_jobs(
    setup: Setup, keys: Iterable[Key], places: Places, timeout: float
) -> Generator[Outcome, None, None]:
    """Gives each key, in order, to the next free device of its kind."""
    queues: dict[Device, deque[Key]] = defaultdict(deque)
    for key in keys:
        queues[key.device].append(key)
    workers = {_Worker(setup, place, timeout): queues[kind] for place, kind in places.items()}
    try:
        while True:
            for worker, queue in workers.items():
                if queue and not worker.is_busy:
                    worker.begin(queue.popleft())
            if not (busy := [worker for worker in workers if worker.is_busy]):
                return
            patience = min(worker.deadline for worker in busy) - time.monotonic()
            wait([worker.pipe for worker in busy], min(max(patience, 0), START_LIMIT_S))
            yield from filter(None, (worker.advance() for worker in busy))
    finally:
        for worker in workers:
            worker.stop()
