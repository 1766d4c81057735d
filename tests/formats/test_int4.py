import pickle

import pytest
import torch

from moe_gemm import FusedMoE, INT4Tensor, Linear, SwiGLU, quantize_int4
from moe_gemm.formats.base import parts_of
from moe_gemm.formats.int4 import INT4_FORMATS, int4_format
from moe_gemm.formats.registry import format_of
from moe_gemm.formats.storage import PackedWeights
from moe_gemm.ops.linear import DENSE_PACKINGS
from moe_gemm.ops.moe import Problem
from tests.support import reference
from tests.support.every_value import any_int4

EVERY_VARIANT = pytest.mark.parametrize("weights", INT4_FORMATS, ids=lambda each: each.name)


def layer_matrices(weights, hidden=384, intermediate=256, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inward = 2, intermediate, hidden
    shapes = {"gate": inward, "up": inward, "down": (2, hidden, intermediate)}
    return {name: any_int4(weights, shape, generator) for name, shape in shapes.items()}


def assert_same(first, second):
    torch.testing.assert_close(parts_of(first), parts_of(second), rtol=0, atol=0)


def test_a_value_is_the_code_less_the_zero_point_times_the_scale():
    codes = torch.tensor([[0xF0, 0x98] * 8], dtype=torch.uint8)
    scales = torch.tensor([[-0.5]])
    assert INT4Tensor(codes, scales).dequantize()[0, :4].tolist() == [4, -3.5, 0, -0.5]
    zero_points = torch.tensor([[15]], dtype=torch.uint8)
    assert INT4Tensor(codes, scales, zero_points).dequantize()[0, :4].tolist() == [7.5, 0, 3.5, 3]


@EVERY_VARIANT
def test_a_variant_is_recognised_and_kept_bit_for_bit(weights):
    matrices = layer_matrices(weights)
    up = matrices["up"]
    assert format_of("up", up) == weights == pickle.loads(pickle.dumps(weights))
    assert torch.equal(up.dequantize(), reference.values(up).float())
    assert_same(pickle.loads(pickle.dumps(up)), up)
    packed = PackedWeights(matrices, torch.device("cpu"), DENSE_PACKINGS[weights.name])
    for name, matrix in packed.row_major().items():
        assert_same(matrix, matrices[name])

    layer = FusedMoE(**layer_matrices(weights, seed=1))
    layer.load_state_dict(FusedMoE(**matrices).state_dict())
    state = layer.state_dict()
    assert_same(INT4Tensor(*(state[f"up.{part}"] for part in weights.part_names)), up)
    assert f"weights={weights.name}" in str(layer.explain(4, 2)).replace("': '", "=")
    assert_same(INT4Tensor(*Linear(up[1]).state_dict().values()), up[1])


@pytest.mark.parametrize(("hidden", "intermediate"), [(128, 256), (256, 64), (48, 208)])
def test_a_scale_for_each_row_is_not_taken_for_a_group(hidden, intermediate):
    weights = int4_format(None, has_zero_points=True)
    matrices = layer_matrices(weights, hidden, intermediate)
    packed = PackedWeights(matrices, torch.device("cpu"), DENSE_PACKINGS[weights.name])
    assert packed.format == weights
    assert_same(packed.row_major()["down"], matrices["down"])
    assert FusedMoE(**matrices).state_dict()["down.scales"].shape == (2, hidden, 1)


@EVERY_VARIANT
def test_rounding_is_within_half_a_step(weights):
    values = torch.randn(2, 8, 256, generator=torch.Generator().manual_seed(0))
    values[0, 0], values[0, 1], values[0, 2] = 0, values[0, 1].abs(), -values[0, 2].abs()
    values[1] *= 2.0 ** -torch.arange(0, 32, 4)[:, None]
    matrix = weights.quantize(values)
    steps = matrix.scales.float().repeat_interleave(matrix.group_size, -1)
    assert ((matrix.dequantize() - values).abs() <= 0.5001 * steps).all()
    assert (steps[0] <= values[0].abs().amax(-1, keepdim=True) / 7.4).all()


@pytest.mark.parametrize("size", [32, 64, 128, 384])
def test_the_quantiser_takes_each_group_size(size):
    matrix = quantize_int4(torch.ones(3, 384), size)
    assert (matrix.group_size, matrix.zero_points) == (size, None)


def test_sums_are_ordered_at_a_lower_top_k_since_weights_are_rounded_too():
    def is_ordered(weights, top_k):
        return Problem(64, 64, 16, 16, top_k, "bfloat16", SwiGLU(), weights=weights).ordered

    assert (is_ordered("int4", 10), is_ordered("int4", 11)) == (False, True)
    assert not is_ordered("nvfp4", 11)


def test_bad_input_is_named():
    codes, scales = torch.zeros(16, 32, dtype=torch.uint8), torch.ones(16, 2)
    zero_points = torch.full((16, 2), 16, dtype=torch.uint8)
    for make, message in (
        (lambda: quantize_int4(torch.ones(4, 96), 48), "got groups of 48"),
        (lambda: quantize_int4(torch.ones(4, 96), 64), "K a multiple of 64"),
        (lambda: INT4Tensor(codes, torch.ones(16, 4)), r"shape \[16, 2\] or \[16, 1\]"),
        (lambda: INT4Tensor(codes, scales, zero_points[:, :1]), "zero_points must have shape"),
        (lambda: Linear(INT4Tensor(codes, scales, zero_points)), r"0 to 15, got 16 at \[0, 0\]"),
        (lambda: Linear(INT4Tensor(codes, scales * torch.nan)), "scales must be finite"),
        (lambda: Linear(INT4Tensor(codes, scales * 2**32)), r"below 2\^32"),
    ):
        with pytest.raises(ValueError, match=message):
            make()


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    "other", [int4_format(64), int4_format(32, True), int4_format(32, False, torch.float16)]
)
def test_a_state_of_another_variant_is_refused(other, strict):
    own, foreign = layer_matrices(int4_format(32)), layer_matrices(other)
    for make in (lambda each: FusedMoE(**each), lambda each: Linear(each["up"][0])):
        with pytest.raises(RuntimeError, match=r"INT4 \(groups of 32, bfloat16 scales\)"):
            make(own).load_state_dict(make(foreign).state_dict(), strict=strict)
