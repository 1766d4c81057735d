"""`max_sms` keeps the persistent kernels off some SMs."""

import pytest
import torch

from moe_gemm.jit.cache import counts
from tests.support.cases import InFormat, assert_all, layer_in, uniform, uniform_inputs
from tests.support.tactics import call_of, launchers_of, result_of
from tests.support.toy import CARD


def gemms(launched):
    """Each GEMM's grid, and whether FC1 lets FC2 start on the SMs that are free."""
    fc1, fc2 = ((s, values) for s, values in launched if s.name.startswith("fc"))
    overlaps = fc1[0].arguments[-1](*fc1[1][-3]).overlaps_fc2
    launched.clear()
    return fc1[1][-2], fc2[1][-2], overlaps


@pytest.mark.parametrize("tokens", [2, 64], ids=["direct", "sorted"])
def test_it_changes_the_grids_and_nothing_else(launched, tokens):
    layer, inputs, whole = uniform("cpu"), uniform_inputs("cpu", tokens), CARD.sm_count
    for max_sms, expected in ((None, (whole, whole, 1)), (9, (9, 9, 0)), (999, (whole, whole, 1))):
        layer(*inputs, max_sms=max_sms)
        assert gemms(launched) == expected


def test_it_must_be_a_positive_int():
    layer, inputs = uniform("cpu"), uniform_inputs("cpu")
    with pytest.raises(ValueError, match="max_sms must be at least 1, got 0"):
        layer(*inputs, max_sms=0)
    with pytest.raises(TypeError, match="max_sms must be an int"):
        layer(*inputs, max_sms=0.5)
    assert_all(layer(*inputs, max_sms=1), 54)


@pytest.mark.hopper
@pytest.mark.parametrize(("weights", "precision"), [("nvfp4", "w4a16"), ("fp8", "w8a8")])
def test_every_tactic_gives_the_same_result_on_few_sms(weights, precision):
    case = InFormat(weights, "cuda", 12, 2304, 1536)
    layer = layer_in(case, precision)
    launchers, compiled = launchers_of(layer, 2), counts["compiled"]
    for tiling, name, launcher in launchers:
        inputs = case.inputs(min(300, tiling.max_tokens))
        whole = result_of(launcher, call_of(layer, inputs)).float()
        for max_sms in (1, 112):
            some = result_of(launcher, call_of(layer, inputs, max_sms=max_sms)).float()
            # The grid decides how these share out K.
            limit = 0.006 if "split" in name or "direct" in name else 0
            assert torch.dist(some, whole) <= limit * whole.norm(), (name, max_sms)
    assert counts["compiled"] == compiled
