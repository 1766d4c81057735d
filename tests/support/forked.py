"""Starts workers by fork, which saves each the seconds that importing torch takes."""

import os
import subprocess
import sys
from types import SimpleNamespace

from autotune.support import supervisor


class ForkedProcess:
    """Stands in for `Popen`. The worker must not use torch's threads, which a fork loses."""

    def __init__(self, command, stdout, **_):
        lifeline, held = os.pipe()
        self.stdin, self.returncode, self.pid = os.fdopen(held, "wb"), None, os.fork()
        if not self.pid:
            try:
                os.close(held)
                sys.stdin = os.fdopen(lifeline)
                if stdout:
                    sys.stdout = sys.stderr = os.fdopen(stdout.fileno(), "w")
                supervisor.run_worker(*command[-2:])
            finally:
                os._exit(0)
        os.close(lifeline)

    def kill(self):
        if self.returncode is None:
            os.kill(self.pid, 9)

    def wait(self, _):
        if self.returncode is None:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def fork_workers(monkeypatch):
    """Returns a list that gains each process as it starts."""
    started = []

    def start(*arguments, **options):
        started.append(ForkedProcess(*arguments, **options))
        return started[-1]

    stand_in = SimpleNamespace(**{**vars(subprocess), "Popen": start})
    monkeypatch.setattr(supervisor, "subprocess", stand_in)
    return started
