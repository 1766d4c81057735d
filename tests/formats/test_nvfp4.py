import pytest
import torch

from moe_gemm import NVFP4Tensor, quantize_nvfp4
from moe_gemm.backends.registry import family_on
from moe_gemm.formats.nvfp4 import quantize_with_scale
from moe_gemm.formats.storage import PackedWeights
from tests.support import reference
from tests.support.cases import Random, nvfp4


def test_ties_go_to_the_even_code_and_the_even_element_is_low():
    ties = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 6.0]
    quantized = quantize_with_scale(torch.tensor([ties + [-t for t in ties]]), torch.tensor(1.0))
    rounded = [0, 1, 1, 2, 2, 4, 4, 6]
    assert quantized.dequantize().tolist() == [rounded + [-value for value in rounded]]
    assert quantized.codes[0, [0, 4]].tolist() == [0x20, 0xA8]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_quantize_agrees_with_the_definition(dtype):
    generator = torch.Generator().manual_seed(0)
    # Rows from 2^-16 to 1 reach the subnormal block scales, and those that underflow.
    values = torch.randn(2, 64, 128, generator=generator) * 2 ** torch.linspace(-16, 0, 64)[:, None]
    values[:, 0, 0] = torch.tensor([5.25, -21.0])
    quantized = quantize_nvfp4(values.to(dtype))
    assert quantized.global_scale.tolist() == [2.0**-9, 2.0**-7]
    for matrix, original in zip(quantized.dequantize(), values.to(dtype), strict=True):
        expected = reference.round_to_nvfp4(original, float(original.abs().max()) / 2688)
        assert torch.equal(matrix.double(), expected)


@pytest.mark.parametrize("value", [0.0, 1e-42, 3e38])
def test_extreme_matrices_stay_finite(value):
    decoded = quantize_nvfp4(torch.full((2, 16), value)).dequantize()
    assert decoded.isfinite().all()
    torch.testing.assert_close(decoded, torch.full((2, 16), value), rtol=0.01, atol=1e-40)


@pytest.mark.parametrize(
    ("tensor", "error", "message"),
    [
        (torch.zeros(4, 24), ValueError, "multiple of 16"),
        (torch.zeros(16), ValueError, r"\[..., N, K\]"),
        (torch.full((1, 16), torch.nan), ValueError, "finite"),
        (torch.zeros(1, 16, dtype=torch.int32), TypeError, "torch.int32"),
    ],
)
def test_bad_tensors_are_not_quantized(tensor, error, message):
    with pytest.raises(error, match=message):
        quantize_nvfp4(tensor)


def test_parts_must_fit_together():
    codes, scales, scale = vars(quantize_nvfp4(torch.ones(2, 4, 32))).values()
    with pytest.raises(TypeError, match=r"block_scales .*float8_e4m3fn, got torch.uint8"):
        NVFP4Tensor(codes, scales.view(torch.uint8), scale)
    with pytest.raises(ValueError, match=r"block_scales .*\[2, 4, 2\], got \[2, 4, 1\]"):
        NVFP4Tensor(codes, scales[..., :1], scale)
    with pytest.raises(ValueError, match=r"global_scale .*\[2\], got \[\]"):
        NVFP4Tensor(codes, scales, scale[0])


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_packing_keeps_every_value(arch, gated):
    case = Random("cpu", 2)
    shapes = {"up": (48, 208), "down": (208, 48)} | ({"gate": (48, 208)} if gated else {})
    matrices = {
        name: nvfp4(case.bytes(0, 256, n, k // 2), case.bytes(0, 127, n, k // 16), case.rand(2))
        for name, (n, k) in shapes.items()
    }
    restored = PackedWeights(
        matrices, torch.device("cpu"), family_on(arch, "cutedsl").packings["nvfp4", "w4a4"]
    ).row_major()
    for name, matrix in matrices.items():
        expected = reference.decode(*vars(matrix).values())
        assert torch.equal(reference.decode(*vars(restored[name]).values()), expected)
