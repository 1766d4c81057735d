"""What W4A8 loses of a row whose block scales lie far apart, and when that is refused."""

import math
from collections.abc import Callable

import torch

from moe_gemm.formats.base import Matrix, WeightFormat, values_of
from moe_gemm.formats.e2m1 import MAX_CODE

MAX_LOSS = 2.0**-8
"""A row may lose weights of this L2 norm, which is what its output loses on inputs of size 1.

The limit is absolute because a row alone cannot tell ordinary weights beside a huge one from
dormant weights beside an ordinary one. It is a tenth of W4A8's rounding of an output of size 1.
"""
SAFE_DEPTH = 2.0**-10
"""A block whose scale is at least this share of its row's largest stays normal in e4m3."""
WORST_ERROR = 2.0**-15
"""A weight in a deeper block is off by at most this share of its row's largest scale."""
ROUNDING = 2.0**-4
"""e4m3 may change any weight by this share, which does not count as a loss."""


def _may_lose(scales: torch.Tensor, block: int) -> bool:
    """Bounds one expert's loss by its scales alone."""
    top = scales.amax(-1, keepdim=True)
    errors = torch.minimum(MAX_CODE * scales, WORST_ERROR * top) * (scales < SAFE_DEPTH * top)
    return bool(errors.norm(dim=-1).max() * math.sqrt(block) > MAX_LOSS)


def check_folding(
    name: str,
    matrix: Matrix,
    weights: WeightFormat,
    largest_scales: torch.Tensor,
    scales_of: Callable[[int], torch.Tensor],
) -> None:
    """Raises `ValueError` if folding would lose weights that matter. It seldom reads the codes.

    Args:
        name: The matrix's name, for the message.
        matrix: `[L, N, K]`.
        weights: The matrix's format.
        largest_scales: `[L]`, each expert's largest block scale as a float32.
        scales_of: Returns the magnitudes of one expert's block scales, `[N, K/block]`.
    """
    width = matrix.shape[-1]
    suspects = largest_scales * (WORST_ERROR * math.sqrt(width)) > MAX_LOSS
    for index in suspects.nonzero().flatten().tolist():
        scales = scales_of(index)
        if not _may_lose(scales, width // scales.shape[-1]):
            continue
        exact, folded = values_of(matrix[index]), weights.multiplied(matrix[index], "w4a8")
        losses = ((folded - exact).abs() - ROUNDING * exact.abs()).clamp(min=0).norm(dim=-1)
        if losses[row := int(losses.argmax())] > MAX_LOSS:
            raise ValueError(
                f"precision 'w4a8' would lose weights of {name}: row {row} of expert {index} has "
                f"one of {float(exact[row].abs().max()):.3g}, beside which e4m3 drops others with "
                f"a norm of {float(losses[row]):.3g}. Use precision 'w4a16'"
            )
