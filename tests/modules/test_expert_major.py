"""Calls with `expert_counts`, whose rows are mostly padding."""

import pytest
import torch

from moe_gemm import TilePolicy
from tests.support import reference
from tests.support.cases import Random, uniform, uniform_inputs

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)]
CAPACITY = 9
COUNTS = [0, 1, 8, 9, 100, -3, 4, 0]


def padded_rows(case, counts=COUNTS):
    """x and weights with NaN in their unused rows, and the ids that say the same as the counts."""
    ids = [[e if row < count else -1] for e, count in enumerate(counts) for row in range(CAPACITY)]
    x, ids, weights = case.inputs(len(ids), ids=torch.tensor(ids, device=case.device))
    x[ids[:, 0] < 0], weights[ids < 0] = torch.nan, torch.nan
    return x, ids, weights


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("threshold", [0, 16])
def test_used_rows_match_and_the_others_are_zero(device, threshold):
    case = Random(device)
    policy = TilePolicy(fc2_n256_min_tokens=threshold)
    layer = case.layer(num_experts=32, expert_offset=16, policy=policy)
    assert layer.backend == {"cpu": "torch", "cuda": "cutedsl"}[device]
    (x, ids, weights), counts = padded_rows(case), torch.tensor(COUNTS, device=device)
    out = layer(x, expert_counts=counts.int())
    reference.assert_matches(out, case.expected((x, ids, torch.ones_like(weights))))
    workspace = x.new_empty(layer.workspace_bytes(len(x), 1), dtype=torch.uint8).fill_(0xFF)
    out.fill_(torch.nan)
    assert layer(x, None, weights, out, workspace, expert_counts=counts) is out
    reference.assert_matches(out, case.expected((x, ids, weights)))
    assert layer(x[:0], expert_counts=counts).shape == (0, 256)


@pytest.mark.hopper
def test_a_graph_sees_new_counts():
    case, counts = Random("cuda"), torch.zeros(8, dtype=torch.int32, device="cuda")
    layer = case.layer(num_experts=32, policy=TilePolicy(fc2_n256_min_tokens=16))
    x, ids, weights = padded_rows(case)
    layer.warmup(len(x), 1, expert_major=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x, topk_weights=weights, expert_counts=counts)
    counts.copy_(torch.tensor(COUNTS))
    graph.replay()
    reference.assert_matches(out, case.expected((x, ids, weights)))


@pytest.mark.parametrize(
    ("policy", "tiles"),
    [
        (TilePolicy(), {128, 256}),
        (TilePolicy(fc2_n256_min_tokens=2048), {128}),
        (TilePolicy(fc2_n256_min_tokens=2048, fc2_n_tile=256), {256}),
    ],
)
def test_padding_makes_no_tile_eligible(launched, policy, tiles):
    # At this size the cost model picks N256 wherever it may.
    case, rows = Random("cpu", hidden=1024), 8192
    layer, (x, ids, weights) = case.layer(policy=policy), case.inputs(rows, top_k=1)
    plain, padded = (layer.explain(rows, 1, expert_major=flag)["fc2"] for flag in (False, True))
    assert {tactic["n_tile"] for tactic in padded["candidates"]} == tiles
    assert (plain["key"] == padded["key"]) == (256 in tiles)
    layer(x, ids, weights)
    layer(x, expert_counts=torch.ones(8, dtype=torch.int32))
    layer(x, ids, weights)
    ran = [spec.n_tile for spec, _ in launched if spec.name.startswith("fc2")]
    assert ran == [report["choice"]["n_tile"] for report in (plain, padded, plain)]


def test_wrong_arguments_are_named():
    layer, (x, ids, weights) = uniform("cpu"), uniform_inputs("cpu", 16)
    counts = torch.ones(8, dtype=torch.int32)
    for call, message in (
        (lambda: layer(x), "topk_ids must be a torch.Tensor"),
        (lambda: layer(x, ids, weights, expert_counts=counts), "topk_ids must be None"),
        (lambda: layer(x, expert_counts=counts[:7]), r"expert_counts must have shape \[8\]"),
        (lambda: layer(x, expert_counts=counts.float()), "expert_counts must have dtype"),
        (lambda: layer(x, expert_counts=[1] * 8), "expert_counts must be a torch.Tensor"),
        (lambda: layer(x[:9], expert_counts=counts), r"\[8 \* capacity, H\].* got \[9, 256\]"),
        (lambda: layer(x.view(2, 8, -1), expert_counts=counts), r"\[8 \* capacity, H\]"),
        (lambda: layer(None, expert_counts=counts), "x must be a torch.Tensor"),
        (lambda: layer(x, None, weights, expert_counts=counts), r"must have shape \[16, 1\]"),
        (lambda: layer.warmup(16, 2, expert_major=True), "top_k must be 1"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
