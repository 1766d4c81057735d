"""The dense layer."""

import copy

import pytest
import torch

import autotune
from moe_gemm import Linear, NVFP4Tensor, quantize_nvfp4
from tests.support import reference

FORMATS = pytest.mark.parametrize("quantized", [False, True], ids=["bf16", "nvfp4"])


def operands(device, n, k, quantized, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    weight, bias = (
        torch.randn(shape, generator=generator, device=device).bfloat16() for shape in [(n, k), n]
    )
    return quantize_nvfp4(weight) if quantized else weight, bias


def check(module, x, weight, bias=None):
    expected = x.double() @ reference.values(weight).T + (0 if bias is None else bias.double())
    out = module(x)
    assert out.shape == expected.shape
    reference.assert_matches(out.flatten(0, -2), expected.flatten(0, -2))
    return out


def tokens(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device, generator=torch.Generator(device)).to(dtype)


@FORMATS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("n", [3, 200])
def test_it_matches(device, quantized, dtype, n):
    weight, bias = operands(device, n, 208, quantized)
    module = Linear(weight, bias)
    assert check(module, tokens(device, 2, 3, 208, dtype=dtype), weight, bias).dtype == dtype
    check(module, tokens(device, 5, 419, dtype=dtype)[:, 1:417:2], weight, bias)
    assert module(tokens(device, 0, 208, dtype=dtype)).shape == (0, n)


@FORMATS
def test_a_float32_output_is_not_rounded(device, quantized):
    (weight, _), x = operands(device, 64, 512, quantized), tokens(device, 7, 512)
    out = Linear(weight, out_dtype=torch.float32)(x)
    assert torch.allclose(out.double(), x.double() @ reference.values(weight).T, atol=1e-3)


@FORMATS
def test_state_dict_copies_and_casts(device, quantized):
    (weight, bias), x = operands(device, 72, 80, quantized), tokens(device, 4, 80)
    module = Linear(*operands(device, 72, 80, quantized, seed=1))
    state, address = Linear(weight, bias).state_dict(), module._operands().weight.data_ptr()
    parts = [f"weight.{part}" for part in NVFP4Tensor.__match_args__] if quantized else ["weight"]
    assert list(state) == [*parts, "bias"]
    module.load_state_dict(state)
    assert module._operands().weight.data_ptr() == address
    check(copy.deepcopy(module).half(), x.half(), weight, bias)
    check(module.to("cpu"), x.cpu(), weight.to("cpu"), bias.cpu())
    with pytest.raises(RuntimeError, match="shape"):
        module.load_state_dict(Linear(*operands("cpu", 8, 80, quantized)).state_dict())


@FORMATS
def test_tuning_covers_every_bucket(device, quantized):
    weight, bias = operands(device, 64, 1024, quantized)
    with autotune.tuning():
        Linear(weight, bias).warmup(6)
    module = Linear(weight, bias)
    assert [module.explain(count)["source"] for count in (1, 2, 3, 8, 9)] == [
        *["cache"] * 4,
        "default",
    ]
    assert Linear(weight).explain(8)["source"] == "default"
    check(module, tokens(device, 5, 1024), weight, bias)


@FORMATS
def test_it_compiles_to_one_graph(device, quantized):
    weight, bias = operands(device, 64, 128, quantized)
    compiled = torch.compile(
        Linear(weight, bias), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for count in (3, 20):
        check(compiled, tokens(device, count, 128), weight, bias)


def test_wrong_arguments_are_named():
    weight, bias = operands("cpu", 8, 32, quantized=False)
    with pytest.raises(ValueError, match=r"weight must be \[N, K\]"):
        Linear(weight[None])
    with pytest.raises(ValueError, match=r"bias must have shape \[8\]"):
        Linear(weight, bias[1:])
    with pytest.raises(ValueError, match=r"x must have shape \[..., 32\]"):
        Linear(weight)(weight.T)
    with pytest.raises(ValueError, match=r"backend 'cutedsl' cannot run .*Hopper"):
        Linear(weight, backend="cutedsl")


@pytest.mark.hopper
def test_a_float32_x_on_nvfp4_announces_its_fallback():
    weight, _ = operands("cuda", 64, 128, quantized=True)
    with pytest.warns(UserWarning, match="falls back to the torch backend.*not float32"):
        check(Linear(weight), tokens("cuda", 3, 128, dtype=torch.float32), weight)


@pytest.mark.hopper
@FORMATS
@pytest.mark.parametrize("k", [7168, 1104])
def test_every_tactic_of_ours_matches_and_repeats(quantized, k):
    (weight, bias), x = operands("cuda", 332, k, quantized), tokens("cuda", 141, k)
    module = Linear(weight, bias, backend="cutedsl")
    runner = module._product.runner(module._operands(), 1, x.dtype)
    runner._cache.load(spec for t in runner.eligible for spec in t.kernels(runner.problem))
    assert {tactic.backend for tactic in runner.eligible} == {"cutedsl"}
    for tactic in runner.eligible:

        def multiply(rows, tactic=tactic):
            return runner.bind(tactic)(rows, module._operands())

        check(multiply, x[:1], weight, bias)
        assert torch.equal(check(multiply, x, weight, bias), multiply(x)), tactic


@pytest.mark.hopper
@pytest.mark.parametrize("backend", ["cutedsl", "triton", "torch"])
def test_a_captured_graph_sees_new_weights(backend):
    module, x = Linear(*operands("cuda", 256, 1024, True), backend=backend), tokens("cuda", 4, 1024)
    module.warmup(4)
    assert module.explain(4)["choice"]["backend"] == backend
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = module(x)
    weight, bias = operands("cuda", 256, 1024, True, seed=1)
    module.load_state_dict(Linear(weight, bias).state_dict())
    graph.replay()
    check(lambda _: out, x, weight, bias)
