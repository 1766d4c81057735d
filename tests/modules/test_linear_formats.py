"""The dense layer with FP8 and MXFP4 weights."""

import copy

import pytest
import torch

import autotune
from moe_gemm import Linear
from moe_gemm.backends.torch.scaled import ScaledLinear
from moe_gemm.formats.base import parts_of
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.linear import LinearProblem
from moe_gemm.settings import read_settings
from moe_gemm.tuning.planner import Planner
from tests.support import reference
from tests.support.cases import InFormat

FP8 = ("fp8", "fp8_channel", "fp8_tensor")
KINDS = [("mxfp4", "w4a16"), *((name, p) for name in FP8 for p in ("w8a16", "w8a8"))]
ONE_OF_EACH = [("mxfp4", "w4a16"), ("fp8", "w8a8"), ("fp8_channel", "w8a16")]


class Dense:
    def __init__(self, weights, precision, device="cpu", n=200, k=288, seed=32):
        self.random, self.precision = InFormat(weights, device, 1, seed, 32), precision
        self.weight, self.bias = self.random.matrix(n, k)[0], self.random.rand(n) - 0.5

    def module(self, **options):
        return Linear(self.weight, self.bias, precision=self.precision, **options)

    def tokens(self, count, dtype=torch.bfloat16):
        return (self.random.rand(count, self.weight.shape[1]) - 0.5).to(dtype)

    def check(self, out, x):
        rounded = reference.round_tokens_to_fp8(x) if self.precision == "w8a8" else x.double()
        assert out.dtype == x.dtype
        reference.assert_matches(out, rounded @ reference.values(self.weight).T + self.bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("weights", "precision"), KINDS)
def test_it_matches(device, weights, precision, dtype):
    case = Dense(weights, precision, device)
    module, x = case.module(), case.tokens(7, dtype)
    module.warmup(1, dtype)
    case.check(module(x), x)
    on_gpu = "cutedsl" if (weights, dtype) == ("mxfp4", torch.bfloat16) else "triton"
    assert module.explain(7, dtype)["choice"]["backend"] == (on_gpu if x.is_cuda else "torch")


@pytest.mark.parametrize(("weights", "precision"), ONE_OF_EACH)
def test_state_dict_copies_and_compiles(device, weights, precision):
    case, module = (
        Dense(weights, precision, device),
        Dense(weights, precision, device, seed=64).module(),
    )
    state, x = case.module().state_dict(), case.tokens(3)
    assert list(state) == [*(f"weight.{part}" for part in FORMATS[weights].part_names), "bias"]
    for saved, part in zip(state.values(), parts_of(case.weight), strict=False):
        assert torch.equal(saved.float(), part.float())
    module.load_state_dict(state)
    case.check(copy.deepcopy(module).half()(x), x)
    case.check(torch.compile(module, fullgraph=True, backend="aot_eager")(x), x)


def test_fp8_is_w8a8_by_default_and_a_wrong_precision_is_named():
    fp8, mxfp4 = Dense("fp8", "auto"), Dense("mxfp4", "w4a8")
    assert "weight=fp8 as w8a8" in repr(fp8.module())
    with pytest.raises(ValueError, match=r"precision must be 'auto' or 'w4a16', got 'w4a8'"):
        mxfp4.module()
    with pytest.raises(ValueError, match=r"precision must be 'auto', got 'w8a8'"):
        Linear(torch.ones(4, 4), precision="w8a8")


def test_a_row_of_one_precision_does_not_serve_the_other(device):
    rounding, exact = (Dense("fp8", p, device, 256, 512).module() for p in ("w8a8", "w8a16"))
    with autotune.tuning():
        rounding.warmup(1)
    assert [module.explain(1)["source"] for module in (rounding, exact)] == ["cache", "default"]


@pytest.mark.parametrize(
    ("arch", "weights", "precision", "k", "competes"),
    [
        ("sm_90", "fp8", "w8a8", 7168, True),
        ("sm_100", "fp8_channel", "w8a8", 7184, True),
        ("sm_89", "fp8_tensor", "w8a8", 7168, True),
        ("sm_100", "fp8", "w8a8", 7168, False),
        ("sm_90", "fp8", "w8a8", 7040, False),
        ("sm_90", "fp8", "w8a16", 7168, False),
        ("sm_80", "fp8_channel", "w8a16", 7168, False),
    ],
)
def test_cublas_competes_where_it_applies(arch, weights, precision, k, competes):
    pytest.importorskip("triton")
    problem = LinearProblem(2048, k, weights, "bfloat16", "bfloat16", precision=precision)
    planner = Planner(read_settings(), autotune.Device(arch, "a card", 132))
    for tokens in (1, 4096):
        runner = planner.linear_runner(problem, tokens)
        assert (runner.default().backend, ScaledLinear() in runner.search()) == ("triton", competes)


def scaled_product(case, x):
    module = case.module()
    problem = module._product.runner(module._operands(), len(x), x.dtype).problem
    return ScaledLinear().bind(problem, [])(x, module._operands())


@pytest.mark.parametrize("weights", FP8)
def test_the_scaled_gemm_is_given_the_right_operands(weights, monkeypatch):
    """A CPU has no such GEMM, so torch's own rules check the layouts and float64 multiplies."""
    scaled_mm = torch._scaled_mm

    def by_definition(a, b, a_scales, b_scales, out_dtype):
        on_meta = (t.to("meta") for t in (a, b, a_scales, b_scales))
        scaled_mm(*on_meta, out_dtype=out_dtype)
        product = reference.decode_fp8(a, a_scales) @ reference.decode_fp8(b.T, b_scales.T).T
        return product.to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", by_definition)
    case = Dense(weights, "w8a8", n=256, k=1024)
    case.check(scaled_product(case, x := case.tokens(5)), x)


@pytest.mark.hopper
@pytest.mark.parametrize("weights", FP8)
def test_the_scaled_gemm_matches_in_a_graph(weights):
    case = Dense(weights, "w8a8", "cuda", 384, 1024)
    module = case.module(backend="torch")
    for x in map(case.tokens, (1, 5, 260)):
        assert module.explain(len(x))["choice"]["name"] == "scaled_mm"
        module(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = module(x)
        x.copy_(x.flip(1))
        graph.replay()
        case.check(out, x)
