"""Every tactic beside other work on the GPU, where a race that it wins alone can be lost."""

from functools import partial

import pytest

from moe_gemm.backends.registry import FAMILIES
from moe_gemm.ops.moe import MAX_ROW_ERROR
from moe_gemm.verify.neighbours import Neighbour, Replayed, memory_flood, sm_holder
from tests.support.cases import InFormat, layer_in
from tests.support.every_value import INT4_KERNELS
from tests.support.tactics import call_of, launchers_of, main_pairs, result_of

pytestmark = pytest.mark.hopper
SIZES = 12, 2304, 1536
"""Both GEMMs go round their ring of stages, and can split K."""
TOP_K = 2
"""Two atomic adds give the same sum in either order, so a right result repeats bit for bit."""
SUBJECTS = [
    (family.backend, *pair)
    for family in (FAMILIES["sm90"], FAMILIES["warp_mma"])
    for pair in main_pairs(family, *INT4_KERNELS * (family.name == "sm90"))
]


@pytest.mark.parametrize(("backend", "weights", "precision"), SUBJECTS)
def test_every_tactic_gives_the_result_that_it_gives_alone(backend, weights, precision):
    case = InFormat(weights, "cuda", *SIZES)
    layer = layer_in(case, precision, backend=backend)
    flood, holder = memory_flood(), sm_holder()
    other_layer = Neighbour(partial(layer, *case.inputs(40, TOP_K)))
    wrong = []
    for tiling, name, launcher in launchers_of(layer, TOP_K, backend):
        many = min(getattr(tiling, "token_tile", 8) * SIZES[0] // TOP_K, tiling.max_tokens)
        for tokens, neighbours, replays in (
            (8, [flood], 200),
            (many, [flood, holder, other_layer], 50),
        ):
            call = call_of(layer, case.inputs(tokens, TOP_K))
            errors = Replayed(partial(result_of, launcher, call)).errors_beside(neighbours, replays)
            # Which rows fall in a split tile, and so how they are rounded, depends on the sort.
            limit = MAX_ROW_ERROR if "split" in name and tokens > 8 else 0
            if (errors > limit).any():
                wrong.append(f"{name}, {tokens} tokens: {(errors > limit).sum()} of {replays}")
    assert wrong == []
