"""What each kind of module has checked before its first use. One subject has one record."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from autotune import Device
from moe_gemm.backends import registry
from moe_gemm.backends.base import Family
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.linear import LinearProblem
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.route import RouteProblem
from moe_gemm.verify import cases
from moe_gemm.verify.cases import AnyCase, kernels_of
from moe_gemm.verify.dense_cases import LinearCase, RouteCase, small_product
from moe_gemm.verify.has_run import has_run

AnyProblem = Problem | LinearProblem | RouteProblem
DTYPES = ("bfloat16", "float16")


class Subject(NamedTuple):
    """Some kernels of one family that are checked together.

    Attributes:
        family: Whose kernels they are.
        name: Holds all that decides which of the family's kernels they are, but for the build and
            the architecture.
        rounds: Makes their cases.
        every_size: For a layer, the same tactics at all sizes, which `doctor --verify` checks.
    """

    family: Family
    name: str
    rounds: Callable[[], Sequence[Sequence[AnyCase]]]
    every_size: "Subject | None" = None


def _layer(problem: Problem, arch: str, wanted: str) -> list[Subject]:
    """Every backend that may compete counts, since a table from elsewhere may choose any."""
    small = cases.small_layer(problem)
    kind = f"{problem.weights}-{problem.precision}-{problem.activation.name}"
    kind += "-bias" * problem.biased
    own = f"{kind}-{hashlib.sha256(repr(small).encode()).hexdigest()[:12]}"
    return [
        Subject(
            family,
            own,
            partial(cases.own_rounds, small, arch, family),
            Subject(family, kind, partial(cases.rounds_for, problem, arch, family)),
        )
        for family in cases.offered_families(problem, arch, wanted)
    ]


def _linear(problem: LinearProblem, arch: str, wanted: str) -> list[Subject]:
    """Each family's dense products are checked for x in either dtype."""
    device, products = Device(arch, "", 1), [small_product(problem, dtype) for dtype in DTYPES]

    def rounds(family: Family) -> list[list[LinearCase]]:
        tactics = family.linear_tactics(device)
        return [[LinearCase(p, t) for t in tactics if not t.rejection(p, device)] for p in products]

    first = products[0]
    name = f"linear-{first.weights}-{first.precision}-{first.out_dtype}-{first.n}x{first.k}"
    return [
        Subject(family, name, partial(rounds, family))
        for family in registry.FAMILIES.values()
        if family.answers_to(wanted) and family.runs_on(arch) and any(rounds(family))
    ]


def _router(problem: RouteProblem, arch: str, wanted: str) -> list[Subject]:
    """The very kernel that the router runs is checked."""
    rule, family = problem.routing, registry.family_on(arch, "cutedsl")
    tactic, reason = registry.route_verdicts(arch, problem)["cutedsl"]
    if family is None or reason or not family.answers_to(wanted):
        return []
    name = f"route-{rule.scoring}-{problem.top_k}of{problem.experts}"
    name += f"-{rule.top_groups}of{rule.groups}{'-renormalized' * rule.renormalize}"
    return [Subject(family, name, lambda: [[RouteCase(problem, tactic)]])]


def subjects_of(problem: AnyProblem, arch: str, wanted: str = "auto") -> list[Subject]:
    """Returns all of our kernels that a module may run, given the backend that it was asked for."""
    match problem:
        case LinearProblem():
            subjects = _linear(problem, arch, wanted)
        case RouteProblem():
            subjects = _router(problem, arch, wanted)
        case _:
            subjects = _layer(problem, arch, wanted)
    return [subject for subject in subjects if subject.family.toolchain]


def unrun_subjects(problem: AnyProblem, arch: str, wanted: str = "auto") -> list[Subject]:
    """Returns those of a module's subjects that need the check."""
    return [s for s in subjects_of(problem, arch, wanted) if not has_run(s.family, arch)]


def first_use_kernels(problem: AnyProblem, arch: str, wanted: str = "auto") -> list[KernelSpec]:
    """Returns all that a module's checks launch, for a cache that is filled ahead of time."""
    problems = [problem, cases.as_built(problem)] if isinstance(problem, Problem) else [problem]
    subjects = (subject for each in problems for subject in unrun_subjects(each, arch, wanted))
    return kernels_of(round_ for subject in subjects for round_ in subject.rounds())
