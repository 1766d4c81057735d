"""`deterministic` repeats a batch's bits, and `batch_invariant` a token's in any batch."""

from dataclasses import replace

import pytest
import torch

import autotune
from autotune import Device
from moe_gemm import SwiGLU
from moe_gemm.backends.registry import FAMILIES, offered
from moe_gemm.ops.moe import GEMMS, Problem
from moe_gemm.settings import read_settings
from moe_gemm.tuning.catalog import MoECatalog
from moe_gemm.tuning.planner import Planner
from tests.support.cases import InFormat, Random, layer_in
from tests.support.tactics import call_of, launchers_of, main_pairs, pairs_under, result_of

PROBLEM = Problem(4096, 2048, 8, 8, 2, "bfloat16", SwiGLU())
ON_HOPPER = main_pairs(FAMILIES["sm90"])


def eligible(problem, arch):
    tilings = offered(Device(arch, "a GPU", 132), problem, "auto")
    return [pair for tiling in tilings for pair in pairs_under(tiling, problem)]


@pytest.mark.parametrize(("arch", "precision"), [("sm_90", "w4a16"), ("sm_100", "w4a4")])
def test_a_deterministic_layer_never_splits_k(arch, precision):
    problem = replace(PROBLEM, precision=precision)
    assert "_split" in str([str(fc1) for fc1, _ in eligible(problem, arch)])
    pairs = eligible(replace(problem, deterministic=True), arch)
    assert pairs and not any("_split" in str(tactic) for pair in pairs for tactic in pair)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])
@pytest.mark.parametrize(("weights", "precision"), ON_HOPPER)
def test_batch_invariance_leaves_one_family_with_one_order_of_summing(weights, precision, arch):
    problem = replace(PROBLEM, weights=weights, precision=precision, batch_invariant=True)
    pairs = eligible(problem, arch)
    assert problem.deterministic and len({fc1.family for fc1, _ in pairs}) == 1
    assert not any("direct" in str(fc1) or "_split" in str(fc1) for fc1, _ in pairs)
    for tactics in zip(*pairs, strict=True):
        assert len({getattr(tactic, "sum_k", None) for tactic in tactics}) == 1
    assert pairs[0][0].family != "triton" or len(pairs) == 1


def test_batch_invariance_has_keys_of_its_own_that_can_be_tuned_offline():
    planner = Planner(read_settings(), Device("sm_90", "a GPU", 132))
    plain, invariant = (
        planner.runner(replace(PROBLEM, deterministic=True, batch_invariant=wanted), 4)
        for wanted in (False, True)
    )
    assert "batch_invariant" not in str(plain.key) and plain.key != invariant.key
    assert MoECatalog().rebuild(invariant.key, planner.tuner).eligible == invariant.eligible
    assert all(op in planner.explain(invariant.context.problem, 4) for op in GEMMS)


def test_batch_invariant_must_be_a_bool():
    with pytest.raises(TypeError, match="batch_invariant must be True or False, got 1"):
        Random("cpu").layer(batch_invariant=1)


@pytest.mark.parametrize(
    ("weights", "precision"), [("nvfp4", "w4a16"), ("fp8", "w8a8"), ("bf16", "bf16")]
)
def test_a_token_has_the_same_bits_alone_and_in_a_batch(weights, precision, device):
    case = InFormat(weights, device, 4, 512, 256)
    layer, inputs = layer_in(case, precision, batch_invariant=True), case.inputs(70, 3)
    whole = layer(*inputs)
    for rows in (slice(0, 1), slice(69, 70), slice(3, 20)):
        assert torch.equal(layer(*(part[rows] for part in inputs)), whole[rows])
    with autotune.tuning():
        assert torch.equal(layer(*(part[5:7] for part in inputs)), whole[5:7])


@pytest.mark.hopper
@pytest.mark.parametrize(("weights", "precision"), ON_HOPPER)
def test_every_batch_invariant_tactic_gives_the_same_bits_in_any_batch(weights, precision):
    case = InFormat(weights, "cuda", 12, 2304, 1536)
    layer = layer_in(case, precision, batch_invariant=True, biases=case.biases())
    inputs = case.inputs(8192, 4)
    whole = layer(*inputs)
    for _, name, launcher in launchers_of(layer, 4, "auto"):
        for tokens in (1, 7, 100, 300, 8192):
            call = call_of(layer, [part[-tokens:] for part in inputs])
            assert torch.equal(result_of(launcher, call), whole[-tokens:]), (name, tokens)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("weights", "precision"), [("nvfp4", "w4a16"), ("mxfp4", "w4a8"), ("fp8", "w8a8")]
)
def test_every_deterministic_tactic_repeats_its_bits(weights, precision):
    case = InFormat(weights, "cuda", 12, 2304, 1536)
    layer = layer_in(case, precision, deterministic=True, biases=case.biases())
    for tiling, name, launcher in launchers_of(layer, 4):
        inputs = case.inputs(min(300, tiling.max_tokens), 4)
        first, *others = (result_of(launcher, call_of(layer, inputs)) for _ in range(20))
        assert all(torch.equal(first, other) for other in others), name
