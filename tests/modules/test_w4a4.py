"""W4A4 on torch, and on Hopper's kernels if it can."""

import copy

import pytest
import torch

import autotune
from moe_gemm import FusedMoE, GeGLU, NVFP4Tensor, ReLU2, SwiGLU, quantize_nvfp4
from moe_gemm.formats.nvfp4 import quantize_with_scale
from tests.support import reference
from tests.support.cases import Random, assert_all, identity, poison, uniform, uniform_inputs

SCALES = (2.0**-8, 2.0**-6)


def w4a4(layer):
    assert (layer.precision, layer.backend == "torch") == ("w4a4", layer.device.type == "cpu")
    return layer


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("scales", "value"), [((1, 1), 54), ((1 / 64, 1 / 16), 54), ((1 / 896, 1), 13.5)]
)
def test_by_hand(device, scales, value, dtype):
    layer = w4a4(uniform(device, precision="w4a4", input_scales=scales))
    for tokens in (1, 129):
        inputs = uniform_inputs(device, tokens, dtype=dtype)
        assert_all(
            layer(*inputs, workspace=poison(layer.workspace_bytes(tokens, 2), device)), value
        )
    assert_all(copy.deepcopy(layer)(*inputs), value)


@pytest.mark.parametrize(
    "activation", [SwiGLU(), SwiGLU(limit=0.7, alpha=1.702, beta=1.0), GeGLU(), ReLU2()], ids=repr
)
def test_in_two_steps(device, activation):
    case = Random(device, 1, 128, 128, activation)
    options = {"activation": activation, "input_scales": SCALES, "precision": "w4a4"}
    x, ids, weights = case.inputs(200, 1)
    # With an identity for FC2, the output is FC1's, decoded: at most 6 bits, so exact in bfloat16.
    fc1 = w4a4(FusedMoE(*case.matrices[:2], identity(128, device), **options))
    hidden = fc1(x, ids, ids + 1.0)[:, None] / SCALES[1]
    expected = case.expected((x, ids, weights), input_scales=SCALES, own_hidden=hidden)
    reference.assert_matches(w4a4(FusedMoE(*case.matrices, **options))(x, ids, weights), expected)


@pytest.mark.parametrize("scale", [2.0**-9, 0.0031, 1.0, 40.0])
def test_every_bfloat16_is_rounded_as_the_format_says(device, scale):
    """Exact ties, clipping, subnormal scales and zero scales are all among them."""
    values = torch.arange(0x3800, 0x4280, dtype=torch.int16, device=device).view(torch.bfloat16)
    order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0)).to(device)
    x = torch.cat([values, -values, values[order], values[:128] * 0]).view(-1, 128)
    eye, ids = identity(128, device), torch.zeros(len(x), 1, dtype=torch.int32, device=device)
    options = {"activation": ReLU2(), "precision": "w4a4", "input_scales": (scale, 2.0**-4)}
    layer = w4a4(FusedMoE(None, eye, eye, **options))
    quantized = quantize_with_scale(x, torch.tensor(scale, device=device))
    exact = reference.round_to_nvfp4(x, float(quantized.global_scale))
    torch.testing.assert_close(quantized.dequantize().double(), exact, rtol=2e-7, atol=0)
    for sign in (1, -1):
        given = quantize_with_scale(sign * x, quantized.global_scale)
        assert torch.equal(layer(sign * x, ids, ids + 1.0), layer(given, ids, ids + 1.0))


@pytest.mark.parametrize("precision", ["w4a4", "w4a16"])
def test_an_nvfp4_input_brings_its_own_scale(device, precision):
    # Under the layer's own first scale, x would clip to 3 and the result be 13.5.
    layer = uniform(device, precision=precision, input_scales=(1 / 896, 1))
    x, ids, weights = uniform_inputs(device, 5, dtype=torch.float16)
    out = layer(quantize_nvfp4(x), ids, weights)
    assert out.dtype == torch.bfloat16
    assert_all(out, 54)


@pytest.mark.parametrize("hidden", [256, 208])
def test_an_nvfp4_input_gives_the_bits_of_the_layers_own_quantiser(device, hidden):
    case = Random(device, 4, hidden, 48)
    layer = w4a4(case.layer(precision="w4a4", input_scales=SCALES, deterministic=True))
    x, ids, weights = case.inputs(33)
    dense = quantize_with_scale(x, torch.tensor(SCALES[0], device=device))
    wider = (part.view(torch.uint8).repeat(1, 2) for part in (dense.codes, dense.block_scales))
    codes, scales = (part[:, part.shape[1] // 2 :] for part in wider)
    strided = NVFP4Tensor(codes, scales.view(torch.float8_e4m3fn), dense.global_scale)
    for given in (dense, strided):
        out = torch.full_like(x, torch.nan)
        assert torch.equal(layer(given, ids, weights, out=out), layer(x, ids, weights))


def test_garbage_rows_leave_the_others_alone(device):
    case = Random(device, hidden=208)
    layer = w4a4(case.layer(precision="w4a4", input_scales=SCALES, deterministic=True))
    x, ids, weights = case.inputs(100)
    clean = layer(x, ids, weights)
    x[1::4], x[3::4] = torch.nan, torch.inf
    out = layer(x, ids, weights)
    assert torch.equal(out[::2], clean[::2]) and out[1::4].isnan().all()


def test_a_wrong_nvfp4_input_is_named():
    layer, (x, ids, weights) = uniform("cpu"), uniform_inputs("cpu", 2)
    with pytest.raises(ValueError, match=r"x must have shape \[tokens, 256\], got \[1, 2, 256\]"):
        layer(quantize_nvfp4(x[None]), ids, weights)
    with pytest.raises(TypeError, match=r"out must have dtype torch\.bfloat16"):
        layer(quantize_nvfp4(x), ids, weights, out=x.half())


@pytest.mark.hopper
@pytest.mark.parametrize("precision", ["w4a4", "w4a16"])
def test_tuned_and_captured_with_either_input(precision):
    layer = uniform("cuda", precision=precision, input_scales=(1, 1))
    before = autotune.stats()["tuned"]
    with autotune.tuning():
        layer.warmup(8, 2)
    assert autotune.stats()["tuned"] > before
    x, ids, weights = uniform_inputs("cuda", 8)
    quantized, graph = quantize_nvfp4(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [layer(given, ids, weights) for given in (x, quantized)]
    ids[:, 1] = 7
    graph.replay()
    assert_all(torch.stack(outs), 162)


def test_a_state_brings_its_input_scales_or_leaves_the_layers_own(device):
    layer, clipping = (uniform(device, precision="w4a4", input_scales=(s, 1)) for s in (1, 1 / 896))
    inputs, without = uniform_inputs(device), layer.state_dict()
    del without["input_scales"]
    out = w4a4(layer)(*inputs)
    assert_all(out, 54)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            layer(*inputs, out=out)
    for state in (clipping.state_dict(), without):
        layer.load_state_dict(state)
        if device == "cuda":
            graph.replay()
        else:
            layer(*inputs, out=out)
        assert_all(out, 13.5)


@pytest.mark.parametrize("scale", [1e-60, 1e60, torch.tensor(1e60, dtype=torch.float64)])
def test_input_scales_are_judged_in_float32(scale):
    with pytest.raises(ValueError, match=r"input_scales\[1\] must be positive and finite"):
        uniform("cpu", precision="w4a4", input_scales=(1, scale))
