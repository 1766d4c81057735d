"""The sort reads an expert map, or an expert-major call's counts, by itself."""

from dataclasses import replace

import pytest
import torch

from moe_gemm.backends.launch import Padding, used_rows
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.ops.reference import run_experts
from tests.checker import test_formats, test_hopper
from tests.ptxsim import layer
from tests.ptxsim.layer_case import check_accuracy
from tests.ptxsim.machine import Machine
from tests.ptxsim.ptx_cache import compile_ptx

pytest.importorskip("cutlass")
CAPACITY, KEPT = 20, 7.0
RUNS = test_hopper.RUNS | test_formats.RUNS


def simulate(name, kernel_folder, change_call, **changes):
    """The call once it has run, and what torch makes of it."""
    case, layout = RUNS[name]
    case, machine = replace(case, **changes), Machine(case.seed, 2)
    if name in test_formats.RUNS:
        tactics = test_formats.tactics_for(case, layout)
    else:
        tactics = test_hopper.tactics_for(case, *layout)
    ptx = compile_ptx(layer.kernels(case, tactics), "sm_90", kernel_folder / "ptxsim")
    pipeline = layer.make_pipeline(case, tactics, machine.sm_count)
    call = change_call(layer.make_call(case, pipeline))
    layer.simulate(pipeline, call, ptx, machine)
    inputs = call.x, call.local_ids(), call.factors(), case.input_scales, torch.float64
    return call, run_experts(case.problem, pipeline.weights, *inputs)


@pytest.mark.parametrize("seed", [0, 1], ids=["int32", "int64"])
def test_an_expert_map_replaces_the_offset(kernel_folder, seed):
    slots = torch.tensor([1, -1, 7, 2, 0, 2, 1, -1, -1], dtype=torch.int32)
    call, expected = simulate(
        "plain", kernel_folder, lambda call: call._replace(expert_map=slots), seed=seed, tokens=10
    )
    assert check_accuracy(call.out, expected) > 0


@pytest.mark.parametrize(
    ("name", "counts", "zero_unused", "is_weighted"),
    [
        ("plain", torch.tensor([17, 0, 3], dtype=torch.int32), True, True),
        ("plain", torch.tensor([-4, 1 << 32, 1]), False, False),
        ("ReLU2, ordered", torch.tensor([2, 99, 0], dtype=torch.int32), False, True),
        ("ReLU2, ordered", torch.tensor([2, 0, 1]), True, False),
        ("W4A4, biases", torch.tensor([0, 5, 2]), False, True),
        ("FP8 blocks", torch.tensor([9, 0, 2]), False, False),
    ],
)
def test_expert_major_rows(kernel_folder, name, counts, zero_unused, is_weighted):
    def padded(call):
        call.x[~is_used] = torch.nan
        call.out.fill_(KEPT)
        weights = call.weights if is_weighted else None
        return call._replace(ids=counts, weights=weights, padding=Padding(CAPACITY, 1, zero_unused))

    is_used = used_rows(counts, CAPACITY).flatten()
    call, expected = simulate(name, kernel_folder, padded, tokens=3 * CAPACITY, top_k=1)
    assert call.out[~is_used].unique().tolist() == [0.0 if zero_unused else KEPT]
    if PRECISIONS[RUNS[name][0].precision].inputs.is_quantized:
        # A flipped code is no fault, and other tests judge the arithmetic.
        assert torch.cosine_similarity(call.out[is_used].double(), expected[is_used]).min() > 0.99
    else:
        assert check_accuracy(call.out[is_used], expected[is_used]) > 0
