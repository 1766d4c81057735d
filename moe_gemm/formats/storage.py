"""A layer's one copy of its weights, row-major or packed for the kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple, NoReturn

import torch

from moe_gemm.backends.cutedsl.placement import RowPlaces
from moe_gemm.formats.geometry import PANEL_ROWS
from moe_gemm.formats.nvfp4 import BLOCK, NVFP4Tensor

Matrix = NVFP4Tensor | torch.Tensor
"""A plain one is bfloat16."""
Matrices = Mapping[str, Matrix]
"""`up`, `down` and, if the experts are gated, `gate`."""
Biases = Mapping[str, torch.Tensor]
"""`[L, N]` for any of the matrices."""
NO_BIASES: Biases = MappingProxyType({})


class Packing(NamedTuple):
    """One architecture's data layouts.

    Attributes:
        native_fp4: Whether the tensor cores take NVFP4 as it is, from FC1's output too.
        gate_run: FC1 alternates this many rows of gate and of up, so one thread gets both.
        shape: Of a packed matrix, from its rows and width. It starts with the panels.
        pack: From a matrix's row-major codes and scale bytes.
        unpack: Back to those, padding included.
        read_hidden: Rows of a given width from the bytes that FC1 wrote, with no global scale.
    """

    native_fp4: bool
    gate_run: int
    shape: Callable[[int, int], tuple[int, ...]]
    pack: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    unpack: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
    read_hidden: Callable[[torch.Tensor, RowPlaces, int], torch.Tensor]


def _not_packed(*_: object) -> NoReturn:
    raise TypeError("plain weights are not packed")


def _plain_shape(rows: int, width: int) -> tuple[int, int]:
    return rows, width


PLAIN = Packing(False, 8, _plain_shape, *[_not_packed] * 3)
"""Of bfloat16 weights. They stay row-major, with gate and up alternating as on Hopper."""


def parts_of(matrix: Matrix) -> tuple[torch.Tensor, ...]:
    """Its tensors."""
    if isinstance(matrix, torch.Tensor):
        return (matrix,)
    return matrix.codes, matrix.block_scales, matrix.global_scale


def from_parts(parts: Iterable[torch.Tensor]) -> Matrix:
    """The inverse of `parts_of`."""
    first, *scales = parts
    return NVFP4Tensor(first, *scales) if scales else first


def copy_matrix(source: Matrix, target: Matrix) -> None:
    """Between two of one kind and shape."""
    for values, place in zip(parts_of(source), parts_of(target), strict=True):
        place.copy_(values.detach())


def values_of(matrix: Matrix) -> torch.Tensor:
    """Exactly, in float32."""
    return matrix.float() if isinstance(matrix, torch.Tensor) else matrix.dequantize()


class Weights(ABC):
    """The experts of one rank. Their storage is private, and never moves."""

    def __init__(
        self, matrices: Matrices, device: torch.device, biases: Biases = NO_BIASES
    ) -> None:
        self.experts, self.intermediate, self.hidden = matrices["up"].shape
        self.names = tuple(matrices)
        self.device = device
        # Storage made in inference mode could not be reloaded outside it.
        with torch.inference_mode(False):
            self.biases = {
                name: torch.empty(bias.shape, dtype=torch.float32, device=device)
                for name, bias in biases.items()
            }
            self._allocate(matrices)
        self.load(matrices, biases)

    def shape(self, name: str) -> torch.Size:
        """The logical shape of `gate`, `up` or `down`."""
        sizes = (self.intermediate, self.hidden)
        return torch.Size((self.experts, *(sizes[::-1] if name == "down" else sizes)))

    @abstractmethod
    def _allocate(self, matrices: Matrices) -> None: ...

    @abstractmethod
    def _store(self, matrices: Matrices) -> None: ...

    def load(self, matrices: Matrices, biases: Biases = NO_BIASES) -> None:
        """Overwrites the values in place, so captured graphs see the new ones."""
        for name, bias in self.biases.items():
            bias.copy_(biases[name].detach())
        self._store(matrices)

    @abstractmethod
    def overwrite(self, name: str, index: int, matrix: Matrix) -> None:
        """One matrix of one expert, in place."""

    @abstractmethod
    def expert(self, index: int) -> Matrices:
        """One expert's matrices, row-major."""

    def row_major(self) -> Matrices:
        """All experts' matrices."""
        experts = [self.expert(index) for index in range(self.experts)]
        return {
            name: from_parts(
                map(torch.stack, zip(*(parts_of(expert[name]) for expert in experts), strict=True))
            )
            for name in self.names
        }


