"""The process in which candidates run. It says whose turn it is, so that a death has a culprit."""

import gc
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import spawn
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from autotune.catalog import Catalog
from autotune.decision import MAX_FINAL_ROUNDS
from autotune.judge import Entry, Judge
from autotune.keys import Key
from autotune.runner import MismatchError, Runner, T, Tactic, Trial
from autotune.support.memory import memory_shortage
from autotune.tables.table import open_table
from autotune.tuner import Tuner

Candidate = tuple[Key, str]


class GaveUpError(Exception):
    """A job cannot be done, for a reason that leaves its worker fit for the next."""


def _recoverable(error: Exception) -> str | None:
    """Describes an error that leaves the worker sound, and returns None for any other."""
    return str(error) if isinstance(error, MismatchError | GaveUpError) else memory_shortage(error)


def tactic_name(tactic: Tactic) -> str:
    """Names a tactic with its backend, which makes the name unique."""
    return f"{tactic.backend} {tactic}"


@dataclass
class Job:
    """A key, and what earlier attempts at it have shown."""

    key: Key
    failed: dict[Candidate, str] = field(default_factory=dict)
    """The candidates that crashed or hung, and how."""
    one_by_one: bool = False
    """Time each candidate alone first, since one of them died while all were interleaved."""


@dataclass(frozen=True)
class Setup:
    """What all of a run's jobs share. The task's result is sent back."""

    catalog: Catalog
    table: Path
    task: Callable[[Runner[Any], Tuner, "WatchedJudge"], object]
    backends: tuple[str, ...] = ()
    provenance: str = ""


class WatchedJudge(Judge):
    """Reports to the pool, and leaves out the candidates that have failed."""

    def __init__(self, setup: Setup, job: Job, pipe: Connection) -> None:
        super().__init__(setup.catalog.timer)
        self.provenance, self._backends = setup.provenance, setup.backends
        self._job, self._pipe = job, pipe
        self._running: Candidate | None = None

    def failure(self, runner: Runner[T], tactic: T) -> str | None:
        """Returns how a candidate ended an earlier attempt, if it did."""
        return self._job.failed.get((runner.key, tactic_name(tactic)))

    @override
    def contenders(self, runner: Runner[T]) -> list[T]:
        """The default competes whatever its backend, so that no row is slower than it."""
        tactics = super().contenders(runner)
        if self._backends:
            tactics = [tactics[0], *(t for t in tactics[1:] if t.backend in self._backends)]
            for tactic in runner.eligible:
                if tactic.backend in set(self._backends) - {t.backend for t in tactics}:
                    tactics.append(tactic)
        left = [tactic for tactic in tactics if not self.failure(runner, tactic)]
        if not left:
            causes = dict.fromkeys(str(self.failure(runner, tactic)) for tactic in tactics)
            raise GaveUpError(f"every tactic {' or '.join(causes)}")
        return left

    @override
    def admit(self, runner: Runner[T], tactic: T) -> Entry[T]:
        with self._turn_of((runner.key, tactic_name(tactic))):
            entry = super().admit(runner, tactic)
            if self._job.one_by_one:
                super().time(runner, [entry.trial], 2 * MAX_FINAL_ROUNDS)
            if runner.device.sm_count and torch.cuda.is_initialized():
                torch.cuda.synchronize()  # or its fault would show in the next one's turn
            return entry

    @override
    def time(self, runner: Runner[Any], trials: Sequence[Trial], rounds: int) -> list[list[float]]:
        with self._turn_of(None):
            return super().time(runner, trials, rounds)

    @contextmanager
    def _turn_of(self, candidate: Candidate | None) -> Iterator[None]:
        """Turns nest, as a trial may tune parts. A fatal error leaves the innermost one named."""
        outer = self._running
        self._announce(candidate)
        try:
            yield
        except Exception as error:
            if _recoverable(error) is not None:
                self._announce(outer)
            raise
        self._announce(outer)

    def _announce(self, candidate: Candidate | None) -> None:
        self._running = candidate
        self._pipe.send(("running", candidate))


def main_module_of(catalog: Catalog) -> dict[str, Any]:
    """Tells a worker how to import the running script, if the catalog's pickle refers to it."""
    if b"__main__" not in pickle.dumps(catalog):
        return {}
    main = sys.modules["__main__"]
    if main.__spec__:
        return {"sys_argv": sys.argv, "init_main_from_name": main.__spec__.name}
    return {"sys_argv": sys.argv, "init_main_from_path": main.__file__}


def _do(setup: Setup, job: Job, pipe: Connection) -> object:
    pipe.send(("running", None))
    with warnings.catch_warnings(action="ignore"):  # the command has reported the table's faults
        tuner, table = Tuner(setup.table), open_table(setup.table)
    judge = tuner._judge = WatchedJudge(setup, job, pipe)
    with table.saving_once():
        return setup.task(setup.catalog.rebuild(job.key, tuner), tuner, judge)


def serve(pipe: Connection) -> None:
    """Does jobs until one raises: the CUDA context may be spoilt then."""
    spawn.prepare(pipe.recv())
    setup, device = pipe.recv()
    warnings.simplefilter("always", UserWarning)
    warnings.showwarning = lambda message, *_, **__: pipe.send(("note", str(message)))
    gc.freeze()  # so that the collection after each job skips torch's many objects
    if device.type == "cuda":
        torch.cuda.set_device(device)
    while True:
        job = pipe.recv()
        try:
            pipe.send(("done", _do(setup, job, pipe)))
        except Exception as error:
            if (cause := _recoverable(error)) is None:
                pipe.send(("raised", f"raised {type(error).__name__}: {str(error).strip()}"))
                return
            pipe.send(("gave up", cause))
        gc.collect()
        torch.cuda.empty_cache()
