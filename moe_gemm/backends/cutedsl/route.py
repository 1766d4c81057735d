"""The host side of the routing kernel."""

import torch

from autotune import Device
from moe_gemm._checks import alternatives
from moe_gemm.backends import launch
from moe_gemm.backends.cutedsl.kernels.route_spec import RouteArgs, RouteSpec
from moe_gemm.jit.cache import Kernel, KernelCache
from moe_gemm.ops.route import Routing
from moe_gemm.settings import read_settings

ARCHS = ("sm_90", "sm_100", "sm_103")
_kernels: dict[tuple[Routing, int, torch.device], Kernel] = {}


def spec_of(routing: Routing, experts: int) -> RouteSpec:
    """The kernel of a rule."""
    return RouteSpec(routing.scoring, experts, routing.groups)


def rejection(device: Device, routing: Routing, experts: int, top_k: int) -> str | None:
    """Why the kernel cannot run a router, or None."""
    if device.arch not in ARCHS:
        return f"it is built for {alternatives(ARCHS)}, and the device is {device.arch}"
    for what, count, most in (
        ("experts", experts, RouteSpec.max_experts),
        ("groups", routing.groups, RouteSpec.max_groups),
        ("routes per token", top_k, RouteSpec.max_top_k),
    ):
        if count > most:
            return f"it takes at most {most} {what}, not {count}"
    return None


def load(routing: Routing, experts: int, device: torch.device) -> Kernel:
    """Compiles if need be. Later calls are a lookup."""
    key = routing, experts, device
    kernel = _kernels.get(key)
    if kernel is None:
        spec, settings = spec_of(routing, experts), read_settings()
        cache = KernelCache(settings.cache_dir, Device.of(device).arch)
        if settings.strict and cache.missing([spec]):
            raise RuntimeError(
                f"cannot compile {spec.name} under MOE_GEMM_STRICT=1: "
                "run `moe-gemm compile` first, or build this Router once without it"
            )
        kernel = _kernels[key] = cache.load([spec])[0]
    return kernel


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
    return values, -(-tokens // RouteSpec.tokens_per_cta)


def route_in_kernel(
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
            return route_in_kernel(routing, top_k, logits, bias, selection_bias)
    tokens, experts = logits.shape
    ids = logits.new_empty((tokens, top_k), dtype=torch.int32)
    weights = logits.new_empty((tokens, top_k))
    if tokens:
        values, grid = arguments(routing, logits, bias, selection_bias, ids, weights)
        load(routing, experts, device)(tuple(values), grid, launch.current_stream(device.index))
    return ids, weights
