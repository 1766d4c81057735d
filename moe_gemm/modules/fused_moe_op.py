"""The layer as a `torch.library` op, which only compiled and exported graphs go through."""

import torch

from moe_gemm._checks import ACTIVATION_DTYPES, check_tensor
from moe_gemm.backends.launch import used_rows
from moe_gemm.formats.base import Matrix
from moe_gemm.formats.fp8 import FP8Tensor
from moe_gemm.formats.mxfp4 import MXFP4Tensor
from moe_gemm.formats.nvfp4 import NVFP4Tensor
from moe_gemm.modules import handles


def _taken_apart(x: Matrix) -> tuple[torch.Tensor | None, ...]:
    """An op takes only tensors: codes or values, scales that are bytes, and scales in float32."""
    if isinstance(x, NVFP4Tensor):
        return x.codes, x.block_scales.view(torch.uint8), x.global_scale
    if isinstance(x, MXFP4Tensor):
        return x.codes, x.block_scales, None
    if isinstance(x, FP8Tensor):
        return x.codes.view(torch.uint8), None, x.scales
    check_tensor("x", x, ACTIVATION_DTYPES)
    assert isinstance(x, torch.Tensor)
    return x, None, None


def _put_together(
    x: torch.Tensor, scale_bytes: torch.Tensor | None, scales: torch.Tensor | None
) -> Matrix:
    if scale_bytes is None:
        return x if scales is None else FP8Tensor(x.view(torch.float8_e4m3fn), scales)
    if scales is None:
        return MXFP4Tensor(x, scale_bytes)
    return NVFP4Tensor(x, scale_bytes.view(torch.float8_e4m3fn), scales)


@torch.library.custom_op("moe_gemm::fused_moe", mutates_args=())
def fused_moe(
    handle: torch.Tensor,
    x: torch.Tensor,
    scale_bytes: torch.Tensor | None,
    global_scale: torch.Tensor | None,
    topk_ids: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    expert_counts: torch.Tensor | None,
    expert_map: torch.Tensor | None = None,
    expected_rows: int | None = None,
    zero_unused: bool = True,
) -> torch.Tensor:
    """An eager call, with all its checks. With either of the scales, x is codes."""
    layer = handles.owner_of(handle, "FusedMoE")
    out: torch.Tensor = layer.forward(
        _put_together(x, scale_bytes, global_scale),
        topk_ids,
        topk_weights,
        expert_map=expert_map,
        expert_counts=expert_counts,
        expected_rows=expected_rows,
        zero_unused=zero_unused,
    )
    return out


@fused_moe.register_fake
def _output_like(
    handle: torch.Tensor, x: torch.Tensor, scale_bytes: torch.Tensor | None, *routing: object
) -> torch.Tensor:
    width = x.shape[-1] * (1 if scale_bytes is None else 2)
    dtype = torch.bfloat16 if x.dtype == torch.uint8 else x.dtype
    return x.new_empty((*x.shape[:-1], width), dtype=dtype)


def trace_call(
    handle: torch.Tensor,
    x: Matrix,
    routing: tuple[torch.Tensor | None, ...],
    expected_rows: int | None,
    zero_unused: bool,
    out: torch.Tensor | None,
) -> torch.Tensor:
    """Puts a call into the graph. `routing` is the op's four tensors after x's."""
    parts = _taken_apart(x)
    # As in an eager call, the output carries no gradient.
    tensors = (None if tensor is None else tensor.detach() for tensor in (*parts, *routing))
    result: torch.Tensor = fused_moe(handle, *tensors, expected_rows, zero_unused)
    if out is None:
        return result
    check_tensor("out", out, (result.dtype,), result.shape, result.device)
    if (counts := routing[2]) is not None and not zero_unused:
        is_used = used_rows(counts, out.numel() // (counts.shape[0] * out.shape[-1]))
        result = result.where(is_used.view(*out.shape[:-1], 1), out)
    return out.copy_(result)
