"""What each kind of module has checked before its first use. One subject has one record."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from autotune import Device
from moe_gemm.backends import registry
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.linear import LinearProblem
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.route import RouteProblem
from moe_gemm.verify.cases import AnyCase, kernels_of, rounds_for
from moe_gemm.verify.dense_cases import LinearCase, RouteCase, small_product

AnyProblem = Problem | LinearProblem | RouteProblem
DTYPES = ("bfloat16", "float16")


class Subject(NamedTuple):
    """Some kernels that are checked together.

    Attributes:
        name: Holds all that decides which kernels they are, but for the build and architecture.
        has_run: Whether their family was tested on such a device, so that they need no check.
        rounds: Makes their cases.
    """

    name: str
    has_run: bool
    rounds: Callable[[], Sequence[Sequence[AnyCase]]]


def _layer(problem: Problem, arch: str) -> Subject:
    name = f"{problem.weights}-{problem.precision}-{problem.activation.name}"
    has_run = registry.home_family(arch, problem).has_run
    return Subject(name + "-bias" * problem.biased, has_run, partial(rounds_for, problem, arch))


def _linear(problem: LinearProblem, arch: str) -> Subject:
    """Those of the first family that has dense products there, for x in either dtype."""
    device, products = Device(arch, "", 1), [small_product(problem, dtype) for dtype in DTYPES]
    families = (family for family in registry.FAMILIES.values() if family.runs_on(arch))
    family = next(family for family in families if family.linear_tactics(device))

    def rounds() -> list[list[LinearCase]]:
        tactics = family.linear_tactics(device) if family.backend != "torch" else ()
        return [[LinearCase(p, t) for t in tactics if not t.rejection(p, device)] for p in products]

    first = products[0]
    name = f"linear-{first.weights}-{first.precision}-{first.out_dtype}-{first.n}x{first.k}"
    return Subject(name, family.has_run, rounds)


def _router(problem: RouteProblem, arch: str) -> Subject:
    """The very kernel that the router runs."""
    rule, family = problem.routing, registry.family_on(arch, "cutedsl")
    tactic, reason = registry.route_verdicts(arch, problem)["cutedsl"]
    cases = [] if reason else [RouteCase(problem, tactic)]
    name = f"route-{rule.scoring}-{problem.top_k}of{problem.experts}"
    name += f"-{rule.top_groups}of{rule.groups}{'-renormalized' * rule.renormalize}"
    return Subject(name, family is None or family.has_run, lambda: [cases])


def subject_of(problem: AnyProblem, arch: str) -> Subject:
    """The kernels that a module with this problem may run by default."""
    match problem:
        case LinearProblem():
            return _linear(problem, arch)
        case RouteProblem():
            return _router(problem, arch)
        case _:
            return _layer(problem, arch)


def is_checked(problem: LinearProblem, backend: str) -> bool:
    """Plain weights run on cuBLAS unless tuning, which checks each candidate, finds better."""
    return backend != "torch" and (problem.format is not None or backend != "auto")


def first_use_kernels(problem: AnyProblem, arch: str) -> list[KernelSpec]:
    """All that its check launches, for a cache that is filled ahead of time."""
    subject = subject_of(problem, arch)
    return [] if subject.has_run else kernels_of(subject.rounds())
