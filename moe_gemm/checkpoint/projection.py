"""The tensors that store one linear projection, whatever their format."""

from dataclasses import dataclass

import torch

from moe_gemm.checkpoint.files import CheckpointError, Files, Header

_CODES = ("weight_packed", "blocks", "weight")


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
        fp8_block: The rows and columns under one FP8 scale, if the config states them.
    """

    files: Files
    stem: str
    parts: dict[str, str]
    experts: int | None = None
    is_input_major: bool = False
    is_interleaved: bool = False
    is_flat: bool = False
    fp8_block: tuple[int, int] | None = None

    def first(self, *parts: str) -> str | None:
        """The first of some parts that is there."""
        return next((part for part in parts if part in self.parts), None)

    @property
    def codes(self) -> str:
        """The part with the weights themselves. If it is lost, the other parts tell its name."""
        lost = "blocks" if self.first("scales") else "weight"
        return self.first(*_CODES) or (
            "weight_packed" if self.first("weight_global_scale") else lost
        )

    def name(self, part: str) -> str:
        """That of a tensor that must be there."""
        if part not in self.parts:
            is_bare = part == "weight" and self.stem.endswith("_")
            raise CheckpointError(f"{self.stem[:-1] if is_bare else self.stem + part} is missing")
        return self.parts[part]

    def header(self, part: str) -> Header:
        """That of a tensor that must be there. A flat stack's is given the experts' axis."""
        dtype, shape = self.files.header(self.name(part))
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
