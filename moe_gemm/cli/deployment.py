"""The runners that a workload's ranks look up, for the commands that need no weights."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from autotune import Runner
from autotune.keys import buckets_up_to
from moe_gemm.formats.registry import FORMATS, common_format
from moe_gemm.ops.linear import DENSE_PACKINGS, LinearProblem, dense_precisions
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.presets import MODELS, Workload
from moe_gemm.ops.route import Routing
from moe_gemm.ops.sharding import engine_shards
from moe_gemm.tuning.linear import LinearRunner
from moe_gemm.tuning.moe import LayerRunner
from moe_gemm.tuning.planner import Planner


def problems(workload: Workload) -> list[Problem]:
    """The different problems of its ranks, rank 0's first, and any more that an engine has."""
    own = [share.problem for share in workload.shares()]
    is_sliced = workload.cuts_like_engines and workload.parallel_mode.endswith("TP")
    served = _engine_problems(workload, own[0]) if is_sliced else ()
    return list(dict.fromkeys(map(_as_held, [*own, *served])))


def _as_held(problem: Problem) -> Problem:
    """The scales of narrow matrices fit several formats, and a layer takes the first of them."""
    sizes, meta = (problem.intermediate, problem.hidden), partial(torch.empty, device="meta")
    up, down = (problem.format.blank(shape, meta) for shape in (sizes, sizes[::-1]))
    return replace(problem, weights=common_format({"up": up, "down": down}).name)


def _engine_problems(workload: Workload, first: Problem) -> Iterator[Problem]:
    """The engines cut channels in their own ways, and SGLang may route to the shared expert."""
    model, whole = workload.model, FORMATS[workload.weights]
    for channels, weights in engine_shards(model.intermediate_size, workload.world_size, whole):
        yield (problem := replace(first, intermediate=channels, weights=weights.name))
        if model.shared_experts == 1 and not model.has_shared_gate:
            experts = model.num_experts + 1
            yield replace(
                problem, num_experts=experts, local_experts=experts, top_k=model.top_k + 1
            )


def layer_runners(workload: Workload, planner: Planner) -> Iterator[LayerRunner]:
    """The layer's runners, for every bucket up to the largest token count."""
    for problem in problems(workload):
        for tokens in planner.token_counts(max(workload.token_counts)):
            yield planner.runner(problem, tokens)


def dense_problems(workload: Workload) -> list[LinearProblem]:
    """The products of the router, any shared gate, and the shared experts, plain and quantised."""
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
    """The layer's runners, and those of the dense products round it."""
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
