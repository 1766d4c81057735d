"""A layer's one copy of its weights, row-major or packed for the kernels."""

from abc import ABC, abstractmethod
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from typing_extensions import override

from moe_gemm.formats.base import (
    Biases,
    Matrices,
    Matrix,
    WeightFormat,
    copy_matrix,
    parts_of,
)
from moe_gemm.formats.geometry import PANEL_ROWS
from moe_gemm.formats.packings.base import Packed, Packing
from moe_gemm.formats.registry import common_format

NO_BIASES: Biases = MappingProxyType({})
WEIGHTS_PACKED_AT_ONCE = 1 << 25
"""Small experts are packed together, to save launches; the limit bounds the temporaries."""


class Weights(ABC):
    """The experts of one rank. Their storage never moves."""

    def __init__(
        self, matrices: Matrices, device: torch.device, biases: Biases = NO_BIASES
    ) -> None:
        self.format: WeightFormat = common_format(matrices)
        self.experts, self.intermediate, self.hidden = matrices["up"].shape
        self.names = tuple(matrices)
        self.device = device
        # Storage made in inference mode could not be reloaded outside it.
        with torch.inference_mode(False):
            self.biases = {
                name: torch.empty(bias.shape, dtype=torch.float32, device=device)
                for name, bias in biases.items()
            }
            self._allocate()
        self.load(matrices, biases)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        # `torch.load` maps the tensors to other devices, and nothing else.
        self.device = self._matrix_tensors()[0].device

    def shape(self, name: str) -> torch.Size:
        """The logical shape of `gate`, `up` or `down`."""
        sizes = (self.intermediate, self.hidden)
        return torch.Size((self.experts, *(sizes[::-1] if name == "down" else sizes)))

    def _blanks(self) -> Matrices:
        allocate = partial(torch.empty, device=self.device)
        return {name: self.format.blank(self.shape(name), allocate) for name in self.names}

    @abstractmethod
    def _allocate(self) -> None: ...

    @abstractmethod
    def _store(self, matrices: Matrices) -> None: ...

    def load(self, matrices: Matrices, biases: Biases = NO_BIASES) -> None:
        """Overwrites the values in place, so captured graphs see the new ones."""
        self.check(matrices)
        own = {tensor.untyped_storage().data_ptr() for tensor in self.expert_tensors()}

        def apart(tensor: torch.Tensor) -> torch.Tensor:
            # A view of this storage might be overwritten before it is read.
            return tensor.clone() if tensor.untyped_storage().data_ptr() in own else tensor

        matrices = {
            name: self.format.from_parts(map(apart, parts_of(matrix)))
            for name, matrix in matrices.items()
        }
        for name, bias in {name: apart(biases[name].detach()) for name in self.biases}.items():
            self.biases[name].copy_(bias)
        self._store(matrices)

    def check(self, matrices: Matrices) -> None:  # noqa: B027
        """Raises `ValueError` for values that cannot be stored."""

    @abstractmethod
    def _matrix_tensors(self) -> list[torch.Tensor]: ...

    def expert_tensors(self) -> list[torch.Tensor]:
        """All the storage, each tensor `[L, ...]`. Collectives take no float8, so that is uint8."""
        tensors = [*self._matrix_tensors(), *self.biases.values()]
        return [t.view(torch.uint8) if t.itemsize == 1 else t for t in tensors if t.numel()]

    @abstractmethod
    def overwrite(self, name: str, index: int, matrix: Matrix) -> None:
        """Overwrites one matrix of one expert, in place."""

    @abstractmethod
    def fc1_matrices(self, index: int) -> Matrices:
        """Returns one expert's `up` and any `gate`, row-major."""

    @abstractmethod
    def fc2_matrix(self, index: int) -> Matrix:
        """Returns one expert's `down`, row-major."""

    def expert(self, index: int) -> Matrices:
        """Returns one expert's matrices, row-major."""
        return {**self.fc1_matrices(index), "down": self.fc2_matrix(index)}

    def row_major(self) -> Matrices:
        """Returns all experts' matrices, row-major."""
        matrices = self._blanks()
        for index in range(self.experts):
            for name, matrix in self.expert(index).items():
                copy_matrix(matrix, matrices[name][index])
        return matrices


