"""The layer with FP8 and MXFP4 weights, and with FP8 activations."""

import pytest
import torch

from moe_gemm import FP8Tensor, FusedMoE, MoEBlock, Router, SwiGLU, quantize_fp8
from moe_gemm.formats.base import parts_of
from moe_gemm.formats.registry import FORMATS
from tests.support import reference
from tests.support.cases import Random

FP8 = ("fp8", "fp8_channel", "fp8_tensor")
BOUNDS = {
    ("mxfp4", "w4a16"): (0.006, 0.02),
    ("mxfp4", "w4a8"): (0.05, 0.09),
    ("nvfp4", "w4a8"): (0.065, 0.11),
    **{(name, "w8a8"): (0.05, 0.09) for name in FP8},
    **{(name, "w8a16"): (0.006, 0.02) for name in FP8},
}
"""Overall and in each row, against unrounded activations."""
WITH_FP8_INPUTS = [("mxfp4", "w4a8"), ("nvfp4", "w4a8"), ("fp8", "w8a8")]


class Gaussian(Random):
    def __init__(self, weights, experts=4, hidden=544, intermediate=416):
        self.format = FORMATS[weights]
        super().__init__("cpu", experts, hidden, intermediate)

    def matrix(self, rows, width):
        values = torch.randn(self.experts, rows, width, generator=self.generator)
        return self.format.quantize(values / width**0.5)


def errors(out, expected):
    wrong, sizes = (out.double() - expected).norm(dim=1), expected.norm(dim=1)
    return float(wrong.norm() / sizes.norm()), float((wrong / sizes).max())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("weights", "precision"), BOUNDS)
def test_each_precision_keeps_to_its_bounds(weights, precision, dtype):
    case = Gaussian(weights)
    layer, inputs = case.layer(precision=precision), case.inputs(64, dtype=dtype)
    out = layer(*inputs)
    assert (layer.backend, layer.precision, out.dtype) == ("torch", precision, dtype)
    (overall, worst), bounds = errors(out, case.expected(inputs)), BOUNDS[weights, precision]
    assert overall <= bounds[0] and worst <= bounds[1]
    # An error this large shows that the activations were rounded.
    assert (overall > 0.02) == precision.endswith("a8")


def test_auto_is_w8a8_for_fp8_and_never_w4a8():
    chosen = [Gaussian(name, 1, 160, 160).layer().precision for name in ("nvfp4", "mxfp4", *FP8)]
    assert chosen == ["w4a16", "w4a16", "w8a8", "w8a8", "w8a8"]
    with pytest.raises(ValueError, match=r"'w8a8' needs FP8 .*weights, got MXFP4"):
        Gaussian("mxfp4", 1, 32, 32).layer(precision="w8a8")


@pytest.mark.parametrize(("weights", "precision"), WITH_FP8_INPUTS)
def test_no_token_changes_another_ones_result(weights, precision):
    case = Gaussian(weights)
    layer, (x, ids, factors) = case.layer(precision=precision), case.inputs(24)
    x *= torch.logspace(-3, 2, 24)[:, None]
    out = layer(x, ids, factors)
    assert errors(out, case.expected((x, ids, factors)))[1] <= BOUNDS[weights, precision][1]
    x[0], x[1], x[2] = torch.nan, 0, 1e4
    changed = layer(x, ids, factors)
    assert changed[0].isnan().all() and not changed[1].any()
    assert torch.equal(changed[3:], out[3:])


@pytest.mark.parametrize(("weights", "precision"), WITH_FP8_INPUTS)
def test_an_fp8_x_with_a_scale_per_token_is_not_rounded_again(weights, precision):
    case = Gaussian(weights, 2, 288, 160)
    layer, (x, ids, factors) = case.layer(precision=precision), case.inputs(8)
    # Under these scales no code is the largest, so rounding again would change them.
    scales = x.float().abs().amax(1, keepdim=True) / 300
    sent = FP8Tensor((x / scales).to(torch.float8_e4m3fn), scales)
    expected = case.expected((sent, ids, factors))
    as_sent, again = (layer(each, ids, factors) for each in (sent, sent.dequantize().bfloat16()))
    assert as_sent.dtype == torch.bfloat16
    assert errors(as_sent, expected)[0] < 0.9 * errors(again, expected)[0]


