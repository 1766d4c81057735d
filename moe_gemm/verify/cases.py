"""The small layers that put every tactic to the test, and whom to blame when one fails."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from autotune import Device
from moe_gemm.backends.base import GemmTactic, Tiling
from moe_gemm.backends.registry import home_family, layer_kernels
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.verify.dense_cases import LinearCase, RouteCase

SIZES = ((1776, 1008), (1648, 880), (1680, 304), (304, 2352))
"""Hidden and intermediate. No tile divides them. The first three give Hopper each stage length.

With the last, a few tokens leave FC2 so few tiles that it splits their K."""
SHORT_SIZES = ((4176, 176), (304, 48))
"""As under tensor parallelism, FC2's tiles have one stage. With the first, FC2 runs in slabs.

There FC1 splits its K, too. Between them they end Blackwell's K with each length of a short stage.
"""
EXPERTS, LOCAL_EXPERTS, TOP_K = 16, 12, 2
SUMS = (("bfloat16", False), ("float16", False), ("bfloat16", True))
"""The dtypes and kinds of sum, deterministic or not, that have an FC2 kernel of their own."""
Faults = dict[tuple[str, str], str]
"""By op and tactic name."""


class Case(NamedTuple):
    """A layer, and a pair of tactics with the largest call that they take."""

    problem: Problem
    fc1: GemmTactic
    fc2: GemmTactic
    max_tokens: float = math.inf

    @property
    def names(self) -> list[tuple[str, str]]:
        """Each tactic's, with its op."""
        return [("fc1", str(self.fc1)), ("fc2", str(self.fc2))]

    def kernels(self) -> list[KernelSpec]:
        """All that it launches."""
        return layer_kernels(self.problem, self.fc1, self.fc2)


AnyCase = Case | LinearCase | RouteCase


class Outcome(NamedTuple):
    """A case's relative error, or how it failed."""

    case: AnyCase
    error: float | None
    fault: str | None


def checked_tilings(problem: Problem, arch: str) -> Sequence[Tiling]:
    """Those of the family that a layer runs by default, unless that is torch's."""
    device, home = Device(arch, "", 1), home_family(arch, problem)
    is_ours = home.backend != "torch" and home.rejection(device, problem) is None
    return home.tilings(device, problem) if is_ours else ()


def _every_pair(problem: Problem, arch: str, sizes: Iterable[tuple[int, int]]) -> list[Case]:
    cases: dict[tuple[GemmTactic, ...], Case] = {}
    for pair_of_sizes, tiling in product(sizes, checked_tilings(problem, arch)):
        hidden, intermediate = (n + -n % problem.format.size_multiple for n in pair_of_sizes)
        sized = replace(problem, hidden=hidden, intermediate=intermediate)
        eligible = [
            [tactic for tactic in tiling.tactics(sized, op) if not tactic.rejection(sized, op)]
            for op in GEMMS
        ]
        for pair in product(*eligible):
            cases.setdefault(pair, Case(sized, pair[0], pair[1], tiling.max_tokens))
    return list(cases.values())


def rounds_for(problem: Problem, arch: str) -> list[list[Case]]:
    """For each of `SUMS` a list, and then one for each short size with the same tactics.

    The problem's sizes and dtype do not count.
    """
    small = replace(problem, num_experts=EXPERTS, local_experts=LOCAL_EXPERTS, top_k=TOP_K)
    variants = [replace(small, dtype=dtype, deterministic=ordered) for dtype, ordered in SUMS]
    rounds = [_every_pair(variant, arch, SIZES) for variant in variants]
    pairs = {(case.fc1, case.fc2) for cases in rounds for case in cases}
    for variant, size in product(variants, SHORT_SIZES):
        rounds.append([c for c in _every_pair(variant, arch, [size]) if (c.fc1, c.fc2) in pairs])
    return rounds


def kernels_of(rounds: Iterable[Iterable[AnyCase]]) -> list[KernelSpec]:
    """All that the cases launch."""
    cases = (case for cases in rounds for case in cases)
    specs = (spec for case in cases for spec in case.kernels())
    return list(dict.fromkeys(specs))


def blame(outcomes: Sequence[Outcome]) -> Faults:
    """Of each pair that failed, those that passed with no other partner; both if each did."""
    passed = {name for case, _, fault in outcomes if fault is None for name in case.names}
    faults: Faults = {}
    for case, _, fault in outcomes:
        if fault is not None:
            for name in [name for name in case.names if name not in passed] or case.names:
                faults.setdefault(name, fault)
    return faults