class RowMajorWeights(Weights):
    """As they came."""

    def _allocate(self, matrices: Matrices) -> None:
        self._matrices = {
            name: from_parts(
                torch.empty(t.shape, dtype=t.dtype, device=self.device) for t in parts_of(matrix)
            )
            for name, matrix in matrices.items()
        }

    def _store(self, matrices: Matrices) -> None:
        for name, matrix in self._matrices.items():
            copy_matrix(matrices[name], matrix)

    def overwrite(self, name: str, index: int, matrix: Matrix) -> None:
        """See `Weights`."""
        copy_matrix(matrix, self._matrices[name][index])

    def expert(self, index: int) -> Matrices:
        """See `Weights`."""
        return {name: matrix[index] for name, matrix in self._matrices.items()}

    def row_major(self) -> Matrices:
        """See `Weights`."""
        return self._matrices


class PackedGemm(NamedTuple):
    """What one kernel reads of the matrices in `names`, each `[rows, width]`. All start with L."""

    names: list[str]
    rows: int
    width: int
    data: torch.Tensor
    global_scales: torch.Tensor
    biases: torch.Tensor | None

    @property
    def panels(self) -> int:
        """Per expert."""
        return -(-len(self.names) * self.rows // PANEL_ROWS)


class PackedWeights(Weights):
    """In the layout of one architecture's kernels."""

    def __init__(
        self, matrices: Matrices, device: torch.device, packing: Packing, biases: Biases = NO_BIASES
    ) -> None:
        self.packing, self._is_plain = packing, isinstance(matrices["up"], torch.Tensor)
        super().__init__(matrices, device, biases)

    def _allocate(self, matrices: Matrices) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros((self.experts, *shape), dtype=torch.float32, device=self.device)

        def gemm(names: list[str], rows: int, width: int) -> PackedGemm:
            shape = self.packing.shape(len(names) * rows, width)
            dtype = torch.bfloat16 if self._is_plain else torch.uint8
            data = torch.empty((self.experts, *shape), dtype=dtype, device=self.device)
            gemm = PackedGemm(names, rows, width, data, zeros(len(names)) + 1, None)
            return gemm._replace(biases=zeros(gemm.panels * PANEL_ROWS)) if self.biases else gemm

        inward = [name for name in ("gate", "up") if name in matrices]
        self.fc1 = gemm(inward, self.intermediate, self.hidden)
        self.fc2 = gemm(["down"], self.hidden, self.intermediate)

    def _store(self, matrices: Matrices) -> None:
        """One expert at a time, to need little memory beside the result."""
        for gemm in (self.fc1, self.fc2):
            names, rows, biases = gemm.names, gemm.rows, gemm.biases
            for index in range(self.experts):
                self._store_expert(gemm, index, {name: matrices[name][index] for name in names})
            if biases is not None:
                none = biases.new_zeros(self.experts, rows)
                columns = [self.biases.get(name, none).T for name in names]
                biases[:, : len(names) * rows] = self._interleave(columns).T

    def _store_expert(self, gemm: PackedGemm, index: int, matrices: Matrices) -> None:
        if self._is_plain:
            for name in gemm.names:
                self.overwrite(name, index, matrices[name])
            return
        parts = (parts_of(matrices[name].to(self.device)) for name in gemm.names)
        codes, scales, global_scales = ([t.detach() for t in p] for p in zip(*parts, strict=True))
        scale_bytes = self._interleave([part.view(torch.uint8) for part in scales])
        gemm.data[index] = self.packing.pack(self._interleave(codes), scale_bytes)
        gemm.global_scales[index] = torch.stack(global_scales)

    def overwrite(self, name: str, index: int, matrix: Matrix) -> None:
        """See `Weights`."""
        gemm = self.fc2 if name == "down" else self.fc1
        if isinstance(matrix, NVFP4Tensor):
            self._store_expert(gemm, index, {**self.expert(index), name: matrix})
            return
        runs = gemm.data[index].unflatten(0, (-1, len(gemm.names), self.packing.gate_run))
        place = runs[:, gemm.names.index(name)]
        place.copy_(matrix.detach().unflatten(0, place.shape[:2]))

    def expert(self, index: int) -> Matrices:
        """See `Weights`."""
        matrices: dict[str, Matrix] = {}
        for names, rows, width, data, scales, _ in (self.fc1, self.fc2):
            if self._is_plain:
                matrices |= zip(names, self._deinterleave(data[index], len(names)), strict=True)
                continue
            codes, scale_bytes = (
                self._deinterleave(part, len(names)) for part in self.packing.unpack(data[index])
            )
            for part, name in enumerate(names):
                matrices[name] = NVFP4Tensor(
                    codes[part, :rows, : width // 2],
                    scale_bytes[part, :rows, : width // BLOCK].view(torch.float8_e4m3fn),
                    scales[index, part],
                )
        return matrices

    def _interleave(self, parts: list[torch.Tensor]) -> torch.Tensor:
        runs = [part.unflatten(0, (-1, self.packing.gate_run)) for part in parts]
        return torch.stack(runs, 1).flatten(0, 2)

    def _deinterleave(self, rows: torch.Tensor, parts: int) -> torch.Tensor:
        runs = rows.reshape(-1, parts, self.packing.gate_run, rows.shape[1])
        return runs.transpose(0, 1).flatten(1, 2)
