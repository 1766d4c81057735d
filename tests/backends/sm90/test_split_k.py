"""K split among CTAs, on the GPU."""

import pytest
import torch

from moe_gemm.backends.cutedsl.family import gemm_specs
from moe_gemm.backends.cutedsl.kernels.specs import FC1_ENDED_SPLITS, FC2_ENDED_SPLITS
from moe_gemm.backends.launch import Call
from moe_gemm.backends.scratch import aligned
from tests.backends.sm90.test_a8 import Uneven
from tests.backends.sm90.test_tactics import MXFP4
from tests.support import a8, reference
from tests.support.cases import Plain, Random, poison
from tests.support.tactics import hidden_by_slot, tactic_pairs

pytestmark = pytest.mark.hopper
SIZES = 4, 6304, 2464
"""Each GEMM has uneven parts, and the tiles of one expert fill less than half of the card."""
CASES = {
    "nvfp4": lambda: Random("cuda", *SIZES),
    "mxfp4": lambda: MXFP4("cuda", *SIZES),
    "bf16": lambda: Plain("cuda", *SIZES),
    "w4a8": lambda: Uneven("mxfp4", *SIZES),
    "w8a8": lambda: Uneven("fp8", *SIZES),
}
IDS = {"one expert": [[2, -1]], "several waves": [[0, 1], [2, 3], *[[1, 3]] * 9]}


@pytest.mark.parametrize("name", CASES)
def test_split_sums_are_right_and_the_same_every_time(name):
    case = CASES[name]()
    biases = case.biases()
    layer = case.layer(biases=biases)
    executor = layer._executor
    problem = executor._problem(2, torch.bfloat16)
    every = tactic_pairs(problem)
    firsts, seconds = ([t for t in tactics if t.splits_k] for tactics in zip(*every, strict=True))
    pairs = list(zip(firsts, seconds, strict=True))
    executor._dispatcher.kernels.load(spec for pair in pairs for spec in gemm_specs(problem, *pair))
    assert len(pairs) >= 4
    for routing, ids in IDS.items():
        inputs = case.inputs(len(ids), ids=torch.tensor(ids, device="cuda"))
        for pair in pairs:
            built, outs = executor._build(problem, *pair), []
            for _ in range(5):
                scratch = poison(layer.workspace_bytes(len(ids), 2), "cuda")
                outs.append(torch.full_like(inputs[0], torch.nan))
                call = Call(*inputs, outs[-1], scratch, 0, None)
                built.launch(call, scratch.device.index)
            if problem.inputs.is_quantized:
                hidden = hidden_by_slot(built, call)
                expected = a8.moe(case.matrices, case.activation, *inputs, hidden, biases=biases)
            else:
                expected = case.expected(inputs, biases=biases)
            reference.assert_matches(outs[0], expected, f"{pair}:")
            assert all(torch.equal(out, outs[0]) for out in outs)
            counters = scratch[aligned(scratch.data_ptr()) - scratch.data_ptr() :]
            if routing == "one expert":
                assert counters[FC1_ENDED_SPLITS] > 1 and counters[FC2_ENDED_SPLITS] > 1
