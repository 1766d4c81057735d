"""The runners that a workload's ranks look up, for the commands that need no weights."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from autotune import Runner
from autotune.keys import buckets_up_to
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.linear import DENSE_PACKINGS, LinearProblem, dense_precisions
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.presets import MODELS, Workload
from moe_gemm.ops.route import Routing
from moe_gemm.tuning.linear import LinearRunner
from moe_gemm.tuning.moe import LayerRunner
from moe_gemm.tuning.planner import Planner


def problems(workload: Workload) -> list[Problem]:
    """Those of its ranks that differ."""
    return list(dict.fromkeys(share.problem for share in workload.shares()))


def layer_runners(workload: Workload, planner: Planner) -> Iterator[LayerRunner]:
    """For every bucket up to the largest token count."""
    for problem in problems(workload):
        for tokens in planner.token_counts(max(workload.token_counts)):
            yield planner.runner(problem, tokens)


def dense_problems(workload: Workload) -> list[LinearProblem]:
    """The router's, any shared gate's, and the shared experts' with plain and quantised weights."""
    model, dtype = workload.model, workload.dtype
    router = LinearProblem(model.num_experts, model.hidden_size, dtype, dtype, "float32")
    sizes = model.shared_experts * model.intermediate_size, model.hidden_size
    quantized = workload.weights if workload.weights in DENSE_PACKINGS else "nvfp4"
    is_shared = workload.precision in dense_precisions(FORMATS[quantized])
    kinds = (dtype, ""), (quantized, workload.precision if is_shared else "")
    return [
        router,
        *([replace(router, n=1)] if model.has_shared_gate else []),
        *(
            LinearProblem.of(n, k, weights, dtype, in_float32=False, precision=precision)
            for weights, precision in kinds
            for n, k in dict.fromkeys((sizes, sizes[::-1]))
            if model.shared_experts
        ),
    ]


def block_runners(workload: Workload, planner: Planner) -> Iterator[Runner[Any]]:
    """The layer's, and those of the dense products round it."""
    yield from layer_runners(workload, planner)
    for problem in dense_problems(workload):
        for tokens in buckets_up_to(max(workload.token_counts)):
            yield planner.linear_runner(problem, tokens)


def likely_routers(runners: Iterable[Runner[Any]]) -> Iterator[tuple[int, Routing]]:
    """E and the rules that a router with such a product may have: a key does not hold its rule."""
    products = (runner.problem for runner in runners if isinstance(runner, LinearRunner))
    for experts in sorted({p.n for p in products if p.out_dtype == "float32" and p.n > 1}):
        presets = (model.router for model in MODELS.values() if model.num_experts == experts)
        for rule in (Routing(), Routing("sigmoid"), *presets):
            yield experts, rule
