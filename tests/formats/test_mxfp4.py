import pickle

import pytest
import torch

from moe_gemm import FusedMoE, Linear, MXFP4Tensor, quantize_mxfp4
from moe_gemm.formats.mxfp4 import MXFP4
from tests.support import reference


def test_ties_go_to_the_even_code_and_the_even_element_is_low():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]
    quantized = quantize_mxfp4(8 * torch.tensor([ties + [-t for t in ties]]).repeat(1, 2))
    rounded = [0, 8, 8, 16, 16, 32, 32, 48]
    assert quantized.dequantize().tolist() == [2 * (rounded + [-value for value in rounded])]
    assert quantized.codes[0, [0, 4]].tolist() == [0x20, 0xA8]
    assert quantized.block_scales.tolist() == [[130]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_block_has_the_least_scale_that_clips_nothing(dtype):
    values = torch.randn(2, 64, 128, generator=torch.Generator().manual_seed(0))
    values = (values * 2 ** torch.linspace(-100, 100, 64)[:, None]).to(dtype)
    quantized, blocks = quantize_mxfp4(values), values.double().unflatten(-1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil().exp2()
    expected = (
        blocks.sign() * reference.nearest_even(blocks.abs() / scales, reference.E2M1) * scales
    )
    assert torch.equal(quantized.block_scales.double(), scales[..., 0].log2() + 127)
    assert torch.equal(reference.values(quantized), expected.flatten(-2))
    assert torch.equal(quantized.dequantize().double(), expected.flatten(-2))


@pytest.mark.parametrize("value", [0.0, 1e-42, 3e38])
def test_extreme_matrices_stay_finite(value):
    decoded = quantize_mxfp4(torch.full((2, 32), value)).dequantize()
    torch.testing.assert_close(decoded, torch.full((2, 32), value), rtol=0.2, atol=1e-40)


def test_scales_may_come_as_e8m0_and_survive_a_pickle():
    quantized = quantize_mxfp4(torch.randn(3, 4, 64))
    viewed = MXFP4Tensor(quantized.codes, quantized.block_scales.view(torch.float8_e8m0fnu))
    assert (viewed.shape, viewed.block_scales.dtype) == ((3, 4, 64), torch.uint8)
    restored = pickle.loads(pickle.dumps(viewed))
    assert torch.equal(restored[2].dequantize(), quantized.dequantize()[2])


def test_bad_arguments_are_named():
    codes, scales = vars(quantize_mxfp4(torch.ones(2, 4, 64))).values()
    with pytest.raises(ValueError, match="K a multiple of 32"):
        quantize_mxfp4(torch.ones(4, 48))
    with pytest.raises(ValueError, match=r"codes must be .*K a multiple of 32"):
        MXFP4Tensor(codes[..., :24], scales)
    with pytest.raises(ValueError, match=r"block_scales .*\[2, 4, 2\], got \[2, 4, 1\]"):
        MXFP4Tensor(codes, scales[..., :1])
    with pytest.raises(TypeError, match=r"block_scales .*got torch.float32"):
        MXFP4Tensor(codes, scales.float())


def test_a_layer_refuses_a_scale_that_is_nan():
    sound, damaged = (quantize_mxfp4(torch.ones(1, 32, 32)) for _ in range(2))
    damaged.block_scales[0, 7, 0] = 255
    with pytest.raises(ValueError, match=r"down.block_scales .*NaN.*byte 255 at \[0, 7, 0\]"):
        FusedMoE(sound, sound, damaged)


def test_scales_too_far_apart_to_decode_are_refused_unless_the_block_is_zero():
    matrix = quantize_mxfp4(torch.ones(4, 64))
    matrix.block_scales[2, 1] = 1
    with pytest.raises(ValueError, match=r"weight.block_scales may span .*\[0, 2, 1\]"):
        Linear(matrix)
    matrix.codes[2, 16:] = 0
    assert Linear(matrix)(torch.ones(1, 64)).tolist() == [[64, 64, 32, 64]]


def test_w4a8_rounds_only_blocks_far_below_their_rows_largest():
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76], dtype=torch.uint8).repeat(1, 4 * 20)
    matrix = MXFP4Tensor(codes, (130 - torch.arange(20, dtype=torch.uint8))[None])
    is_exact = (MXFP4.multiplied(matrix, "w4a8") == matrix.dequantize()).view(20, 32).all(1)
    assert is_exact.tolist() == [True] * 15 + [False] * 5
