"""INT4 and FP12 on the GPU: each decoded weight, and the layer's error where it is largest."""

import pytest
import torch

from moe_gemm import Linear
from moe_gemm.ops.moe import MAX_ATOMIC_TOP_K, MAX_ATOMIC_TOP_K_IF_ROUNDED
from tests.support.cases import InFormat
from tests.support.every_value import INT4_KERNELS, as_multiplied, every_matrix

pytestmark = pytest.mark.hopper


@pytest.mark.parametrize("weights", ["fp12", *INT4_KERNELS])
def test_every_weight_is_decoded_with_at_most_one_rounding(weights):
    """Each token picks out one column, so no sum rounds."""
    matrix = every_matrix(weights, 256, 128, "cuda")
    module = Linear(matrix, out_dtype=torch.float32, backend="cutedsl")
    out = module(torch.eye(128, dtype=torch.bfloat16, device="cuda"))
    assert torch.equal(out.double(), as_multiplied(matrix).T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("weights", ["int4", "int4_g128_zp_f16", "fp12"])
def test_the_bounds_hold_with_the_most_atomic_adds(weights, dtype):
    case = InFormat(weights, "cuda", 16, 1024, 512)
    top_k = MAX_ATOMIC_TOP_K if weights == "fp12" else MAX_ATOMIC_TOP_K_IF_ROUNDED
    case.check(case.layer(backend="cutedsl"), case.inputs(64, top_k, dtype=dtype))