def in_groups(x):
    """With a scale for each token and 128 channels, as dispatchers send it."""
    groups = quantize_fp8(x.unflatten(-1, (-1, 128)), "channel")
    return FP8Tensor(groups.codes.flatten(-2), groups.scales[..., 0])


def test_groups_under_powers_of_two_are_not_rounded_again():
    case = Gaussian("fp8", 2, 512, 256)
    layer, (x, ids, factors) = case.layer(precision="w8a8"), case.inputs(32)
    scales = in_groups(x).scales.log2().ceil().exp2()
    sent = FP8Tensor((x / scales.repeat_interleave(128, 1)).to(torch.float8_e4m3fn), scales)
    expected = case.expected((x, ids, factors))
    once, twice = (errors(layer(each, ids, factors), expected)[0] for each in (sent, in_groups(x)))
    assert once <= BOUNDS["fp8", "w8a8"][0]
    assert once < 0.9 * twice


@pytest.mark.parametrize("precision", ["w8a8", "w8a16"])
def test_an_fp8_x_in_groups_is_taken_routed_expert_major_and_compiled(precision):
    case = Gaussian("fp8", 2, 384, 256)
    layer, (x, ids, factors) = case.layer(precision=precision), case.inputs(8)
    sent, bound = in_groups(x), BOUNDS["fp8", precision][1]
    out = layer(sent, ids, factors)
    assert errors(out, case.expected((sent, ids, factors)))[1] <= bound

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(sent, ids, factors), out)
    counts, owners = torch.tensor([4, 4], dtype=torch.int32), torch.arange(8)[:, None] // 4
    padded = compiled(in_groups(x.view(2, 4, -1)), expert_counts=counts)
    expected = case.expected((sent, owners, torch.ones(8, 1)))
    assert errors(padded.flatten(0, 1), expected)[1] <= bound


@pytest.mark.parametrize(("weights", "precision"), BOUNDS)
def test_the_state_dict_holds_the_weights_as_they_came(weights, precision, tmp_path):
    case, other = Gaussian(weights, 2, 288, 160), Gaussian(weights, 2, 288, 160)
    layer, inputs = case.layer(precision=precision), case.inputs(5)
    state, names = layer.state_dict(), FORMATS[weights].part_names
    for name, matrix in zip(("gate", "up", "down"), case.matrices, strict=True):
        for part, tensor in zip(names, parts_of(matrix), strict=True):
            assert torch.equal(state[f"{name}.{part}"].float(), tensor.float())
    torch.save(state, tmp_path / "state.pt")
    gate, up, down = other.matrices
    swapped = FusedMoE(up, gate, down, precision=precision)
    assert not torch.equal(swapped(*inputs), layer(*inputs))
    swapped.load_state_dict(torch.load(tmp_path / "state.pt"))
    assert torch.equal(swapped(*inputs), layer(*inputs))


def test_a_state_with_other_scales_is_refused():
    layer, state = (
        Gaussian("fp8", 1, 160, 160).layer(),
        Gaussian("fp8_channel", 1, 160, 160).layer(),
    )
    with pytest.raises(RuntimeError, match=r"block scales.*channel scales"):
        layer.load_state_dict(state.state_dict())


@pytest.mark.parametrize(
    ("weights", "precision"), [("mxfp4", "w4a16"), ("fp8", "w8a16"), ("fp8_channel", "w8a8")]
)
def test_a_blocks_shared_experts_follow_its_precision(weights, precision):
    routed, shared = Gaussian(weights, 2), Gaussian(weights, 1)
    x, dense = routed.inputs(32)[0], tuple(matrix[0] for matrix in shared.matrices)
    router, layer = Router(x[:2] / 16, 1), routed.layer(precision=precision)
    out = MoEBlock(router, layer, shared_experts=dense)(x)
    gate, up, down = map(reference.values, dense)
    hidden = reference.activate(SwiGLU(), x.double() @ gate.T, x.double() @ up.T)
    overall, worst = errors(out, routed.expected((x, *router(x))) + hidden @ down.T)
    assert overall <= BOUNDS[weights, precision][0] and worst <= BOUNDS[weights, precision][1]
