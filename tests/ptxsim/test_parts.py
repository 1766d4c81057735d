"""Hopper's kernels with K split among CTAs."""

from dataclasses import replace

import pytest

from moe_gemm.backends.cutedsl.kernels.specs import FC1_ENDED_PARTS, FC2_ENDED_PARTS
from moe_gemm.backends.scratch import aligned
from tests.ptxsim import layer, planting
from tests.ptxsim.faults import Kind
from tests.ptxsim.layer_case import LayerCase, check_accuracy
from tests.ptxsim.machine import Machine
from tests.ptxsim.ptx_cache import compile_ptx
from tests.support.tactics import hidden_by_slot

pytest.importorskip("cutlass")
LONG_FC1 = LayerCase(0, tokens=2, hidden=1552, intermediate=48, experts=2, top_k=2, biased=True)
LONG_FC2 = replace(LONG_FC1, hidden=112, intermediate=1552, deterministic=True)
W4A8 = replace(LONG_FC1, hidden=1568, intermediate=32, weights="mxfp4", precision="w4a8")
RUNS = {
    "FC1": (LONG_FC1, "n128_k64_t8_c1_split", FC1_ENDED_PARTS),
    "FC2": (LONG_FC2, "n256_k128_t8_c1", FC2_ENDED_PARTS),
    "FC1 as W4A8": (W4A8, "n256_s128_t8_c1_g64_split", FC1_ENDED_PARTS),
}


def run(name, kernel_folder, sm_count=2, seed=0, edit_fc1=str):
    """The output, once it has been judged, and how many parts the first split tile had."""
    case, fc1, counter = RUNS[name]
    pairs = (pair for pair in layer.all_tactics(case) if str(pair[0]) == fc1)
    tactics = next(pair for pair in pairs if any(tactic.splits_k for tactic in pair))
    ptx = compile_ptx(layer.kernels(case, tactics), "sm_90", kernel_folder / "ptxsim")
    pipeline = layer.make_pipeline(case, tactics, sm_count)
    ptx[pipeline.fc1] = edit_fc1(ptx[pipeline.fc1])
    call = layer.make_call(case, pipeline)
    layer.simulate(pipeline, call, ptx, Machine(seed, sm_count))
    is_rounded = case.problem.inputs.is_quantized
    hidden = hidden_by_slot(pipeline, call) if is_rounded else None
    assert check_accuracy(call.out, case.expected(hidden)) > 0
    start = aligned(call.scratch.data_ptr()) - call.scratch.data_ptr()
    return call.out, int(call.scratch[start + counter])


@pytest.mark.parametrize("name", RUNS)
def test_a_lone_tile_is_split(name, kernel_folder):
    assert run(name, kernel_folder)[1] == 2


def test_the_order_in_which_parts_end_changes_no_bit(kernel_folder):
    first, second = (run("FC2", kernel_folder, seed=seed)[0] for seed in (1, 2))
    assert first.equal(second)


def test_parts_that_are_not_ordered_are_found(kernel_folder):
    with planting.finds(Kind.RACE):
        run("FC1", kernel_folder, edit_fc1=planting.replace(r"atom\.acq_rel", "atom.relaxed"))
