"""The tensors that store one linear projection, whatever their format."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from moe_gemm.checkpoint.files import CheckpointError, Files, Header
from moe_gemm.checkpoint.quantization import Scheme

_CODES = ("weight_packed", "qweight", "blocks", "weight")
_CODES_BY_COMPANION = {
    "weight_global_scale": "weight_packed",
    "weight_shape": "weight_packed",
    "qzeros": "qweight",
    "scales": "blocks",
}
_ALIASES = {
    # Quark's modules. A quantiser of two stages, as NVFP4's is, numbers them.
    **{
        f"{tensor}_quantizer.{stage}{part}": f"{tensor}_{part}{suffix}"
        for tensor in ("weight", "input", "output")
        for part in ("scale", "zero_point")
        for stage, suffix in (("", ""), ("0.", ""), ("1.", "_2"))
    },
    # Mistral's own checkpoints.
    "qscale_weight": "weight_scale",
    "qscale_act": "input_scale",
}
_UNUSED_PART = re.compile(
    r".*amax|weight_shape|(input|output|activation|act)_(global_)?(scale(_inv|_ub|_2)?|zero_point)"
)


def is_unused(part: str) -> bool:
    """Calibration statistics, shape records and activations' scales leave the weights alone."""
    return bool(_UNUSED_PART.fullmatch(part))


def usual_parts(parts: Mapping[str, str]) -> dict[str, str]:
    """Files tensors under the suffixes that the readers know. No alias displaces another tensor."""
    usual = {part: name for part, name in parts.items() if part not in _ALIASES}
    for part in filter(_ALIASES.__contains__, parts):
        usual[part if _ALIASES[part] in usual else _ALIASES[part]] = parts[part]
    return usual


@dataclass(frozen=True, eq=False)
class Projection:
    """One expert's or all experts' tensors for a projection, or an ordinary linear layer's.

    Attributes:
        stem: What the tensors' names start with, up to and including the separator.
        parts: Full names by suffix. It may be empty.
        experts: E if the tensors are stacked.
        is_input_major: Whether a matrix is `[K, N]`, for formats whose scales would not tell.
        is_interleaved: If it holds both gate and up, whether their rows alternate.
        is_flat: Whether a stack is `[E * rows, columns]`.
        scheme: What the config states of its format.
        pieces: For a part that is only a piece of the tensor that it names, that piece.
    """

    files: Files
    stem: str
    parts: dict[str, str]
    experts: int | None = None
    is_input_major: bool = False
    is_interleaved: bool = False
    is_flat: bool = False
    scheme: Scheme = field(default_factory=Scheme)
    pieces: Mapping[str, torch.Tensor] = field(default_factory=dict)

    def first(self, *parts: str) -> str | None:
        """The first of some parts that is there."""
        return next((part for part in parts if part in self.parts), None)

    @property
    def codes(self) -> str:
        """The part with the weights themselves. If it is lost, the other parts tell its name."""
        told = _CODES_BY_COMPANION.get(self.first(*_CODES_BY_COMPANION) or "", "weight")
        return self.first(*_CODES) or told

    def name(self, part: str) -> str:
        """The full name of a part. If it is missing, the error lists the parts that are there."""
        if part not in self.parts:
            is_bare = part == "weight" and self.stem.endswith("_")
            lost = self.stem[:-1] if is_bare else self.stem + part
            others = f"; beside it are {', '.join(sorted(self.parts.values()))}" * bool(self.parts)
            raise CheckpointError(f"{lost} is missing{others}")
        return self.parts[part]

    def header(self, part: str) -> Header:
        """The header of a part that must be there. A flat stack's is given the experts' axis."""
        dtype, shape = self.files.header(self.name(part))
        if part in self.pieces:
            return Header(dtype, tuple(self.pieces[part].shape))
        if self.is_flat and self.experts and len(shape) == 2 and shape[0] % self.experts == 0:
            shape = (self.experts, shape[0] // self.experts, shape[1])
        return Header(dtype, shape)

    def read(self, part: str, expert: int | None, *spans: range) -> torch.Tensor:
        """A piece of one expert's tensor. It may be a view of the file: copy it and let it go."""
        name = self.name(part)
        if expert is None:
            return self.files.read(name, *spans)
        if not self.is_flat:
            return self.files.read(name, expert, *spans)
        rows, start = spans[0], expert * self.header(part).shape[1]
        return self.files.read(name, range(start + rows.start, start + rows.stop), *spans[1:])
