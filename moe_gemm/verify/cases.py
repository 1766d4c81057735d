"""The small layers that put every tactic to the test, and whom to blame when one fails."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from autotune import Device
from moe_gemm.backends import registry
from moe_gemm.backends.base import Family, GemmTactic
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.verify.dense_cases import LinearCase, RouteCase

SIZES = ((1776, 1008), (1648, 880), (1680, 304), (304, 2352))
"""No tile divides these hidden and intermediate sizes. The first three give each stage length.

With the last, a few tokens leave FC2 so few tiles that it splits their K.
"""
SHORT_SIZES = ((4176, 176), (304, 48))
"""As under tensor parallelism, FC2's tiles have one stage. With the first, FC2 runs in slabs.

There FC1 splits its K, too. Between them they end Blackwell's K with each length of a short stage.
"""
SIZE_PERIOD = 512
"""Long sizes that are alike modulo this have the same tactics and kernels."""
LONG_ROW_BYTES = 2048
"""A tile of 128 such rows is larger than shared memory, so it takes the ring of stages round."""
EXPERTS, LOCAL_EXPERTS, TOP_K = 16, 12, 2
SUMS = (("bfloat16", False), ("float16", False), ("bfloat16", True))
"""The dtypes and kinds of sum, deterministic or not, that have an FC2 kernel of their own."""
Faults = dict[tuple[str, str], str]
"""Says, by op and tactic name, how each faulty tactic failed."""


class Case(NamedTuple):
    """A layer, and a pair of tactics with the largest call that they take."""

    problem: Problem
    fc1: GemmTactic
    fc2: GemmTactic
    max_tokens: float = math.inf

    @property
    def names(self) -> list[tuple[str, str]]:
        """Each tactic's op and name."""
        return [("fc1", str(self.fc1)), ("fc2", str(self.fc2))]

    def kernels(self) -> list[KernelSpec]:
        """Returns the kernels that the case launches."""
        return registry.layer_kernels(self.problem, self.fc1, self.fc2)


AnyCase = Case | LinearCase | RouteCase


class Outcome(NamedTuple):
    """A case's relative error, or how it failed."""

    case: AnyCase
    error: float | None
    fault: str | None


def offered_families(problem: Problem, arch: str, wanted: str) -> list[Family]:
    """Returns the families whose tactics a layer may run, in order of preference."""
    tilings = registry.offered(Device(arch, "", 1), problem, wanted)
    return list(dict.fromkeys(registry.FAMILIES[tiling.family] for tiling in tilings))


def _every_pair(
    problem: Problem, arch: str, family: Family, sizes: Iterable[tuple[int, int]]
) -> list[Case]:
    cases: dict[tuple[GemmTactic, ...], Case] = {}
    for pair_of_sizes in sizes:
        hidden, intermediate = (n + -n % problem.format.size_multiple for n in pair_of_sizes)
        sized = replace(problem, hidden=hidden, intermediate=intermediate)
        for tiling in family.tilings(Device(arch, "", 1), sized):
            eligible = [
                [tactic for tactic in tiling.tactics(sized, op) if not tactic.rejection(sized, op)]
                for op in GEMMS
            ]
            for pair in product(*eligible):
                cases.setdefault(pair, Case(sized, pair[0], pair[1], tiling.max_tokens))
    return list(cases.values())


def _long_size(problem: Problem, like: int) -> int:
    """A race over a stage shows at few tokens only if a single tile refills that stage."""
    least = LONG_ROW_BYTES / min(problem.format.bytes_per_weight, 1)
    return math.ceil(least / SIZE_PERIOD) * SIZE_PERIOD + like % SIZE_PERIOD


def as_built(problem: Problem) -> Problem:
    """Returns the problem that a layer is checked with when it is built, before any call."""
    return replace(problem, top_k=1, dtype="bfloat16")


def small_layer(problem: Problem) -> Problem:
    """Returns a layer with few experts and bounded sizes, which launches the problem's kernels."""
    sizes = problem.hidden, problem.intermediate
    hidden, intermediate = (min(size, _long_size(problem, size)) for size in sizes)
    return replace(
        problem,
        hidden=hidden,
        intermediate=intermediate,
        num_experts=EXPERTS,
        local_experts=LOCAL_EXPERTS,
        top_k=TOP_K,
        deterministic=problem.ordered,
    )


def own_rounds(small: Problem, arch: str, family: Family) -> list[list[Case]]:
    """Returns one round, with every pair of a family's tactics that a small layer can run."""
    return [_every_pair(small, arch, family, [(small.hidden, small.intermediate)])]


def rounds_for(problem: Problem, arch: str, family: Family | None = None) -> list[list[Case]]:
    """Returns a round for each of `SUMS`, more for the short sizes, and one with a long K.

    The problem's sizes and dtype do not count. The family is the layer's home by default.
    """
    small, family = small_layer(problem), family or registry.home_family(arch, problem)
    variants = [replace(small, dtype=dtype, deterministic=ordered) for dtype, ordered in SUMS]
    rounds = [_every_pair(variant, arch, family, SIZES) for variant in variants]
    pairs = {(case.fc1, case.fc2) for cases in rounds for case in cases}
    for variant, size in product(variants, SHORT_SIZES):
        short = _every_pair(variant, arch, family, [size])
        rounds.append([case for case in short if (case.fc1, case.fc2) in pairs])
    long_sizes = [(_long_size(small, h), _long_size(small, i)) for h, i in SIZES[:3]]
    return [*rounds, _every_pair(variants[0], arch, family, long_sizes)]


def kernels_of(rounds: Iterable[Iterable[AnyCase]]) -> list[KernelSpec]:
    """Returns the kernels that the cases launch, each once."""
    cases = (case for cases in rounds for case in cases)
    specs = (spec for case in cases for spec in case.kernels())
    return list(dict.fromkeys(specs))


def blame(outcomes: Sequence[Outcome]) -> Faults:
    """Blames the tactic of a failed pair that passed with no other partner, or else both."""
    passed = {name for case, _, fault in outcomes if fault is None for name in case.names}
    faults: Faults = {}
    for case, _, fault in outcomes:
        if fault is not None:
            for name in [name for name in case.names if name not in passed] or case.names:
                faults.setdefault(name, fault)
    return faults
