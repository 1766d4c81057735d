"""Keeps a peer in a process of its own, where its crash, hang or bad access costs nobody else."""

import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from autotune.support.supervisor import Worker, WorkerEndedError
from bench_moe.failures import UnavailableError
from bench_moe.peers import PEERS
from moe_gemm.ops.moe import Problem

_LAST_WORDS = 300


class PeerProcess(Worker):
    """Starts setting a peer up at once. Its methods raise `UnavailableError` with the cause."""

    def __init__(
        self,
        name: str,
        problem: Problem,
        device: torch.device,
        seed: int,
        token_counts: Sequence[int],
        timeout: float,
    ) -> None:
        super().__init__("bench_moe.peers.worker:serve")
        self._name, self._timeout = name, timeout
        self._end: str | None = None
        """Why the process is gone, once it is."""
        self._start((PEERS[name].path, problem, device, seed, token_counts))

    def _start(self, request: object) -> None:
        self._deadline = time.monotonic() + self._timeout
        self.send(request)

    def _result(self) -> Any:
        try:
            value, failure, is_fatal = self.receive(max(self._deadline - time.monotonic(), 0))
        except TimeoutError:
            cause = f"it was still compiling or running after --peer_timeout, {self._timeout:g} s"
        except WorkerEndedError as ended:
            cause = f"its process {ended.how}: {ended.output[-_LAST_WORDS:]}".removesuffix(": ")
        else:
            if failure is None:
                return value
            if not is_fatal:
                raise UnavailableError(failure.cause)
            cause = failure.cause
        self._end = cause
        self.close()
        raise UnavailableError(cause)

    def _ask(self, *request: object) -> Any:
        if self._end is not None:
            raise UnavailableError(self._end)
        self._start(request)
        return self._result()

    def wait_until_ready(self) -> None:
        """If the peer cannot be set up, each later request says why."""
        with suppress(UnavailableError):
            self._result()

    def choose(self, ids: torch.Tensor, weights: torch.Tensor) -> tuple[str, float]:
        """Checks its variants on this routing, and returns the fastest right one and its error."""
        # A tensor would travel through shared memory, for which the process has no key.
        variant, error, failures = self._ask("choose", ids.cpu().numpy(), weights.cpu().numpy())
        for name, failure in failures.items():
            cell = f"{self._name} {name} at {len(ids)} tokens"
            warnings.warn(f"a variant is left out: {failure.describe(cell)}", stacklevel=2)
        return variant, error

    def time(self, rounds: int) -> list[float]:
        """Returns samples of the variant that it chose."""
        samples: list[float] = self._ask("time", rounds)
        return samples
