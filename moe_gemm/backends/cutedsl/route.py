"""The host side of the routing kernel."""

from collections.abc import Sequence
from functools import partial

import torch
from typing_extensions import override

from moe_gemm.backends import launch
from moe_gemm.backends.base import Route, RouteTactic
from moe_gemm.backends.cutedsl.kernels.route_spec import RouteArgs, RouteSpec
from moe_gemm.formats.geometry import cdiv
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.ops.route import RouteProblem, Routing


class CuteRoute(RouteTactic):
    """One kernel scores, chooses and weighs."""

    backend = "cutedsl"

    @override
    def rejection(self, problem: RouteProblem) -> str | None:
        for what, count, most in (
            ("experts", problem.experts, RouteSpec.max_experts),
            ("groups", problem.routing.groups, RouteSpec.max_groups),
            ("routes per token", problem.top_k, RouteSpec.max_top_k),
        ):
            if count > most:
                return f"it takes at most {most} {what}, not {count}"
        return None

    @override
    def kernels(self, problem: RouteProblem) -> list[KernelSpec]:
        return [spec_of(problem.routing, problem.experts)]

    @override
    def bind(self, kernels: Sequence[Kernel]) -> Route:
        return partial(route_in_kernel, kernels[0])


def spec_of(routing: Routing, experts: int) -> RouteSpec:
    """The kernel of a rule."""
    return RouteSpec(routing.scoring, experts, routing.groups)


def arguments(
    routing: Routing,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    selection_bias: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> tuple[RouteArgs, int]:
    """A launch's arguments, and its grid."""
    tokens, top_k = ids.shape
    values = RouteArgs(
        logits.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        0 if selection_bias is None else selection_bias.data_ptr(),
        ids.data_ptr(),
        weights.data_ptr(),
        tokens,
        top_k,
        routing.top_groups,
        int(routing.renormalize),
        routing.scale,
    )
    return values, cdiv(tokens, RouteSpec.tokens_per_cta)


def route_in_kernel(
    kernel: Kernel,
    routing: Routing,
    top_k: int,
    logits: torch.Tensor,
    bias: torch.Tensor | None,
    selection_bias: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`route_in_torch` in one launch, for contiguous float32 tensors."""
    device = logits.device
    if torch.cuda.current_device() != device.index:
        with torch.cuda.device(device):
            return route_in_kernel(kernel, routing, top_k, logits, bias, selection_bias)
    tokens = logits.shape[0]
    ids = logits.new_empty((tokens, top_k), dtype=torch.int32)
    weights = logits.new_empty((tokens, top_k))
    if tokens:
        values, grid = arguments(routing, logits, bias, selection_bias, ids, weights)
        kernel(tuple(values), grid, launch.current_stream(device.index))
    return ids, weights
