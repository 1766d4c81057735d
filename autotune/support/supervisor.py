"""Runs a function in a process of its own, which may crash or hang, and ends with its parent.

The process is a fresh interpreter that runs this file by its path. So a daemon may start one, the
caller's script does not run again, and nothing loads torch unless the function does.
"""

import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

_EXIT_WAIT_S = 10.0


class WorkerError(RuntimeError):
    """A worker process could not do its job."""


class WorkerEndedError(WorkerError):
    """A worker's process has ended. `output` is what it printed, if that was captured."""

    def __init__(self, status: int | None, output: str) -> None:
        super().__init__(
            ": ".join([f"the process ended with status {status}", *output.splitlines()[-1:]])
        )
        self.status, self.output = status, output

    @property
    def how(self) -> str:
        """Says how the process ended, in words that follow its name."""
        status = self.status
        if status == -signal.SIGKILL:
            return "was killed, as happens when the host runs out of memory"
        cause = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        return f"crashed ({cause})"


def _search_path() -> str:
    """Lets the worker find the same packages as this process."""
    return os.pathsep.join([*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])])


class Worker(ExitStack):
    """A process that calls `function`, given as `module:name`, with its end of a pipe.

    Closing the worker kills the process.
    """

    def __init__(
        self, function: str, *, environ: Mapping[str, str] = os.environ, capture: bool = True
    ) -> None:
        super().__init__()
        with ExitStack() as resources:
            self._output = resources.enter_context(tempfile.TemporaryFile())
            self._pipe, other_end = Pipe()
            resources.enter_context(self._pipe)
            with other_end:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", __file__, function, str(other_end.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=self._output if capture else None,
                    stderr=self._output if capture else None,
                    pass_fds=[other_end.fileno()],
                    env={**environ, "PYTHONPATH": _search_path()},
                    process_group=0,  # Ctrl-C is for the parent to act on
                )
            assert self._process.stdin is not None
            resources.enter_context(self._process.stdin)
            resources.callback(self._wait)
            resources.callback(self._kill)
            self.push(resources.pop_all())

    def fileno(self) -> int:
        """Lets `multiprocessing.connection.wait` watch several workers."""
        return self._pipe.fileno()

    def send(self, message: object) -> None:
        """Sends a message. If the process has ended, the next `receive` says how."""
        with suppress(ConnectionError):
            self._pipe.send(message)

    def receive(self, seconds: float | None = None) -> Any:
        """Returns the next message, or raises `TimeoutError` or `WorkerEndedError`."""
        with suppress(EOFError, ConnectionError):
            if not self._pipe.poll(seconds):
                raise TimeoutError(f"no answer within {seconds:g} s")
            return self._pipe.recv()
        status = self._wait()
        self._output.seek(0)
        raise WorkerEndedError(status, self._output.read().decode(errors="replace").strip())

    def _kill(self) -> None:
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # with any compiler that it started
        self._process.kill()

    def _wait(self) -> int | None:
        # A process that is stuck in a GPU's driver may not end even when it is killed.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_WAIT_S)
        return self._process.returncode


def _end_with_parent() -> None:
    """Standard input closes when the parent ends, however it ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def run_worker(function: str, descriptor: str) -> None:
    """This is the worker's main program."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with Connection(int(descriptor)) as pipe, suppress(EOFError, BrokenPipeError):
        pkgutil.resolve_name(function)(pipe)


if __name__ == "__main__":
    run_worker(*sys.argv[1:])
