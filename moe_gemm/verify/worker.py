"""The process that `rounds` starts. It runs each case that it is sent."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch

from autotune import Device, MismatchError, Trial
from moe_gemm.backends.base import Family, GemmTactic, Launcher
from moe_gemm.backends.registry import FAMILIES, build_launcher, home_family
from moe_gemm.formats.storage import PackedWeights
from moe_gemm.jit.cache import KernelCache
from moe_gemm.ops.moe import MAX_ROW_ERROR, Problem
from moe_gemm.ops.synthetic import random_experts
from moe_gemm.tuning.trial_inputs import SEED, LayerTrialInputs
from moe_gemm.verify.cases import AnyCase, Case
from moe_gemm.verify.neighbours import NEIGHBOURS, Neighbour, Replayed
from moe_gemm.verify.rounds import Answer

TOKEN_COUNTS = (4096, 8, 1)
"""These give every CTA several tiles, then empty experts, and then so few tiles that K splits."""
MAX_REPLAYED_TOKENS = 8
"""With more, the sort's order may change a sum's last bit, and with it a code of FC1's output."""
REPLAYS = 24
"""This many beside each neighbour miss a race that spoils one in four once in 1000 trials."""
HEAD_START = 16
"""This many runs of a neighbour keep it busy while the host launches a call."""
_OUT_OF_MEMORY = re.compile("out.of.memory|MemoryAllocation|ALLOC_FAILED", re.IGNORECASE)
"""These are the words of torch, the driver, the runtime and cuBLAS."""


def random_weights(
    problem: Problem, device: torch.device, arch: str, family: Family | None = None
) -> PackedWeights:
    """Returns weights in a family's packing, which is the layer's home by default."""
    matrices, biases = random_experts(problem, torch.Generator(device).manual_seed(SEED))
    packing = (family or home_family(arch, problem)).packings[problem.weights, problem.precision]
    return PackedWeights(matrices, device, packing, biases)


def _as_rows(run: Callable[[], Any]) -> torch.Tensor:
    """A router gives two tensors, which are judged side by side."""
    result = run()
    return result if isinstance(result, torch.Tensor) else torch.cat([t.float() for t in result], 1)


def _check_in_company(
    trial: Trial, call: Callable[[], Any] | None, neighbours: Mapping[str, Neighbour]
) -> float:
    """Checks a trial alone, and then beside each neighbour: by replays, if there is a call."""
    error = trial.check()
    replayed = Replayed(partial(_as_rows, call)) if call else None
    for name, neighbour in neighbours.items():
        try:
            if replayed is None:
                for _ in range(HEAD_START):
                    neighbour.start()
                trial.check()
            elif wrong := int((replayed.errors_beside([neighbour], REPLAYS) > MAX_ROW_ERROR).sum()):
                raise MismatchError(f"{wrong} of {REPLAYS} replays differ from a call alone")
        except MismatchError as mismatch:
            raise MismatchError(f"beside {name}, {mismatch}") from mismatch
    return error


class Bench:
    """Sets cases up. Those of one problem share their weights, inputs and reference."""

    def __init__(self, device: torch.device, cache: KernelCache) -> None:
        self._device, self._cache = device, cache
        self._held: tuple[Problem, str] | None = None
        self._inputs: dict[int, LayerTrialInputs] = {}
        on_gpu = NEIGHBOURS if device.type == "cuda" else {}
        self.neighbours = {name: make() for name, make in on_gpu.items()}

    def _build(self, problem: Problem, weights: PackedWeights, *tactics: GemmTactic) -> Launcher:
        sm_count = Device.of(self._device).sm_count
        return build_launcher(problem, weights, self._cache, sm_count, *tactics)

    def _in_company(self, trial: Trial, call: Callable[[], Any] | None) -> Trial:
        if not self.neighbours:
            return trial
        return replace(trial, check=partial(_check_in_company, trial, call, self.neighbours))

    def trials(self, case: AnyCase) -> list[Trial]:
        """Returns the case's trials, and runs none of our kernels yet."""
        if not isinstance(case, Case):
            return [self._in_company(t, t.run) for t in case.trials(self._device, self._cache)]
        problem, fc1, fc2, max_tokens = case
        if self._held != (problem, fc1.family):
            self._held, self._inputs = (problem, fc1.family), {}
            weights = random_weights(problem, self._device, self._cache.arch, FAMILIES[fc1.family])
            build = partial(self._build, problem, weights)
            self._inputs = {n: LayerTrialInputs(problem, weights, n, build) for n in TOKEN_COUNTS}
        return [
            self._in_company(
                inputs.trial(fc1, fc2),
                inputs.repeatable_call(fc1, fc2) if tokens <= MAX_REPLAYED_TOKENS else None,
            )
            for tokens, inputs in self._inputs.items()
            if tokens <= max_tokens
        ]

    def forget(self) -> None:
        """A kernel that gave a wrong result may have written over the weights or the reference."""
        self._held = None


def open_bench(device_index: int, cache: KernelCache) -> Bench:
    """Makes a GPU the current one, and returns its bench."""
    torch.cuda.set_device(device_index)
    return Bench(torch.device("cuda", device_index), cache)


def _failure(error: Exception) -> Answer:
    fault = f"{type(error).__name__}: {error}".splitlines()[0]
    is_memory = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(fault) is not None
    return Answer(fault=fault, spoiled=True, out_of_memory=is_memory)


def _answer_cases(pipe: Connection, bench: Bench) -> None:
    while True:
        trials = bench.trials(pipe.recv())
        pipe.send(Answer())
        try:
            pipe.send(Answer(error=max(trial.check() for trial in trials)))
        except MismatchError as mismatch:
            bench.forget()
            pipe.send(Answer(fault=f"wrong result: {mismatch}"))


def serve(pipe: Connection, make_bench: Callable[[int, KernelCache], Bench] = open_bench) -> None:
    """Answers cases until something raises."""
    try:
        _answer_cases(pipe, make_bench(*pipe.recv()))
    except Exception as error:  # A failed launch or a bad access can surface as any type.
        pipe.send(_failure(error))
