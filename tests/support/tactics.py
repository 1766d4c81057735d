"""Lists the tactics that are offered, and reads back what they leave in the scratch."""

from itertools import cycle, islice

import torch

from moe_gemm.backends.registry import family_on
from moe_gemm.ops.moe import GEMMS


def tactic_pairs(problem, arch="sm_90"):
    """FC1 and FC2 pairs that hold every eligible tactic, and mix the N tiles."""
    pairs = []
    for layout in family_on(arch, "cutedsl").all_tilings(problem):
        fc1, fc2 = (
            [tactic for tactic in layout.tactics(problem, op) if not tactic.rejection(problem, op)]
            for op in GEMMS
        )
        pairs += islice(zip(cycle(fc1), cycle(reversed(fc2))), max(len(fc1), len(fc2)))
    assert pairs, f"{arch} offers no tactic for {problem}"
    return pairs


def hidden_by_slot(pipeline, call):
    """FC1's output as `[T, k, I]`, with zeros for the routes that are not local."""
    problem, local_ids = pipeline.problem, call.ids.flatten() - call.expert_offset
    routes = ((local_ids >= 0) & (local_ids < problem.local_experts)).nonzero().flatten()
    hidden = torch.zeros(len(local_ids), problem.intermediate, device=routes.device)
    if len(routes):
        hidden[routes] = pipeline.read_hidden(call, routes).float()
    return hidden.unflatten(0, call.ids.shape)
