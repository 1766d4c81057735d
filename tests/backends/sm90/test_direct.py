"""The direct kernels: when they are offered, and on the GPU what they give."""

from dataclasses import replace

import pytest
import torch

from autotune import Device
from moe_gemm import GeGLU, ReLU2, SwiGLU
from moe_gemm.backends.cutedsl.direct import DirectLauncher
from moe_gemm.backends.launch import Call
from moe_gemm.backends.registry import FAMILIES
from moe_gemm.backends.sm90.direct import Sm90DirectTiling
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.moe import Problem
from moe_gemm.settings import read_settings
from moe_gemm.tuning.planner import Planner
from tests.backends.sm90.test_tactics import BF16, FP16, K64, K128, K256, MXFP4
from tests.support import a8, reference
from tests.support.cases import InFormat, Random, poison
from tests.support.tactics import call_of, main_pairs, pairs_under, result_of

LAYER = Problem(4096, 512, 64, 64, 8, "bfloat16", SwiGLU())


def is_offered(problem, tokens, **variables):
    planner = Planner(read_settings(environ=variables), Device("sm_90", "a Hopper", 132))
    return Sm90DirectTiling() in planner.runner(problem, tokens).eligible


def test_they_take_a_few_tokens_with_no_pin():
    assert is_offered(LAYER, 1) and is_offered(replace(LAYER, weights="mxfp4"), 8)
    assert not is_offered(LAYER, 9)
    assert not is_offered(LAYER, 1, MOE_GEMM_FC2_N_TILE="128")
    assert not is_offered(replace(LAYER, top_k=17), 1)
    for weights, precision in FAMILIES["sm90"].packings:
        problem = replace(LAYER, weights=weights, precision=precision)
        assert is_offered(problem, 1) == (precision != "w4a4")


def launchers(layer, top_k, dtype):
    executor = layer._executor
    problem = executor._problem(top_k, dtype)
    pairs = pairs_under(Sm90DirectTiling(), problem)
    assert pairs
    return [executor._build(problem, *pair) for pair in pairs]


def launch(launcher, layer, inputs):
    out = torch.full_like(inputs[0], torch.nan)
    scratch = poison(layer.workspace_bytes(*inputs[1].shape), "cuda")
    launcher.launch(Call(*inputs, out, scratch, 0), out.device.index)
    return out


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("kind", "sizes", "activation", "dtype", "biased"),
    [
        (Random, K256, SwiGLU(), BF16, False),
        (Random, (7184, 48), SwiGLU(), BF16, False),
        (Random, (48, 6160), SwiGLU(), BF16, False),
        (Random, K128, GeGLU(), FP16, False),
        (Random, K64, ReLU2(), FP16, True),
        (MXFP4, (1760, 992), SwiGLU(), BF16, False),
        (MXFP4, (2912, 288), SwiGLU(limit=7, alpha=1.702, beta=1), BF16, True),
    ],
    ids=str,
)
def test_every_tactic_matches_and_gives_the_same_bits_again(kind, sizes, activation, dtype, biased):
    case = kind("cuda", 150, *sizes, activation)
    options = {"biases": case.biases()} if biased else {}
    layer, generator = case.layer(**options), torch.Generator().manual_seed(0)
    # One route; repeated and foreign ids; every expert slot taken.
    for ids in (
        torch.tensor([[149]]),
        torch.randint(-1, 4, (5, 6), generator=generator),
        torch.randperm(150, generator=generator)[:128].view(8, 16).int(),
    ):
        inputs = case.inputs(*ids.shape, dtype=dtype, ids=ids.cuda())
        expected = case.expected(inputs, **options)
        for launcher in launchers(layer, ids.shape[1], dtype):
            first, *others = (launch(launcher, layer, inputs) for _ in range(4))
            reference.assert_matches(first, expected)
            assert all(torch.equal(first, other) for other in others)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("weights", "precision"),
    [
        pair
        for pair in main_pairs(FAMILIES["sm90"], "int4_g128_zp_f16", "int4_zp")
        if pair[1] != "w4a4"
    ],
)
def test_every_format_matches_on_unrounded_activations(weights, precision):
    generator = torch.Generator().manual_seed(0)
    for sizes, activation, dtype, is_biased in (
        ((2304, 896), SwiGLU(), BF16, False),
        ((1680, 304), ReLU2(), FP16, True),
    ):
        whole = (size + -size % FORMATS[weights].size_multiple for size in sizes)
        case = InFormat(weights, "cuda", 20, *whole, activation)
        options = {"biases": case.biases()} if is_biased else {}
        layer = case.layer(precision=precision, **options)
        for ids in (torch.tensor([[19]]), torch.randint(-1, 20, (8, 6), generator=generator)):
            inputs = case.inputs(*ids.shape, dtype=dtype, ids=ids.cuda())
            expected = a8.unrounded_moe(case.matrices, precision, activation, *inputs, **options)
            reads = getattr(torch, layer._executor._problem(1, dtype).x_dtype)
            for launcher in launchers(layer, ids.shape[1], dtype):
                call = call_of(layer, inputs)._replace(x=inputs[0].to(reads))
                reference.assert_matches(result_of(launcher, call), expected)


@pytest.mark.hopper
def test_a_token_of_nan_spoils_no_other():
    case = Random("cuda", 4, *K64)
    layer, inputs = case.layer(), case.inputs(8, 2)
    for launcher in launchers(layer, 2, BF16):
        clean, x = launch(launcher, layer, inputs), inputs[0].clone()
        x[3] = torch.nan
        out = launch(launcher, layer, (x, *inputs[1:]))
        assert out[3].isnan().all()
        out[3] = clean[3]
        assert torch.equal(out, clean)


@pytest.mark.hopper
@pytest.mark.parametrize("capacity", [2, 64])
def test_an_expert_major_call_with_few_rows(capacity):
    case = Random("cuda", 4, *K64)
    layer, counts = case.layer(), torch.tensor([1, 0, 2, 0], device="cuda")
    assert isinstance(layer._executor.launcher(8, 1, BF16), DirectLauncher)
    ids = torch.arange(4, device="cuda").repeat_interleave(capacity)
    ids[(torch.arange(capacity, device="cuda") >= counts[:, None]).flatten()] = -1
    x, ids, factors = case.inputs(len(ids), 1, ids=ids[:, None])
    out = layer(x, None, factors, expert_counts=counts, expected_rows=3)
    reference.assert_matches(out, case.expected((x, ids, factors)))
