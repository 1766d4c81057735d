"""Whether a GPU has kernels of ours that are worth taking a layer from the engine for."""

import torch

from autotune import Device
from moe_gemm.backends import registry
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import read_settings
from moe_gemm.tuning.planner import Planner
from moe_gemm.verify.first_use import known_faults

_TOKEN_COUNTS = (1, 1 << 16)
"""Some tactics take only few tokens, and a tile rule may hold only for few."""


def missing_kernels(problem: Problem, device: torch.device, allows_triton: bool) -> str | None:
    """Why the engine's kernel should keep a layer that we could build, or None.

    The engines' kernels are tuned for each GPU, and our Triton ones are not. This also runs the
    first-use check, since a layer can no longer be handed back once its weights are loaded.
    """
    card = Device.of(device)
    if not card.sm_count:
        return None
    backends = ("cutedsl", "triton") if allows_triton else ("cutedsl",)
    if registry.offered(card, problem, "auto")[0].backend not in backends:
        reason = registry.rejection("cutedsl", card, problem) or "none of its tactics fits"
        return (
            f"the cutedsl backend cannot run it, as {reason} "
            "(MOE_GEMM_BACKEND=triton allows our Triton kernels, which may be slower)"
        )
    settings = read_settings()
    faults = known_faults(problem, device, settings)
    planner = Planner(settings, card, faults)
    for tokens in _TOKEN_COUNTS:
        if not any(t.backend in backends for t in planner.runner(problem, tokens).eligible):
            causes = dict.fromkeys([*faults.values(), *(f"{pin} is set" for pin in settings.pins)])
            return f"no tactic is left for it on {card.arch} ({'; '.join(list(causes)[:3])})"
    return None
