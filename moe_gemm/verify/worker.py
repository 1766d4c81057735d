"""The process that `rounds` starts. It runs each case that it is sent."""

import re
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection

import torch

from autotune import Device, MismatchError, Trial
from moe_gemm.backends.base import GemmTactic, Launcher
from moe_gemm.backends.registry import build_launcher, home_family
from moe_gemm.formats.storage import PackedWeights
from moe_gemm.jit.cache import KernelCache
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.synthetic import random_experts
from moe_gemm.tuning.trial_inputs import SEED, LayerTrialInputs
from moe_gemm.verify.cases import AnyCase, Case
from moe_gemm.verify.rounds import Answer

TOKEN_COUNTS = (4096, 8)
"""Several tiles for every CTA; then empty experts, and CTAs with nothing to do."""
_OUT_OF_MEMORY = re.compile("out.of.memory|MemoryAllocation|ALLOC_FAILED", re.IGNORECASE)
"""As torch, the driver, the runtime and cuBLAS say it."""


def random_weights(problem: Problem, device: torch.device, arch: str) -> PackedWeights:
    """For a layer that exists only to be checked."""
    matrices, biases = random_experts(problem, torch.Generator(device).manual_seed(SEED))
    packing = home_family(arch, problem).packings[problem.weights, problem.precision]
    return PackedWeights(matrices, device, packing, biases)


class Bench:
    """Cases of one problem share their weights, inputs and reference."""

    def __init__(self, device: torch.device, cache: KernelCache) -> None:
        self._device, self._cache = device, cache
        self._problem: Problem | None = None
        self._benches: list[LayerTrialInputs] = []

    def _build(self, problem: Problem, weights: PackedWeights, *tactics: GemmTactic) -> Launcher:
        sm_count = Device.of(self._device).sm_count
        return build_launcher(problem, weights, self._cache, sm_count, *tactics)

    def trials(self, case: AnyCase) -> list[Trial]:
        """Runs none of our kernels yet."""
        if not isinstance(case, Case):
            return case.trials(self._device, self._cache)
        if case.problem != self._problem:
            self._problem = problem = case.problem
            weights = random_weights(problem, self._device, self._cache.arch)
            build = partial(self._build, problem, weights)
            self._benches = [
                LayerTrialInputs(problem, weights, count, build) for count in TOKEN_COUNTS
            ]
        sized = zip(TOKEN_COUNTS, self._benches, strict=True)
        return [
            bench.trial(case.fc1, case.fc2) for count, bench in sized if count <= case.max_tokens
        ]

    def forget(self) -> None:
        """A kernel that gave a wrong result may have written over the weights or the reference."""
        self._problem = None


def open_bench(device_index: int, cache: KernelCache) -> Bench:
    """On a GPU."""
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
    """Answers until something raises."""
    try:
        _answer_cases(pipe, make_bench(*pipe.recv()))
    except Exception as error:  # A failed launch or a bad access can surface as any type.
        pipe.send(_failure(error))
