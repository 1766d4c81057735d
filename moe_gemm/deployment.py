"""The runners that a workload's ranks look up, for the commands that need no weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from autotune import Runner, bucket
from moe_gemm.kernel_cache import KernelCache
from moe_gemm.linear.runner import LinearRunner
from moe_gemm.linear.tactics import LinearProblem
from moe_gemm.planning import Planner
from moe_gemm.problem import Problem
from moe_gemm.runners import LayerRunner
from moe_gemm.workloads import Workload


def problems(workload: Workload) -> list[Problem]:
    """Those of its ranks that differ."""
    return list(dict.fromkeys(share.problem for share in workload.shares()))


def layer_runners(workload: Workload, planner: Planner) -> Iterator[LayerRunner]:
    """For every bucket up to the largest token count."""
    for problem in problems(workload):
        for tokens in planner.token_counts(max(workload.token_counts)):
            yield planner.runner(problem, tokens)


def dense_problems(workload: Workload) -> list[LinearProblem]:
    """The router's, and the shared experts' with plain and with NVFP4 weights."""
    model, dtype = workload.model, workload.dtype
    router = LinearProblem(model.num_experts, model.hidden_size, dtype, dtype, "float32")
    sizes = model.shared_experts * model.intermediate_size, model.hidden_size
    return [
        router,
        *(
            replace(router, n=n, k=k, weights=weights, out_dtype=dtype)
            for weights in (dtype, "nvfp4")
            for n, k in dict.fromkeys((sizes, sizes[::-1]))
            if model.shared_experts
        ),
    ]


def block_runners(workload: Workload, planner: Planner) -> Iterator[Runner[Any]]:
    """The layer's, and those of the dense products round it."""
    yield from layer_runners(workload, planner)
    cache = KernelCache(planner.settings.cache_dir, planner.device.arch)
    for problem in dense_problems(workload):
        for power in range(bucket(max(workload.token_counts)).bit_length()):
            yield LinearRunner(problem, planner.device, 1 << power, planner.tuner, cache)
