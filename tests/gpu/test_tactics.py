"""Every tactic that is offered, on the GPU."""

import pytest
import torch

from moe_gemm import GeGLU, ReLU2, SwiGLU, pipeline
from moe_gemm.planning import gemm_specs
from tests import reference
from tests.cases import Random, poison
from tests.tactics import tactic_pairs

pytestmark = pytest.mark.hopper
EDGES = [1, 127, 0, 128, 129, 255, 256, 257, 700, 1500]
# One row count for every wgmma width, so that each of a kernel's main loops runs.
ROWS_PER_EXPERT = EDGES + [rows - index % 8 for index, rows in enumerate(range(8, 257, 8))]


# By the longest stage that K allows. No tile divides any of these sizes.
K256, K128, K64 = (1776, 1008), (1648, 880), (1680, 304)
BF16, FP16 = torch.bfloat16, torch.float16


@pytest.mark.parametrize(
    ("hidden", "intermediate", "activation", "deterministic", "dtype"),
    [
        (*sizes, *variant, dtype)
        for sizes in (K256, K128, K64)
        for variant in ((SwiGLU(), False), (GeGLU(), True), (ReLU2(), False))
        for dtype in (BF16, FP16)
    ],
    ids=str,
)
def test_every_tactic_matches(hidden, intermediate, activation, deterministic, dtype):
    case = Random("cuda", len(ROWS_PER_EXPERT), hidden, intermediate, activation)
    counts = torch.tensor([300 + sum(ROWS_PER_EXPERT) % 2, *ROWS_PER_EXPERT], device="cuda")
    ids = torch.arange(-1, case.experts, device="cuda").repeat_interleave(counts)
    ids = ids[case.rand(len(ids)).argsort()].view(-1, 2)
    inputs = case.inputs(len(ids), dtype=dtype, ids=ids)
    expected = case.expected(inputs)

    layer = case.layer(deterministic=deterministic, backend="cutedsl")
    backend = layer._backend
    problem = backend._problem(2, dtype)
    pairs = tactic_pairs(problem)
    backend._kernels.load(spec for pair in pairs for spec in gemm_specs(problem, *pair))
    for fc1, fc2 in pairs:
        out = torch.full_like(inputs[0], torch.nan)
        call = pipeline.Call(*inputs, out, poison(layer.workspace_bytes(len(ids), 2), "cuda"), 0)
        pipeline.run(backend._build(problem, fc1, fc2).launches(call), out.device.index)
        reference.assert_matches(out, expected, f"{fc1} with {fc2}:")


@pytest.mark.parametrize("offset", [0, 8], ids=["busy", "idle"])
def test_fc2_in_slabs_of_columns(monkeypatch, offset):
    monkeypatch.setattr(pipeline, "SLAB_BYTES", 2 * 1000 * 768)
    case = Random("cuda", 8, 2576, 48)
    layer = case.layer(num_experts=16, expert_offset=offset)
    inputs = case.inputs(1000, 3)
    assert layer._backend._pipeline(1000, 3, BF16)._sizes(1000).slab_blocks in (3, 6)
    case.check(layer, inputs, expert_offset=offset)
