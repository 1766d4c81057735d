"""FP8 as transformers saves it: codes under the model's own names, and scales in its stacks."""

import math
from dataclasses import replace

import torch

from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.projection import Projection
from moe_gemm.formats.geometry import cdiv

PART = "scale_inv"


def with_stacked_scales(
    projection: Projection, name: str, expert: int, half: int | None
) -> Projection:
    """Gives a projection its share of a stack of scales, `[E, rows, columns]`.

    `half` is 0 for a gate and 1 for an up whose codes are apart, while their scales are joined.
    """
    if projection.is_input_major or projection.is_interleaved or PART in projection.parts:
        raise CheckpointError(f"{name} cannot be matched with the codes of {projection.stem[:-1]}")
    projection = replace(projection, parts=projection.parts | {PART: name})
    if projection.experts is not None:
        return projection
    shape = projection.files.header(name).shape
    if len(shape) != 3 or shape[0] <= expert:
        raise CheckpointError(f"{name} must be a grid for each expert, got shape {list(shape)}")
    scales, scheme = projection.files.read(name, expert).clone(), projection.scheme
    if half is not None and len(scales) > 1:
        # Where a block holds rows of both gate and up, it is cut into the parts that they share.
        rows, (tall, wide) = projection.header(projection.codes).shape[0], scheme.block or (1, 1)
        if len(scales) != cdiv(2 * rows, tall):
            raise CheckpointError(
                f"{name} has shape {list(shape)}, which does not fit the config's block size"
            )
        step = math.gcd(rows, tall)
        starts = range(half * rows, (half + 1) * rows, step)
        scales = torch.stack([scales[start // tall] for start in starts])
        scheme = replace(scheme, block=(step, wide))
    return replace(projection, scheme=scheme, pieces={PART: scales})
