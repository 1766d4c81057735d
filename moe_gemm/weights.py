"""A layer's one copy of its weights, row-major or packed for Hopper."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch

from moe_gemm import packing
from moe_gemm.nvfp4 import BLOCK, NVFP4Tensor

Matrices = Mapping[str, NVFP4Tensor]
"""`up`, `down` and, if the experts are gated, `gate`."""


class Weights(ABC):
    """The experts of one rank. Their storage is private, and never moves."""

    def __init__(self, matrices: Matrices, device: torch.device) -> None:
        self.experts, self.intermediate, self.hidden = matrices["up"].shape
        self.names = tuple(matrices)
        self.device = device
        # Storage made in inference mode could not be reloaded outside it.
        with torch.inference_mode(False):
            self._allocate(matrices)
        self.load(matrices)

    def shape(self, name: str) -> torch.Size:
        """The logical shape of `gate`, `up` or `down`."""
        sizes = (self.intermediate, self.hidden)
        return torch.Size((self.experts, *(sizes[::-1] if name == "down" else sizes)))

    @abstractmethod
    def _allocate(self, matrices: Matrices) -> None: ...

    @abstractmethod
    def load(self, matrices: Matrices) -> None:
        """Overwrites the values in place, so captured graphs see the new ones."""

    @abstractmethod
    def expert(self, index: int) -> Matrices:
        """One expert's matrices, row-major."""

    def row_major(self) -> Matrices:
        """All experts' matrices."""
        experts = [self.expert(index) for index in range(self.experts)]
        return {
            name: NVFP4Tensor(
                torch.stack([expert[name].codes for expert in experts]),
                torch.stack([expert[name].block_scales for expert in experts]),
                torch.stack([expert[name].global_scale for expert in experts]),
            )
            for name in self.names
        }


class RowMajorWeights(Weights):
    """As they came."""

    def _allocate(self, matrices: Matrices) -> None:
        self._matrices = {
            name: NVFP4Tensor(
                *(torch.empty(t.shape, dtype=t.dtype, device=self.device) for t in _parts(matrix))
            )
            for name, matrix in matrices.items()
        }

    def load(self, matrices: Matrices) -> None:
        """See `Weights`."""
        for name, matrix in self._matrices.items():
            for target, source in zip(_parts(matrix), _parts(matrices[name]), strict=True):
                target.copy_(source.detach())

    def expert(self, index: int) -> Matrices:
        """See `Weights`."""
        return {name: matrix[index] for name, matrix in self._matrices.items()}

    def row_major(self) -> Matrices:
        """See `Weights`."""
        return self._matrices


def _parts(matrix: NVFP4Tensor) -> tuple[torch.Tensor, ...]:
    return matrix.codes, matrix.block_scales, matrix.global_scale


class PackedWeights(Weights):
    """For Hopper. FC1 alternates 8 gate rows and 8 up rows, so one thread holds both."""

    def _allocate(self, matrices: Matrices) -> None:
        self._fc1_names = [name for name in ("gate", "up") if name in matrices]
        count = len(self._fc1_names)

        def empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            return torch.empty((self.experts, *shape), dtype=dtype, device=self.device)

        self.fc1 = empty(packing.packed_shape(count * self.intermediate, self.hidden), torch.uint8)
        self.fc2 = empty(packing.packed_shape(self.hidden, self.intermediate), torch.uint8)
        self.fc1_scales = empty((count,), torch.float32)
        self.fc2_scales = empty((1,), torch.float32)

    def _gemms(self) -> list[tuple[list[str], torch.Tensor, torch.Tensor, int, int]]:
        return [
            (self._fc1_names, self.fc1, self.fc1_scales, self.intermediate, self.hidden),
            (["down"], self.fc2, self.fc2_scales, self.hidden, self.intermediate),
        ]

    def load(self, matrices: Matrices) -> None:
        """See `Weights`. One expert at a time, to need little memory beside the result."""
        for names, packed, scales, _, _ in self._gemms():
            scales.copy_(torch.stack([matrices[name].global_scale.detach() for name in names], 1))
            for index in range(self.experts):
                parts = [matrices[name][index].to(self.device) for name in names]
                packed[index] = packing.pack(
                    _interleave([part.codes for part in parts]),
                    _interleave([part.block_scales.view(torch.uint8) for part in parts]),
                )

    def expert(self, index: int) -> Matrices:
        """See `Weights`."""
        matrices = {}
        for names, packed, scales, rows, width in self._gemms():
            codes, scale_bytes = (
                _deinterleave(tensor, len(names)) for tensor in packing.unpack(packed[index])
            )
            for part, name in enumerate(names):
                matrices[name] = NVFP4Tensor(
                    codes[part, :rows, : width // 2],
                    scale_bytes[part, :rows, : width // BLOCK].view(torch.float8_e4m3fn),
                    scales[index, part],
                )
        return matrices


def _interleave(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack([part.unflatten(0, (-1, 8)) for part in parts], 1).flatten(0, 2)


def _deinterleave(rows: torch.Tensor, parts: int) -> torch.Tensor:
    return rows.reshape(-1, parts, 8, rows.shape[1]).transpose(0, 1).flatten(1, 2)
