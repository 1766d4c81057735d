"""The kernels for 8-bit activations, on the GPU."""

import pytest
import torch

from moe_gemm import FP8Tensor, GeGLU, ReLU2, SwiGLU, quantize_fp8
from moe_gemm.backends.cutedsl.family import gemm_specs
from moe_gemm.backends.launch import Call
from moe_gemm.formats.registry import FORMATS
from tests.backends.sm90.test_tactics import ids_of_every_width
from tests.support import a8, reference
from tests.support.cases import Random, poison
from tests.support.tactics import hidden_by_slot, tactic_pairs

pytestmark = pytest.mark.hopper
BF16, FP16 = torch.bfloat16, torch.float16
BOUNDS = {"nvfp4": (0.065, 0.11), "mxfp4": (0.05, 0.09), "fp8": (0.05, 0.09)}
"""Overall and in each row, against unrounded activations."""
each_decoder = pytest.mark.parametrize("weights", BOUNDS)


class Uneven(Random):
    backend = "cutedsl"

    def __init__(self, weights, *sizes):
        self.weights = weights
        super().__init__("cuda", *sizes)

    def matrix(self, rows, width):
        return a8.random_matrix(self.weights, (self.experts, rows, width), self.generator)

    def layer(self, **options):
        precision = a8.PRECISIONS[self.weights]
        return super().layer(precision=precision, backend=self.backend, **options)


class Gaussian(Uneven):
    def matrix(self, rows, width):
        values = torch.randn(self.experts, rows, width, generator=self.generator, device="cuda")
        return FORMATS[self.weights].quantize(values / width**0.5)


class Positive(Uneven):
    def matrix(self, rows, width):
        return FORMATS[self.weights].quantize(self.rand(self.experts, rows, width) / width)


def outputs_of_every_tactic(case, inputs, biases=(None,) * 3, deterministic=False):
    """Each is first judged GEMM by GEMM, on that GEMM's own quantised input."""
    layer = case.layer(biases=biases, deterministic=deterministic)
    backend, (x, ids, _) = layer._executor, inputs
    dtype = x.dtype if isinstance(x, torch.Tensor) else BF16
    problem = backend._problem(ids.shape[1], dtype)
    pairs, judged = tactic_pairs(problem, backend=case.backend), None
    backend._dispatcher.kernels.load(spec for pair in pairs for spec in gemm_specs(problem, *pair))
    for fc1, fc2 in pairs:
        out = torch.full(x.shape, torch.nan, dtype=dtype, device="cuda")
        call = Call(*inputs, out, poison(layer.workspace_bytes(*ids.shape), "cuda"), 0, None)
        built = backend._build(problem, fc1, fc2)
        built.launch(call, out.device.index)
        hidden = hidden_by_slot(built, call)
        if judged is None or not torch.equal(hidden, judged):
            expected = a8.moe(case.matrices, case.activation, *inputs, hidden, biases=biases)
            judged = hidden
        reference.assert_matches(out, expected, f"{fc1} with {fc2}:")
        yield out


def assert_within(bounds, out, expected):
    wrong, sizes = (out.double() - expected).norm(dim=1), expected.norm(dim=1)
    assert wrong.norm() <= bounds[0] * sizes.norm() and (wrong <= bounds[1] * sizes).all()


@pytest.mark.parametrize(
    ("weights", "sizes", "activation", "dtype", "is_biased", "deterministic"),
    [
        ("mxfp4", (1760, 992), SwiGLU(), BF16, False, False),
        ("mxfp4", (1632, 288), SwiGLU(limit=7, alpha=1.702, beta=1), BF16, True, False),
        ("nvfp4", (2288, 880), SwiGLU(), BF16, False, False),
        ("fp8", (1648, 880), SwiGLU(), BF16, False, False),
        ("fp8_channel", (1776, 304), ReLU2(), FP16, True, True),
        ("fp8_tensor", (1680, 48), GeGLU(), BF16, False, False),
    ],
    ids=str,
)
def test_every_tactic_matches(weights, sizes, activation, dtype, is_biased, deterministic):
    ids = ids_of_every_width()
    case = Uneven(weights, int(ids.max()) + 1, *sizes, activation)
    inputs = case.inputs(len(ids), dtype=dtype, ids=ids)
    biases = case.biases() if is_biased else (None,) * 3
    assert len(list(outputs_of_every_tactic(case, inputs, biases, deterministic))) > 12


@each_decoder
@pytest.mark.parametrize("kind", ["plain", "sizes that span 10^5", "a channel 100 times the rest"])
def test_every_tactic_keeps_to_the_precisions_bounds(weights, kind):
    case = Gaussian(weights, 4, 2048, 1024)
    x, ids, factors = case.inputs(300)
    if "span" in kind:
        x *= torch.logspace(-3, 2, len(x), device="cuda")[:, None]
    if "channel" in kind:
        x[:, 77] *= 100
    expected = case.expected((x, ids, factors))
    for out in outputs_of_every_tactic(case, (x, ids, factors)):
        assert_within(BOUNDS[weights], out, expected)


@each_decoder
def test_sums_that_do_not_cancel(weights):
    case = Positive(weights, 2, 7168, 2048)
    x, ids, factors = case.inputs(130, 1)
    assert list(outputs_of_every_tactic(case, (4 * x.abs(), ids, factors)))


@each_decoder
def test_no_token_changes_another_ones_result(weights):
    case = Gaussian(weights, 4, 1024, 416)
    layer, (x, ids, factors) = case.layer(), case.inputs(100, 1)
    clean = layer(x, ids, factors)
    x[1::8], x[3::8], x[5::8], x[7::8] = torch.nan, torch.inf, 0, 1e4
    out = layer(x, ids, factors)
    assert torch.equal(out[::2], clean[::2]) and out[1::8].isnan().all() and not out[5::8].any()


@pytest.mark.parametrize("quantize", [a8.in_groups, lambda x: quantize_fp8(x, "channel")])
def test_an_fp8_x(quantize):
    case = Gaussian("fp8", 4, 2304, 256)
    x, ids, factors = case.inputs(70)
    sent = quantize(x)
    assert isinstance(sent, FP8Tensor)
    assert list(outputs_of_every_tactic(case, (sent, ids, factors)))
    expected = case.expected((reference.values(sent), ids, factors))
    assert_within(BOUNDS["fp8"], case.layer()(sent, ids, factors), expected)
