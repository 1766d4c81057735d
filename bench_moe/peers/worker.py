"""The process in which one peer runs. It makes the weights and the tokens from the same seeds."""

import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch

from autotune import check_close
from autotune.decision import SCREENING_ROUNDS
from autotune.timing import time_on_gpu, time_on_host
from bench_moe.failures import Failure, Failures, UnavailableError
from bench_moe.peers import STAND_INS, Peer
from bench_moe.weights import draw_weights
from moe_gemm.formats.base import copy_matrix, values_of
from moe_gemm.formats.registry import FORMATS
from moe_gemm.formats.storage import RowMajorWeights, Weights
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.reference import run_experts


class Answer(NamedTuple):
    """The reply to one request. After a fatal failure the process is of no further use."""

    value: Any = None
    failure: Failure | None = None
    is_fatal: bool = False


def bounds(problem: Problem) -> dict[str, float]:
    """Peers round at other places than we do and promise no bound, so they only have to be right.

    They are judged against unrounded activations. Two roundings cost about 0.045 in FP8, and
    0.17 in FP4.
    """
    if problem.inputs.is_calibrated:
        return {"overall": 0.22, "per_row": 0.4}
    if problem.inputs.is_quantized:
        return {"overall": 0.07, "per_row": 0.15}
    return {"overall": 0.02, "per_row": 0.05}


def _as_peers_read_it(problem: Problem, weights: Weights) -> tuple[Problem, Weights]:
    if problem.weights not in STAND_INS:
        return problem, weights
    other, device, matrices = FORMATS[STAND_INS[problem.weights]], weights.device, {}
    for name, own in weights.row_major().items():
        blank = other.blank(own.shape, lambda *size, **of: torch.empty(*size, **of, device=device))
        for index in range(weights.experts):
            copy_matrix(other.quantize(values_of(own[index])), blank[index])
        matrices[name] = blank
    problem = replace(problem, weights=other.name, precision=other.auto_precisions[-1])
    return problem, RowMajorWeights(matrices, device)


class Host:
    """Holds a peer, and the variant that it last chose."""

    def __init__(
        self,
        path: str,
        problem: Problem,
        device: torch.device,
        seed: int,
        token_counts: Sequence[int],
    ) -> None:
        self._problem, self._device, self._seed = problem, device, seed
        self._timer = time_on_gpu if device.type == "cuda" else time_on_host
        self._chosen: list[Callable[[], object]] = []
        if device.type == "cuda":
            torch.cuda.set_device(device)
        layer = _as_peers_read_it(problem, draw_weights(problem, device, seed))
        self._peer: Peer = pkgutil.resolve_name(path)(*layer, token_counts)

    def _expected(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Draws the weights again, since a lasting copy in every peer's process would not fit."""
        unrounded = replace(self._problem, precision=self._problem.format.auto_precisions[-1])
        original = draw_weights(self._problem, self._device, self._seed)
        return run_experts(unrounded, original, x, ids, weights)

    def choose(self, ids: np.ndarray, weights: np.ndarray) -> tuple[str, float, Failures]:
        """Returns the fastest right variant and its error, with the other variants' failures."""
        self._chosen, device = [], self._device
        generator = torch.Generator(device).manual_seed(self._seed)
        x = torch.randn(len(ids), self._problem.hidden, generator=generator, device=device)
        inputs = (
            x.bfloat16(),
            torch.tensor(ids, device=device),
            torch.tensor(weights, device=device),
        )
        variants, failures = self._peer.variants(*inputs), Failures()
        expected = self._expected(*inputs)

        def try_out(_: str, run: Callable[[], torch.Tensor]) -> tuple[float, float]:
            error = check_close(run(), expected, **bounds(self._problem))
            return median(self._timer([run], SCREENING_ROUNDS)[0]), error

        if not (results := failures.attempt(variants, try_out)):
            raise UnavailableError("; ".join(f.describe(name) for name, f in failures.items()))
        best = min(results, key=results.__getitem__)
        self._chosen = [variants[best]]
        return best, results[best][1], failures

    def time(self, rounds: int) -> list[float]:
        """Returns samples of the chosen variant."""
        return self._timer(self._chosen, rounds)[0]


def _answer(work: Callable[..., Any], *arguments: Any) -> Answer:
    with (failures := Failures()).of("work"):
        value = work(*arguments)
    with failures.of("device"):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # It raises for good after a bad access.
            torch.cuda.empty_cache()
    if failures:
        return Answer(failure=next(iter(failures.values())), is_fatal="device" in failures)
    return Answer(value)


def serve(pipe: Connection) -> None:
    """Takes the arguments of a `Host`, and then the names and arguments of its methods."""
    host, failure, _ = _answer(Host, *pipe.recv())
    pipe.send(Answer(failure=failure, is_fatal=failure is not None))
    while True:
        method, *arguments = pipe.recv()
        pipe.send(_answer(getattr(host, method), *arguments))
