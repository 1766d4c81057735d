"""Which format a layer gets from what is stored, and how a matrix is brought into it."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from moe_gemm._checks import alternatives
from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.quantization import UNROUNDED, Scheme
from moe_gemm.checkpoint.readers.base import Reader
from moe_gemm.formats.base import Matrix, WeightFormat, parts_of
from moe_gemm.formats.bf16 import BF16
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS, MAIN_FORMATS


class UnaskedRoundingError(CheckpointError):
    """The experts are sound floats, but the layer that is wanted would have to round them."""


def named_format(quantize: object) -> WeightFormat | None:
    """What a `quantize` argument stands for."""
    if isinstance(quantize, bool):
        return FORMATS["nvfp4"] if quantize else None
    if isinstance(quantize, str) and quantize in FORMATS:
        return FORMATS[quantize]
    names = alternatives([repr(name) for name in MAIN_FORMATS])
    raise TypeError(
        f"quantize must be False or one of {names}, or a variant of int4, got {quantize!r}"
    )


def choose_format(
    readers: Sequence[Reader], wanted: WeightFormat | None, options: Mapping[str, Any]
) -> WeightFormat:
    """The format of a layer of these matrices, with the constructor's `options`."""
    first, precision = readers[0], options.get("precision", "auto")
    chosen = wanted or _stored_format(readers, options)
    if precision in tuple(PRECISIONS) and precision not in chosen.precisions:
        source = (
            "quantize= asks for"
            if wanted
            else f"the experts in {first.projection.files.path} load as"
        )
        raise CheckpointError(
            f"{source} {chosen.title}, so precision must be {alternatives(chosen.precisions)}, "
            f"got {precision!r}"
        )
    if any(size % chosen.size_multiple for size in first.shape):
        raise CheckpointError(
            f"{first.name}: for {chosen.title} the experts' sizes must be multiples of "
            f"{chosen.size_multiple}, got {list(first.shape)}"
        )
    return chosen


def stated_precision(weights: WeightFormat, schemes: Iterable[Scheme]) -> str:
    """What `auto` becomes: the format's 16-bit precision if the checkpoint is weight-only."""
    is_weight_only = any(scheme.input_bits == UNROUNDED for scheme in schemes)
    return weights.auto_precisions[-1] if is_weight_only else "auto"


def _stored_format(readers: Sequence[Reader], options: Mapping[str, Any]) -> WeightFormat:
    formats = Counter(reader.format for reader in readers)
    usual = formats.most_common(1)[0][0]
    if usual is None or None in formats:
        unheld = next(reader for reader in readers if reader.format is None)
        warnings.warn(
            f"no layer holds {unheld.title} as {unheld.projection.files.path} stores it, so those "
            "experts are expanded to bfloat16. Pass quantize= to round them to a smaller format",
            stacklevel=2,
        )
        return BF16
    if len(formats) > 1:
        odd = next(reader for reader in readers if reader.format != usual)
        raise CheckpointError(
            f"{odd.name} is {odd.title}, but most of its layer is {usual.title}; "
            "pass quantize= to round them all to one format"
        )
    if usual == BF16:
        _refuse_unasked_rounding(readers, options)
    return usual


def _refuse_unasked_rounding(floats: Sequence[Reader], options: Mapping[str, Any]) -> None:
    precision = options.get("precision", "auto")
    takes_bf16 = precision == "auto" and options.get("input_scales") is None
    for reader in floats if precision != "bf16" else ():
        if not takes_bf16 or reader.title != "BF16":
            raise UnaskedRoundingError(
                f"{reader.name} is {reader.title}, not quantised; pass a format's name, such as "
                "quantize='fp8', to round it, or precision='bf16' for a bfloat16 layer"
            )


def read_as(
    weights: WeightFormat, reader: Reader, rows: range, columns: range, device: torch.device
) -> Matrix:
    """A part of a matrix in a format. If it is stored in that format, no value changes."""
    if (exact := reader.read_exactly(weights, rows, columns)) is not None:
        return exact.to(device)
    # Scales come from the whole matrix, so that no split changes a value.
    whole = weights.quantize(reader.values(device))
    # The shapes of blank matrices tell where the part lies in each of the format's tensors.
    blank = partial(weights.blank, allocate=partial(torch.empty, device="meta"))
    sizes, ends = blank((len(rows), len(columns))), blank((rows.stop, columns.stop))
    return weights.from_parts(
        part[
            tuple(
                slice(stop - count, stop) for count, stop in zip(size.shape, end.shape, strict=True)
            )
        ]
        for part, size, end in zip(*map(parts_of, (whole, sizes, ends)), strict=True)
    )
