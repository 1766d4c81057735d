"""The layer as a `torch.library` op, which only compiled and exported graphs go through.

The op finds its layer by a handle: a tensor, so that it is an input of the graph and one graph
serves all layers of a shape. It is on the layer's device, as CUDA graphs need their inputs to be.
"""

import secrets
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch

from moe_gemm._checks import check_tensor
from moe_gemm.layer_checks import ACTIVATION_DTYPES
from moe_gemm.nvfp4 import NVFP4Tensor

if TYPE_CHECKING:
    from moe_gemm.layer import FusedMoE

_by_address: "WeakValueDictionary[int, FusedMoE]" = WeakValueDictionary()
_by_value: "WeakValueDictionary[int, FusedMoE]" = WeakValueDictionary()


def new_handle(layer: "FusedMoE") -> torch.Tensor:
    """Its value is random, so that a graph saved by another process finds no layer here."""
    value = secrets.randbits(63)
    with torch.inference_mode(False):
        handle = torch.tensor([value], dtype=torch.int64, device=layer.device)
    _by_address[handle.data_ptr()] = _by_value[value] = layer
    return handle


def _find_layer(handle: torch.Tensor) -> "FusedMoE":
    address = handle.data_ptr()
    layer = _by_address.get(address)
    # A layer that has moved leaves its old address to others.
    if layer is None or layer._handle.data_ptr() != address:
        # A copy of a handle has to be read, which waits for the device.
        layer = _by_value.get(int(handle))
    if layer is None:
        raise RuntimeError(
            "this graph's FusedMoE no longer exists. A graph does not hold the weights, so it "
            "runs only in the process that made it, while the layer is alive."
        )
    return layer


@torch.library.custom_op("moe_gemm::fused_moe", mutates_args=())
def fused_moe(
    handle: torch.Tensor,
    x: torch.Tensor,
    scale_bytes: torch.Tensor | None,
    global_scale: torch.Tensor | None,
    topk_ids: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
    expert_counts: torch.Tensor | None,
) -> torch.Tensor:
    """An eager call, with all its checks. With the two scales, x is an `NVFP4Tensor`'s codes."""
    tokens: torch.Tensor | NVFP4Tensor = x
    if scale_bytes is not None and global_scale is not None:
        tokens = NVFP4Tensor(x, scale_bytes.view(torch.float8_e4m3fn), global_scale)
    return _find_layer(handle)._run(tokens, topk_ids, topk_weights, None, None, expert_counts)


@fused_moe.register_fake
def _output_like(
    handle: torch.Tensor, x: torch.Tensor, scale_bytes: torch.Tensor | None, *routing: object
) -> torch.Tensor:
    if scale_bytes is None:
        return x.new_empty(x.shape)
    return x.new_empty((*x.shape[:-1], 2 * x.shape[-1]), dtype=torch.bfloat16)


def trace_call(
    handle: torch.Tensor,
    x: torch.Tensor | NVFP4Tensor,
    routing: tuple[torch.Tensor | None, ...],
    out: torch.Tensor | None,
) -> torch.Tensor:
    """Puts a call into the graph. `routing` is the op's last three arguments."""
    parts: tuple[torch.Tensor | None, ...]
    if isinstance(x, NVFP4Tensor):
        parts = x.codes, x.block_scales.view(torch.uint8), x.global_scale
    else:
        check_tensor("x", x, ACTIVATION_DTYPES)
        parts = x, None, None
    # As in an eager call, the output carries no gradient.
    tensors = (None if tensor is None else tensor.detach() for tensor in (*parts, *routing))
    result: torch.Tensor = fused_moe(handle, *tensors)
    if out is None:
        return result
    check_tensor("out", out, (result.dtype,), result.shape, result.device)
    return out.copy_(result)
