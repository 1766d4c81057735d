import pickle

import pytest
import torch

from moe_gemm import FP8Tensor, FusedMoE, quantize_fp8
from tests.support import reference

GRANULARITIES = pytest.mark.parametrize("granularity", ["block", "channel", "tensor"])


def uneven(*shape):
    """Rows from 2^-16 to 1, which reach the subnormal codes and those that underflow."""
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return values * 2 ** torch.linspace(-16, 0, shape[-2])[:, None]


def test_ties_go_to_the_even_code():
    quantized = quantize_fp8(torch.tensor([[448.0, 17, 19, -21, 2**-10, 3 * 2**-10]]), "tensor")
    assert quantized.scales.tolist() == [[1.0]]
    assert quantized.dequantize().tolist() == [[448, 16, 20, -20, 0, 2**-8]]


@pytest.mark.parametrize(
    ("granularity", "span", "grid"),
    [
        ("block", (128, 128), (2, 3)),
        ("channel", (1, 300), (130, 1)),
        ("tensor", (130, 300), (1, 1)),
    ],
)
def test_quantize_agrees_with_the_definition(granularity, span, grid):
    values = uneven(2, 130, 300)
    quantized = quantize_fp8(values, granularity)
    assert (quantized.shape, quantized.scales.shape) == (values.shape, (2, *grid))
    decoded = reference.values(quantized)
    assert torch.equal(quantized.dequantize(), decoded.float())
    for row in range(grid[0]):
        for column in range(grid[1]):
            rows, columns = (
                slice(i * s, (i + 1) * s) for i, s in zip((row, column), span, strict=True)
            )
            block, scale = values[1, rows, columns], float(quantized.scales[1, row, column])
            assert scale == pytest.approx(float(block.abs().max()) / 448, rel=1e-6)
            expected = reference.round_to_fp8(block.double(), scale)
            assert torch.equal(decoded[1, rows, columns], expected)


@GRANULARITIES
@pytest.mark.parametrize("value", [0.0, 1e-42, 3e38])
def test_extreme_matrices_stay_finite(granularity, value):
    decoded = quantize_fp8(torch.full((2, 16), value), granularity).dequantize()
    torch.testing.assert_close(decoded, torch.full((2, 16), value), rtol=0.01, atol=1e-40)


@GRANULARITIES
def test_it_is_indexed_moved_and_pickled(granularity):
    quantized = quantize_fp8(uneven(3, 130, 144).bfloat16(), granularity)
    values = quantized.dequantize()
    assert torch.equal(quantized[1].dequantize(), values[1])
    assert torch.equal(quantized[1:].dequantize(), values[1:])
    assert torch.equal(pickle.loads(pickle.dumps(quantized)).dequantize(), values)
    assert quantized.to("meta").scales.is_meta
    with pytest.raises(IndexError, match="single FP8Tensor"):
        quantized[0][0]


def test_bad_arguments_are_named():
    codes, scales = vars(quantize_fp8(uneven(2, 256, 384))).values()
    with pytest.raises(ValueError, match=r"granularity must be .*'group'"):
        quantize_fp8(torch.ones(4, 4), "group")
    with pytest.raises(ValueError, match="finite"):
        quantize_fp8(torch.full((4, 4), torch.inf))
    with pytest.raises(TypeError, match=r"codes .*float8_e4m3fn, got torch.uint8"):
        FP8Tensor(codes.view(torch.uint8), scales)
    with pytest.raises(TypeError, match=r"scales .*float32, got torch.bfloat16"):
        FP8Tensor(codes, scales.bfloat16())
    with pytest.raises(ValueError, match=r"scales must have shape \[2, 2, 3\] .*got \[2, 3, 2\]"):
        FP8Tensor(codes, scales.mT)


def test_a_layer_refuses_what_no_quantiser_writes():
    values = uneven(1, 256, 256)
    sound, nan_code, no_scale = (quantize_fp8(values) for _ in range(3))
    nan_code.codes.view(torch.uint8)[0, 3, 5], no_scale.scales[0, 1, 0] = 0xFF, torch.inf
    with pytest.raises(ValueError, match=r"down.codes must not be NaN, got one at \[0, 3, 5\]"):
        FusedMoE(sound, sound, nan_code)
    with pytest.raises(ValueError, match=r"gate.scales must be finite, got inf at \[0, 1, 0\]"):
        FusedMoE(no_scale, sound, sound)
    with pytest.raises(TypeError, match=r"down must be FP8 \(block scales\) .*got FP8 \(channel"):
        FusedMoE(sound, sound, quantize_fp8(values, "channel"))
    with pytest.raises(TypeError, match="block, channel or tensor scales"):
        FusedMoE(sound, FP8Tensor(sound.codes, sound.row_scales()), sound)
