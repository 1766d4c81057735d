"""The shared experts."""

import torch

from moe_gemm._checks import check_tensor
from moe_gemm.formats.base import Matrix, QuantizedTensor
from moe_gemm.modules.linear import DTYPES, Linear
from moe_gemm.ops.activations import Activation

DenseMatrices = tuple[Matrix | None, Matrix, Matrix]


def _linear(name: str, matrix: Matrix, shape: tuple[int, int], device: torch.device) -> Linear:
    if not isinstance(matrix, QuantizedTensor):
        check_tensor(f"shared_experts' {name}", matrix, DTYPES)
    if (matrix.shape, matrix.device) != (shape, device):
        raise ValueError(
            f"shared_experts' {name} must have shape {list(shape)} on {device}, "
            f"got {list(matrix.shape)} on {matrix.device}"
        )
    return Linear(matrix)


class DenseExpert(torch.nn.Module):
    """An expert that every token passes through."""

    def __init__(
        self, matrices: DenseMatrices, activation: Activation, hidden: int, device: torch.device
    ) -> None:
        super().__init__()
        gate, up, down = matrices
        if (gate is None) == activation.gated:
            wanted = "a tensor" if gate is None else "None"
            raise ValueError(f"shared_experts' gate must be {wanted} with activation {activation}")
        width = next(iter(getattr(up, "shape", ())), 0)
        self._activation = activation
        self.up = _linear("up", up, (width, hidden), device)
        self.gate = None if gate is None else _linear("gate", gate, (width, hidden), device)
        self.down = _linear("down", down, (hidden, width), device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[T, H]` to `[T, H]`."""
        sums = (part(x).float() for part in (self.gate, self.up) if part is not None)
        out: torch.Tensor = self.down(self._activation(*sums).to(x.dtype))
        return out
