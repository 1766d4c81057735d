"""Lists the tactics that are offered, and reads back what they leave in the scratch."""

from itertools import cycle, islice

import torch

from moe_gemm.backends.launch import Call
from moe_gemm.backends.registry import family_on, layer_kernels, offered
from moe_gemm.formats.registry import MAIN_FORMATS
from moe_gemm.ops.moe import GEMMS
from tests.support.cases import poison


def main_pairs(family, *variants):
    """The formats and precisions that a family takes, less the variants that are not named."""
    return [pair for pair in family.packings if pair[0] in (*MAIN_FORMATS, *variants)]


def pairs_under(tiling, problem):
    """FC1 and FC2 pairs that hold every eligible tactic of a tiling, and mix the N tiles."""
    fc1, fc2 = (
        [tactic for tactic in tiling.tactics(problem, op) if not tactic.rejection(problem, op)]
        for op in GEMMS
    )
    return list(islice(zip(cycle(fc1), cycle(reversed(fc2))), max(len(fc1), len(fc2))))


def tactic_pairs(problem, arch="sm_90", backend="cutedsl"):
    """Those of every tiling that sorts. A test that looped over none would pass, so that fails."""
    tilings = family_on(arch, backend).all_tilings(problem)
    pairs = [pair for tiling in tilings for pair in pairs_under(tiling, problem)]
    assert pairs, f"{arch} offers no tactic for {problem}"
    return pairs


def launchers_of(layer, top_k, backend="cutedsl", dtype=torch.bfloat16):
    """For each pair of a backend's tactics that a layer may run: its tiling, name and launcher."""
    executor = layer._executor
    problem, dispatcher = executor._problem(top_k, dtype), executor._dispatcher
    tilings = offered(dispatcher.device, problem, backend)
    pairs = [(tiling, pair) for tiling in tilings for pair in pairs_under(tiling, problem)]
    assert pairs
    dispatcher.kernels.load(spec for _, pair in pairs for spec in layer_kernels(problem, *pair))
    return [(t, f"{fc1} with {fc2}", executor._build(problem, fc1, fc2)) for t, (fc1, fc2) in pairs]


def call_of(layer, inputs, **options):
    """A call of a launcher, whose output and scratch are poisoned."""
    out = torch.full_like(inputs[0], torch.nan)
    scratch = poison(layer.workspace_bytes(*inputs[1].shape), out.device)
    return Call(*inputs, out, scratch, 0, layer._executor.scales, **options)


def result_of(launcher, call):
    launcher.launch(call, call.out.device.index)
    return call.out


def hidden_by_slot(pipeline, call):
    """FC1's output as `[T, k, I]`, with zeros for the routes that are not local."""
    problem, local_ids = pipeline.problem, call.ids.flatten() - call.expert_offset
    routes = ((local_ids >= 0) & (local_ids < problem.local_experts)).nonzero().flatten()
    hidden = torch.zeros(len(local_ids), problem.intermediate, device=routes.device)
    if len(routes):
        hidden[routes] = pipeline.read_hidden(call, routes).float()
    return hidden.unflatten(0, call.ids.shape)
