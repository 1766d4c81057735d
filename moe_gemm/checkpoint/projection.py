"""The tensors that store one linear projection, and the format that their headers show."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from moe_gemm.checkpoint.files import CheckpointError, Files
from moe_gemm.formats.nvfp4 import BLOCK

FLOAT_DTYPES = ("BF16", "F16", "F32")
BLOCK_SCALES = "weight_scale"
BYTES_PER_BLOCK = BLOCK // 2


class Scheme(NamedTuple):
    """A producer's names for the parts of a projection."""

    producer: str
    codes: str
    global_scale: str
    input_scale: str
    stores_reciprocals: bool


MODELOPT = Scheme("ModelOpt", "weight", "weight_scale_2", "input_scale", False)
COMPRESSED_TENSORS = Scheme(
    "compressed-tensors", "weight_packed", "weight_global_scale", "input_global_scale", True
)

OTHER_FORMATS = {
    **dict.fromkeys(("qweight", "qzeros", "g_idx"), "AWQ or GPTQ"),
    "blocks": "MXFP4",
    "scale": "MXFP4 or FP8",
    "weight_scale_inv": "FP8",
    "pre_quant_scale": "AWQ",
    "weight_zero_point": "an asymmetric format",
}
"""By a part that only they have."""
_OTHER_CODES = {"F8_E4M3": "FP8", "F8_E5M2": "FP8", "I32": "INT4 or INT8", "I8": "INT8 or MXFP4"}


def scheme_of(parts: set[str], default: Scheme = MODELOPT) -> Scheme:
    """Both producers write `config_groups`, so only the tensors' names tell them apart."""
    for scheme in (COMPRESSED_TENSORS, MODELOPT):
        if parts & {scheme.codes, scheme.global_scale}:
            return scheme
    return default


class Layout(NamedTuple):
    """The logical shape, `[N, K]` or `[E, N, K]`, and whether the last two axes are swapped."""

    shape: tuple[int, ...]
    is_input_major: bool


@dataclass(frozen=True, eq=False)
class Projection:
    """One expert's or all experts' tensors for a projection, or an ordinary linear layer's.

    Attributes:
        stem: What the tensors' names start with, up to and including the separator.
        parts: Full names by suffix. It may be empty.
        experts: E if the tensors are stacked.
        is_float_input_major: The axis order of unquantised weights, which have no scales to tell.
    """

    files: Files
    stem: str
    parts: dict[str, str]
    scheme: Scheme
    experts: int | None = None
    is_float_input_major: bool = False

    def name(self, part: str) -> str:
        """Of a tensor that must be there."""
        if part not in self.parts:
            is_bare = part == "weight" and self.stem.endswith("_")
            raise CheckpointError(f"{self.stem[:-1] if is_bare else self.stem + part} is missing")
        return self.parts[part]

    @cached_property
    def is_quantized(self) -> bool:
        """False only for float weights with no scales."""
        return (
            not self.parts.keys() <= {"weight", "bias"}
            or self.files.header(self.name(self.scheme.codes)).dtype not in FLOAT_DTYPES
        )

    @property
    def may_be_nvfp4(self) -> bool:
        """Whether NVFP4's scales should be there, even if something else is amiss."""
        with suppress(CheckpointError):
            return bool(self.layout) and self.is_quantized
        return self.scheme.global_scale in self.parts

    @cached_property
    def layout(self) -> Layout:
        """Checks all that the headers can show."""
        self._refuse_other_formats()
        name = self.name(self.scheme.codes)
        shape = self.files.header(name).shape
        stack = () if self.experts is None else (self.experts,)
        if len(shape) < 2 or shape[:-2] != stack or 0 in shape:
            expected = ", ".join([*map(str, stack), "rows", "columns"])
            raise CheckpointError(f"{name} must have shape [{expected}], got {list(shape)}")
        is_input_major = self._check_nvfp4() if self.is_quantized else self.is_float_input_major
        rows, columns = shape[:-3:-1] if is_input_major else shape[-2:]
        return Layout((*stack, rows, columns * (1 + self.is_quantized)), is_input_major)

    def _refuse_other_formats(self) -> None:
        for part, kind in OTHER_FORMATS.items():
            if part in self.parts:
                raise CheckpointError(f"{self.parts[part]} belongs to {kind}, not to NVFP4")

    def _check_nvfp4(self) -> bool:
        """Returns whether the axes are swapped."""
        codes_name = self.name(self.scheme.codes)
        codes = self.files.header(codes_name)
        if codes.dtype != "U8":
            kind = _OTHER_CODES.get(codes.dtype, "another format")
            raise CheckpointError(f"{codes_name} is {codes.dtype}, as in {kind}; NVFP4's is U8")
        name = self.name(BLOCK_SCALES)
        scales = self.files.header(name)
        if scales.dtype != "F8_E4M3":
            kind = "MXFP4" if scales.dtype in ("U8", "F8_E8M0") else "another format"
            raise CheckpointError(f"{name} is {scales.dtype}, as in {kind}; NVFP4's is F8_E4M3")
        self._refuse_unknown_parts()
        *stack, rows, columns = codes.shape
        if stack and scales.shape == (*stack, rows / BYTES_PER_BLOCK, columns):
            return True
        if scales.shape != (*stack, rows, columns / BYTES_PER_BLOCK):
            raise CheckpointError(
                f"{name} has shape {list(scales.shape)}, which is not one scale per {BLOCK} values "
                f"of {codes_name}, {list(codes.shape)} bytes"
            )
        return False

    def _refuse_unknown_parts(self) -> None:
        scheme = self.scheme
        known = (scheme.codes, BLOCK_SCALES, scheme.global_scale, scheme.input_scale, "bias")
        for part, name in self.parts.items():
            # Calibration statistics and shape records do not enter the result.
            if part not in known and not part.endswith(("amax", "weight_shape")):
                raise CheckpointError(
                    f"{name} is not part of NVFP4, and ignoring it could change the result"
                )
