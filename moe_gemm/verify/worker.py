"""The program that `supervisor` starts. It takes cases on standard input, and answers in JSON."""

import json
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import torch

from autotune import Device, MismatchError, Trial
from moe_gemm.activations import ReLU2
from moe_gemm.kernel_cache import KernelCache
from moe_gemm.pipeline import Pipeline, kernel_specs
from moe_gemm.problem import Problem
from moe_gemm.synthetic import random_nvfp4
from moe_gemm.tactics import GemmTactic, gemm_specs
from moe_gemm.targets import TARGETS
from moe_gemm.verify.cases import Case
from moe_gemm.verify.supervisor import Answer
from moe_gemm.weights import PackedWeights
from moe_gemm.workbench import SEED, GpuWorkbench

TOKEN_COUNTS = (4096, 8)
"""Several tiles for every CTA; then empty experts, and CTAs with nothing to do."""


def random_weights(problem: Problem, device: torch.device, arch: str) -> PackedWeights:
    """For a layer that exists only to be checked."""
    generator = torch.Generator(device).manual_seed(SEED)
    experts, hidden, intermediate = problem.local_experts, problem.hidden, problem.intermediate
    shapes = {"up": (experts, intermediate, hidden), "down": (experts, hidden, intermediate)}
    if not isinstance(problem.activation, ReLU2):
        shapes["gate"] = shapes["up"]
    matrices = {name: random_nvfp4(shape, generator) for name, shape in shapes.items()}
    biases = {
        name: torch.randn(shape[:2], generator=generator, device=device)
        for name, shape in shapes.items()
        if problem.biased
    }
    return PackedWeights(matrices, device, TARGETS[arch].packing, biases)


def trial_maker(device: torch.device, cache: KernelCache) -> Callable[[Case], list[Trial]]:
    """Cases of one problem share their weights, inputs and reference."""
    sm_count = Device.of(device).sm_count

    def build(problem: Problem, weights: PackedWeights, *tactics: GemmTactic) -> Pipeline:
        gemms = gemm_specs(problem, *tactics)
        return Pipeline(
            problem, weights, gemms, cache.load(kernel_specs(problem, *gemms)), sm_count
        )

    @lru_cache(maxsize=1)
    def benches(problem: Problem) -> list[GpuWorkbench]:
        weights = random_weights(problem, device, cache.arch)
        builder = partial(build, problem, weights)
        return [GpuWorkbench(problem, weights, tokens, builder) for tokens in TOKEN_COUNTS]

    return lambda case: [bench.trial(case.fc1, case.fc2) for bench in benches(case.problem)]


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def answers(cases: Sequence[Case], make_trials: Callable[[Case], list[Trial]]) -> Iterator[Answer]:
    """Two for each case. An error while setting one up ends the process."""
    for case in cases:
        trials = make_trials(case)
        yield Answer()
        try:
            yield Answer(error=max(trial.check() for trial in trials))
        except MismatchError as mismatch:
            yield Answer(fault=f"wrong result: {mismatch}")
        except Exception as error:  # A failed launch or a bad access can surface as any type.
            fault = _first_line(error)
            yield Answer(fault=fault, spoiled=True, out_of_memory="out of memory" in fault)
            return


def main() -> None:
    """Standard output is kept for the answers; what libraries print goes to standard error."""
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)
        cases, device_index, cache = pickle.load(sys.stdin.buffer)
        try:
            torch.cuda.set_device(device_index)
            for answer in answers(cases, trial_maker(torch.device("cuda", device_index), cache)):
                print(json.dumps(answer), file=channel, flush=True)
        except Exception as error:
            print(json.dumps(Answer(fault=_first_line(error))), file=channel, flush=True)


if __name__ == "__main__":
    main()
