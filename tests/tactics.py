"""Lists the tactics that are offered."""

from moe_gemm.planning import Planner
from moe_gemm.settings import read_settings
from tests.unit.toy import CARD


def tactic_pairs(problem):
    """FC1 and FC2 pairs that hold every eligible tactic, and mix the N tiles."""
    layer = Planner(read_settings(), CARD).runner(problem, 1)
    pairs = []
    for layout in layer.eligible:
        fc1, fc2 = (sorted(g.eligible, key=lambda t: t.n_tile) for g in layer.gemms[layout])
        pairs += zip(fc1, reversed(fc2), strict=True)
    return pairs
