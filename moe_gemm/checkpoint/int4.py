"""Turns each tool's packed 4-bit integers into an `INT4Tensor`, without changing a value.

The tensors are laid out as in the tool's checkpoints, on any device, after any leading axes such
as the experts'. N is the number of outputs, K that of inputs and G that of groups in a row.
"""

import torch

from moe_gemm.formats import nibbles
from moe_gemm.formats.int4 import USUAL_ZERO_POINT, INT4Tensor

WORD_CODES = 8
"""The codes in one int32."""
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Which nibble of an AWQ word holds each of its eight columns."""
_ONE_IN_EACH_NIBBLE = 0x11111111


def _unpacked(words: torch.Tensor, is_reordered: bool = False) -> torch.Tensor:
    """One byte for each code, along the last axis."""
    codes = nibbles.split(words.flatten().contiguous().view(torch.uint8))
    codes = codes.view(*words.shape, WORD_CODES)
    return (codes[..., _AWQ_PLACES] if is_reordered else codes).flatten(-2)


def _rows_of_words(words: torch.Tensor) -> torch.Tensor:
    """Words that run along K in order are our codes already, a pair to a byte."""
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)


def _swapped(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    """From `[G, N]`, of which the last word may be partly filled, to `[N, G]`."""
    return tensor[..., :rows].mT.contiguous()


def from_compressed_tensors(
    weight_packed: torch.Tensor,
    weight_scale: torch.Tensor,
    weight_zero_point: torch.Tensor | None = None,
) -> INT4Tensor:
    """Takes int32 `[N, K/8]`, scales `[N, G]` and, if asymmetric, int32 `[N/8, G]`."""
    rows, zeros = weight_scale.shape[-2], weight_zero_point
    zero_points = None if zeros is None else _swapped(_unpacked(zeros.mT), rows)
    return INT4Tensor(_rows_of_words(weight_packed), weight_scale, zero_points)


def from_gptq(
    qweight: torch.Tensor, scales: torch.Tensor, qzeros: torch.Tensor | None, *, is_v2: bool
) -> INT4Tensor:
    """Takes int32 `[K/8, N]`, scales `[G, N]` and int32 `[G, N/8]`, or None for zero points of 8.

    Check any `g_idx` with `is_in_order` first.
    """
    rows, zero_points = scales.shape[-1], None
    if qzeros is not None:
        # The first format stores each zero point less one. Exporters subtract from the whole word,
        # so a zero point of 0 borrows from its neighbour, and adding must carry back.
        zero_points = _swapped(_unpacked(qzeros if is_v2 else qzeros + _ONE_IN_EACH_NIBBLE), rows)
    return INT4Tensor(_rows_of_words(qweight.mT), _swapped(scales, rows), zero_points)


def from_awq(
    qweight: torch.Tensor,
    scales: torch.Tensor,
    qzeros: torch.Tensor | None,
    *,
    is_reordered: bool = True,
) -> INT4Tensor:
    """Takes int32 `[K, N/8]`, scales `[G, N]` and int32 `[G, N/8]`, or None for zero points of 8.

    Quark can write this layout with each word's columns in order, and so not `is_reordered`.
    """
    rows = scales.shape[-1]
    codes = nibbles.join(_swapped(_unpacked(qweight, is_reordered), rows))
    zero_points = None if qzeros is None else _swapped(_unpacked(qzeros, is_reordered), rows)
    return INT4Tensor(codes, _swapped(scales, rows), zero_points)


def from_quark_channels(
    weight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, *, is_reordered: bool
) -> INT4Tensor:
    """Takes int32 `[N, K/8]`, scales `[N]` and int32 `[N/8]`."""
    zero_points = _unpacked(zeros, is_reordered)[..., : scales.shape[-1], None]
    return INT4Tensor(nibbles.join(_unpacked(weight, is_reordered)), scales[..., None], zero_points)


def from_signed(matrix: INT4Tensor) -> INT4Tensor:
    """Adds 8 to codes and zero points that are in two's complement."""
    zero_points = None if matrix.zero_points is None else matrix.zero_points ^ USUAL_ZERO_POINT
    return INT4Tensor(matrix.codes ^ 0x88, matrix.scales, zero_points)


def is_in_order(g_idx: torch.Tensor, group_size: int) -> bool:
    """Whether `[K]` group numbers leave each group in one piece, which act-order does not.

    compressed-tensors fills the tensor with -1 where it has no order.
    """
    in_order = torch.arange(g_idx.shape[-1], device=g_idx.device) // group_size
    return bool((g_idx == in_order).all() or (g_idx == -1).all())


def regrouped(matrix: INT4Tensor, group_size: int) -> INT4Tensor:
    """The same values in smaller groups, so that ranks can share what was one group."""
    repeats = matrix.group_size // group_size
    scales, zero_points = matrix.scales, matrix.zero_points
    return INT4Tensor(
        matrix.codes,
        scales.repeat_interleave(repeats, -1),
        None if zero_points is None else zero_points.repeat_interleave(repeats, -1),
    )
