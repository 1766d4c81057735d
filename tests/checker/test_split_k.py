"""Hopper's and Blackwell's kernels with K split among CTAs."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from moe_gemm import ReLU2
from moe_gemm.backends.cutedsl.kernels.specs import FC1_ENDED_SPLITS, FC2_ENDED_SPLITS
from moe_gemm.backends.scratch import aligned
from moe_gemm.formats.geometry import COUNTER_BYTES
from tests.ptxsim import layer, planting
from tests.ptxsim.faults import Kind
from tests.ptxsim.layer_case import LayerCase, check_accuracy
from tests.ptxsim.machine import Machine
from tests.ptxsim.ptx_cache import compile_ptx
from tests.support.tactics import hidden_by_slot

pytest.importorskip("cutlass")


class Run(NamedTuple):
    """`parts` has, for FC1 and for FC2, how many parts each split tile must have had."""

    case: LayerCase
    fc1: str
    parts: tuple[list[int], list[int]]
    sm_count: int = 2

    @property
    def tactics(self):
        fc1, fc2 = next(pair for pair in layer.all_tactics(self.case) if str(pair[0]) == self.fc1)
        return fc1, replace(fc2, splits_k=bool(self.parts[1]))


LONG_FC1 = LayerCase(0, tokens=2, hidden=1552, intermediate=48, experts=2, top_k=2, biased=True)
LONG_FC2 = replace(LONG_FC1, hidden=112, intermediate=1552)
W4A8 = replace(LONG_FC1, hidden=1568, intermediate=32, weights="mxfp4", precision="w4a8")
HOPPER = {
    "FC1": Run(LONG_FC1, "n128_k64_t8_c1_split", ([2], [])),
    "FC2": Run(LONG_FC2, "n256_k128_t8_c1", ([], [2])),
    "FC1 as W4A8": Run(W4A8, "n256_s128_t8_c1_g64_split", ([2], [])),
}
SM100 = {"arch": "sm_100", "precision": "w4a4"}
T16, T16_SPLIT = "n128_t16_x1", "n128_t16_x1_split"
BLACKWELL = {
    # The last part is one short image, with no whole one before it.
    "Blackwell's FC1": Run(replace(LONG_FC1, hidden=3088, **SM100), T16_SPLIT, ([4], []), 4),
    "Blackwell's FC2": Run(replace(LONG_FC2, **SM100), T16, ([], [2])),
    # The expert has three token tiles, so the split one is not the first.
    "Blackwell's FC1, after a whole wave": Run(
        replace(LONG_FC1, tokens=22, **SM100), T16_SPLIT, ([2], [])
    ),
}
RUNS = HOPPER | BLACKWELL


def kernels(runs):
    return [spec for run in runs.values() for spec in layer.kernels(run.case, run.tactics)]


def execute(run, cache, seed=0, edit_fc1=str):
    """The output, once it and the count of parts have been judged, and the forms that ran."""
    case, machine = run.case, Machine(seed, run.sm_count)
    ptx = compile_ptx(layer.kernels(case, run.tactics), case.arch, cache)
    pipeline = layer.make_pipeline(case, run.tactics, run.sm_count)
    ptx[pipeline.fc1] = edit_fc1(ptx[pipeline.fc1])
    call = layer.make_call(case, pipeline)
    layer.simulate(pipeline, call, ptx, machine)
    is_rounded = case.problem.inputs.is_quantized
    hidden = hidden_by_slot(pipeline, call) if is_rounded else None
    assert check_accuracy(call.out, case.expected(hidden)) > 0
    counters = call.scratch[aligned(call.scratch.data_ptr()) - call.scratch.data_ptr() :]
    ended = counters[FC1_ENDED_SPLITS:FC2_ENDED_SPLITS], counters[FC2_ENDED_SPLITS:COUNTER_BYTES]
    counts = (words.view(torch.int32).tolist() for words in ended)
    assert tuple([count for count in some if count] for some in counts) == run.parts
    return call.out, machine.forms


@pytest.fixture(scope="module")
def cache(kernel_folder):
    return kernel_folder / "ptxsim"


@pytest.mark.parametrize("name", RUNS)
def test_the_last_tile_is_split(name, cache):
    execute(RUNS[name], cache)


@pytest.mark.parametrize("name", ["FC2", "Blackwell's FC1"])
def test_the_order_in_which_parts_end_changes_no_bit(name, cache):
    first, second = (execute(RUNS[name], cache, seed)[0] for seed in (1, 2))
    assert first.equal(second)


@pytest.mark.parametrize("name", ["FC1", "Blackwell's FC1"])
def test_parts_that_are_not_ordered_are_found(name, cache):
    with planting.finds(Kind.RACE):
        execute(RUNS[name], cache, edit_fc1=planting.replace(r"atom\.acq_rel", "atom.relaxed"))


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_100", "sm_103"])
@pytest.mark.parametrize(
    ("change", "sm_count", "parts"),
    [
        ({"dtype": "float16", "biased": False, "quantized_x": True}, 8, ([3] * 2, [2] * 3)),
        ({"activation": ReLU2()}, 6, ([3], [2])),
    ],
    ids=["float16, NVFP4 input", "ReLU2"],
)
def test_both_of_blackwells_gemms_split_in_one_call(arch, change, sm_count, parts, cache):
    case = replace(LONG_FC1, hidden=2352, intermediate=1616, precision="w4a4", arch=arch, **change)
    execute(Run(case, T16_SPLIT, parts, sm_count), cache)