class RowMajorWeights(Weights):
    """The matrices as they came."""

    @override
    def _allocate(self) -> None:
        self._matrices = self._blanks()

    @override
    def _matrix_tensors(self) -> list[torch.Tensor]:
        return [part for name in sorted(self.names) for part in parts_of(self._matrices[name])]

    @override
    def _store(self, matrices: Matrices) -> None:
        for name, matrix in self._matrices.items():
            copy_matrix(matrices[name], matrix)

    @override
    def overwrite(self, name: str, index: int, matrix: Matrix) -> None:
        copy_matrix(matrix, self._matrices[name][index])

    @override
    def fc1_matrices(self, index: int) -> Matrices:
        return {name: matrix[index] for name, matrix in self._matrices.items() if name != "down"}

    @override
    def fc2_matrix(self, index: int) -> Matrix:
        return self._matrices["down"][index]

    @override
    def row_major(self) -> Matrices:
        return self._matrices


class PackedGemm(NamedTuple):
    """What one kernel reads of the matrices in `names`, each `[rows, width]`. All start with L."""

    names: list[str]
    rows: int
    width: int
    panels: int
    data: torch.Tensor
    scales: torch.Tensor
    biases: torch.Tensor | None

    def addresses(self) -> tuple[int, int, int]:
        """Returns the addresses of the data, the scales and the biases. No biases is address 0."""
        biases = 0 if self.biases is None else self.biases.data_ptr()
        return self.data.data_ptr(), self.scales.data_ptr(), biases


class PackedWeights(Weights):
    """The matrices in a `Packing`."""

    def __init__(
        self,
        matrices: Matrices,
        device: torch.device,
        packing: Packing[Any],
        biases: Biases = NO_BIASES,
    ) -> None:
        self.packing = packing
        super().__init__(matrices, device, biases)

    @override
    def _allocate(self) -> None:
        def empty(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.empty((self.experts, *shape), dtype=dtype, device=self.device)

        def gemm(names: list[str], rows: int, width: int) -> PackedGemm:
            data, scales = self.packing.shapes(len(names), rows, width)
            panels = self.packing.panels(len(names), rows)
            biases = empty((panels * PANEL_ROWS,)).zero_() if self.biases else None
            tensors = empty(data, self.packing.dtype), empty(scales), biases
            return PackedGemm(names, rows, width, panels, *tensors)

        inward: list[str] = [name for name in ("gate", "up") if name in self.names]
        self.fc1 = gemm(inward, self.intermediate, self.hidden)
        self.fc2 = gemm(["down"], self.hidden, self.intermediate)

    @override
    def _matrix_tensors(self) -> list[torch.Tensor]:
        return [part for part in (*self.fc1, *self.fc2) if isinstance(part, torch.Tensor)]

    @override
    def check(self, matrices: Matrices) -> None:
        for name, matrix in matrices.items():
            self.packing.validate(name, matrix)

    @override
    def _store(self, matrices: Matrices) -> None:
        for gemm in (self.fc1, self.fc2):
            names, rows, biases = gemm.names, gemm.rows, gemm.biases
            step = max(WEIGHTS_PACKED_AT_ONCE // (len(names) * rows * gemm.width), 1)
            for first in range(0, self.experts, step):
                some = slice(first, first + step)
                self._pack(gemm, some, [matrices[name][some] for name in names])
            if biases is not None:
                none = biases.new_zeros(self.experts, rows)
                columns = [self.biases.get(name, none) for name in names]
                biases[:, : len(names) * rows] = self.packing.interleave(columns)

    def _pack(self, gemm: PackedGemm, experts: slice, matrices: list[Matrix]) -> None:
        with torch.no_grad():
            packed = self.packing.pack([matrix.to(self.device) for matrix in matrices])
            gemm.data[experts], gemm.scales[experts] = packed

    def _unpack(self, gemm: PackedGemm, index: int) -> Matrices:
        packed = Packed(gemm.data[index, None], gemm.scales[index, None])
        matrices = self.packing.unpack(packed, len(gemm.names), gemm.rows, gemm.width)
        return {name: matrix[0] for name, matrix in zip(gemm.names, matrices, strict=True)}

    @override
    def overwrite(self, name: str, index: int, matrix: Matrix) -> None:
        gemm = self.fc2 if name == "down" else self.fc1
        matrices = {**self._unpack(gemm, index), name: matrix}
        self._pack(gemm, slice(index, index + 1), [matrices[each][None] for each in gemm.names])

    @override
    def fc1_matrices(self, index: int) -> Matrices:
        return self._unpack(self.fc1, index)

    @override
    def fc2_matrix(self, index: int) -> Matrix:
        return self._unpack(self.fc2, index)["down"]
