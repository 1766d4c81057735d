import pickle

import pytest
import torch

from moe_gemm import FP12Tensor, FusedMoE, Linear, quantize_fp12
from moe_gemm.formats.base import parts_of

EVERY_FINITE = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).nan_to_num(0, 0, 0)


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("largest", [2.0**-133, 2.0**-113, 2.0**-112, 0.37, 1, 2.0**16, 3.389e38])
def test_every_weight_is_exact_or_within_the_stated_share_of_its_rows_largest(largest):
    row = EVERY_FINITE.where(EVERY_FINITE.abs() <= largest, 0)[None]
    largest, exact = row.double().abs().max(), row.double()
    error = (quantize_fp12(row).dequantize().double() - exact).abs()
    assert (error[exact.abs() >= largest * 2**-14] == 0).all()
    assert error.max() <= largest * 2**-22


def test_float32_is_rounded_as_to_bfloat16():
    values = gaussian(3, 4, 64).sign() * (1 + gaussian(3, 4, 64).abs() % 1)
    values[0, 0, 0] = 1.9999
    assert torch.equal(quantize_fp12(values).dequantize(), values.bfloat16().float())
    assert quantize_fp12(values.mT.contiguous().mT).dequantize().equal(values.bfloat16().float())
    assert quantize_fp12(torch.full((1, 16), 3.4e38)).dequantize().isfinite().all()


@pytest.mark.parametrize("exponents", [(-135, 12), (30, 125)])
def test_rows_of_any_size_survive_packing_and_pickling(exponents):
    sizes = 2.0 ** torch.linspace(*exponents, 40)[:, None]
    sizes[3] = 0
    matrix = quantize_fp12(gaussian(40, 208) * sizes)
    state = pickle.loads(pickle.dumps(Linear(matrix))).state_dict()
    torch.testing.assert_close(tuple(state.values()), parts_of(matrix), rtol=0, atol=0)


def test_a_layer_gives_what_the_bfloat16_layer_gives():
    gate, up, down = (0.1 * gaussian(3, 2, 64, 64)).bfloat16()
    inputs = gaussian(5, 64).bfloat16(), torch.tensor([[0, 1]] * 5), torch.ones(5, 2)
    layer = FusedMoE(*map(quantize_fp12, (gate, up, down)))
    assert layer.precision == "w12a16"
    torch.testing.assert_close(layer(*inputs), FusedMoE(gate, up, down)(*inputs))


def test_bad_input_is_named():
    codes, high_bits, shifts = parts_of(quantize_fp12(torch.ones(4, 32)))
    far_apart = torch.tensor([[3e38], [1]]).expand(2, 16)
    for make, message in (
        (lambda: quantize_fp12(torch.ones(4, 24)), "K a multiple of 16"),
        (lambda: quantize_fp12(torch.full((4, 16), torch.inf)), "must be finite"),
        (lambda: FP12Tensor(codes, codes, shifts), r"high_bits must have shape \[4, 16\]"),
        (lambda: Linear(FP12Tensor(codes, high_bits, shifts | 255)), "from 0 to 239, got 255"),
        (lambda: Linear(quantize_fp12(far_apart)), r"2\^100, but that at \[0, 1\]"),
    ):
        with pytest.raises(ValueError, match=message):
            make()
