"""One worker per device. A worker that crashes or hangs is replaced, and its job goes on."""

import time
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

import torch

from autotune.keys import Device, Key
from autotune.offline.worker import Candidate, Job, Setup, main_module_of
from autotune.support.supervisor import Worker, WorkerEndedError

START_LIMIT_S = 300.0

Places = Mapping[torch.device, Device]
"""Where workers may run, and the kind of each."""


def visible_places(*, cpu: bool) -> Places:
    """Returns every visible GPU, and the CPU if it is wanted."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    return {place: Device.of(place) for place in gpus + [torch.device("cpu")] * cpu}


@dataclass
class JobOutcome:
    """How a key's job ended: with the task's result, or with a failure."""

    key: Key
    place: torch.device
    result: Any = None
    failure: str = ""
    notes: list[str] = field(default_factory=list)


class _Station:
    """One device and its worker, which starts with the first job."""

    def __init__(self, setup: Setup, place: torch.device, timeout: float) -> None:
        self._setup, self._place, self._timeout = setup, place, timeout
        self._worker: Worker | None = None
        self._running: Candidate | None = None
        self.deadline = 0.0
        self.is_busy = False

    @property
    def worker(self) -> Worker:
        if self._worker is None:
            self._worker = Worker("autotune.offline.worker:serve", capture=False)
            self._worker.send(main_module_of(self._setup.catalog))
            self._worker.send((self._setup, self._place))
        return self._worker

    def begin(self, key: Key) -> None:
        self._job, self._outcome, self.is_busy = Job(key), JobOutcome(key, self._place), True
        self._attempt()

    def stop(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def advance(self) -> JobOutcome | None:
        """Takes one message, or notices a hang. Returns the outcome when the job is over."""
        try:
            self._handle(*self.worker.receive(0))
        except WorkerEndedError as ended:
            self._recover(ended.how)
        except TimeoutError:
            if time.monotonic() >= self.deadline:
                self._recover(f"hung (no progress within --timeout, {self._timeout:g} s)")
        return None if self.is_busy else self._outcome

    def _attempt(self) -> None:
        self.worker.send(self._job)
        self._running, self.deadline = None, time.monotonic() + START_LIMIT_S

    def _handle(self, kind: str, value: Any) -> None:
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
) -> Generator[JobOutcome, None, None]:
    """Gives each key, in order, to the next free device of its kind."""
    queues: dict[Device, deque[Key]] = defaultdict(deque)
    for key in keys:
        queues[key.device].append(key)
    stations = {_Station(setup, place, timeout): queues[kind] for place, kind in places.items()}
    try:
        while True:
            for station, queue in stations.items():
                if queue and not station.is_busy:
                    station.begin(queue.popleft())
            if not (busy := [station for station in stations if station.is_busy]):
                return
            patience = min(station.deadline for station in busy) - time.monotonic()
            wait([s.worker.fileno() for s in busy], min(max(patience, 0), START_LIMIT_S))
            yield from filter(None, (station.advance() for station in busy))
    finally:
        for station in stations:
            station.stop()
