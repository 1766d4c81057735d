"""The layer as a `torch.library` op, which only compiled and exported graphs go through."""

import torch

from moe_gemm._checks import ACTIVATION_DTYPES, check_tensor
from moe_gemm.backends.launch import used_rows
from moe_gemm.formats import e4m3
from moe_gemm.formats.base import Matrix, QuantizedTensor, parts_of
from moe_gemm.modules import arguments, handles


def _taken_apart(x: Matrix) -> tuple[str, list[torch.Tensor], list[bool]]:
    """An op takes only tensors and plain values, and the compiler takes float8 only as bytes."""
    if not isinstance(x, QuantizedTensor):
        check_tensor("x", x, ACTIVATION_DTYPES)
    # As in an eager call, the output carries no gradient.
    parts = [part.detach() for part in parts_of(x)]
    return (
        type(x).__name__ if isinstance(x, QuantizedTensor) else "",
        [part.view(torch.uint8) if part.dtype == e4m3.DTYPE else part for part in parts],
        [part.dtype == e4m3.DTYPE for part in parts],
    )


def _put_together(x_class: str, x_parts: list[torch.Tensor], is_float8: list[bool]) -> Matrix:
    if not x_class:
        return x_parts[0]
    kind = next(kind for kind in QuantizedTensor.__subclasses__() if kind.__name__ == x_class)
    pairs = zip(x_parts, is_float8, strict=True)
    return kind(*(part.view(e4m3.DTYPE) if is_viewed else part for part, is_viewed in pairs))


@torch.library.custom_op("moe_gemm::fused_moe", mutates_args=())
def fused_moe(
    handle: torch.Tensor,
    x_class: str,
    x_parts: list[torch.Tensor],
    is_float8: list[bool],
    topk_ids: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    expert_counts: torch.Tensor | None,
    expert_map: torch.Tensor | None = None,
    expected_rows: int | None = None,
    zero_unused: bool = True,
    max_sms: int | None = None,
) -> torch.Tensor:
    """An eager call, with all its checks. A quantised x comes as its class's name and its parts."""
    layer = handles.owner_of(handle, "FusedMoE")
    out: torch.Tensor = layer.forward(
        _put_together(x_class, x_parts, is_float8),
        topk_ids,
        topk_weights,
        expert_map=expert_map,
        expert_counts=expert_counts,
        expected_rows=expected_rows,
        zero_unused=zero_unused,
        max_sms=max_sms,
    )
    return out


@fused_moe.register_fake
def _output_like(
    handle: torch.Tensor,
    x_class: str,
    x_parts: list[torch.Tensor],
    is_float8: list[bool],
    *routing: object,
) -> torch.Tensor:
    return arguments.new_output(_put_together(x_class, x_parts, is_float8))


def trace_call(
    handle: torch.Tensor,
    x: Matrix,
    routing: tuple[torch.Tensor | None, ...],
    expected_rows: int | None,
    zero_unused: bool,
    max_sms: int | None,
    out: torch.Tensor | None,
) -> torch.Tensor:
    """Puts a call into the graph. `routing` is the op's four tensors after x's."""
    tensors = (None if tensor is None else tensor.detach() for tensor in routing)
    options = expected_rows, zero_unused, max_sms
    result: torch.Tensor = fused_moe(handle, *_taken_apart(x), *tensors, *options)
    if out is None:
        return result
    check_tensor("out", out, (result.dtype,), result.shape, result.device)
    if (counts := routing[2]) is not None and not zero_unused:
        is_used = used_rows(counts, out.numel() // (counts.shape[0] * out.shape[-1]))
        result = result.where(is_used.view(*out.shape[:-1], 1), out)
    return out.copy_(result)
