"""Timers. Each takes one sample of every trial per round, so that drift hits all alike."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean

import torch

from autotune.runner import Timed, Trial

Timer = Callable[[Sequence[Trial], int], list[list[float]]]
"""Takes trials and a number of rounds, and returns each trial's samples in microseconds."""
Work = Timed | Callable[[], object]
"""The timers here also take a plain function, if it needs no reset and can be captured."""
WorkTimer = Callable[[Sequence[Work], int], list[list[float]]]

WARMUP_ROUNDS = 2
FLUSH_BYTES = 512 << 20
"""This far exceeds any L2, and keeps the GPU busy while the host queues the next sample."""


def _turns(trials: int, rounds: int) -> Iterator[int]:
    """Each round starts one trial later, so none always runs first."""
    for first in range(WARMUP_ROUNDS + rounds):
        yield from ((first + index) % trials for index in range(trials))


def _as_timed(works: Sequence[Work]) -> list[Timed]:
    return [work if isinstance(work, Timed) else Timed(run=work) for work in works]


def time_on_host(works: Sequence[Work], rounds: int) -> list[list[float]]:
    """Times by the wall clock."""
    trials = _as_timed(works)
    samples: list[list[float]] = [[] for _ in trials]
    for index in _turns(len(trials), rounds):
        trials[index].reset()
        start = time.perf_counter()
        trials[index].run()
        samples[index].append((time.perf_counter() - start) * 1e6)
    return [times[WARMUP_ROUNDS:] for times in samples]


def time_draws(timer: Timer, trials: Sequence[Trial], rounds: int) -> list[list[float]]:
    """Returns each trial's samples. A sample is the mean over the trial's draws in one round."""
    groups = [[replace(t, run=run, draws=()) for run in t.draws] or [t] for t in trials]
    samples = iter(timer([draw for group in groups for draw in group], rounds))
    return [[*map(fmean, zip(*islice(samples, len(group)), strict=True))] for group in groups]


def capture(run: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Captures a call that has run before, with none of `torch.cuda.graph`'s costly clean-up."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            run()
        finally:
            graph.capture_end()
    return graph


def time_on_gpu(works: Sequence[Work], rounds: int, *, graphs: bool = True) -> list[list[float]]:
    """Times graph replays on the current device, each from a cold L2."""
    trials = _as_timed(works)
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.float32, device="cuda")
    for trial in trials:
        trial.reset()
        trial.run()
    runs = [capture(t.run).replay if graphs and t.capturable else t.run for t in trials]
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in trials]
    for index in _turns(len(trials), rounds):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        trials[index].reset()
        # Reading leaves no dirty lines, whose write-back the trial would pay for.
        flush.sum()
        start.record()
        runs[index]()
        end.record()
        events[index].append((start, end))
    torch.cuda.current_stream().synchronize()
    return [[a.elapsed_time(b) * 1e3 for a, b in pairs[WARMUP_ROUNDS:]] for pairs in events]
