"""The shared experts."""

from functools import partial

import torch

from moe_gemm._checks import check_tensor
from moe_gemm.formats.base import Matrix, QuantizedTensor
from moe_gemm.formats.registry import format_of
from moe_gemm.modules.branches import side_by_side
from moe_gemm.modules.linear import DTYPES, Linear
from moe_gemm.modules.whole_loads import LoadsWhole
from moe_gemm.ops.activations import Activation
from moe_gemm.ops.linear import dense_precisions

DenseMatrices = tuple[Matrix | None, Matrix, Matrix]


def _linear(
    name: str, matrix: Matrix, shape: tuple[int, int], device: torch.device, precision: str
) -> Linear:
    weights = None
    if isinstance(matrix, QuantizedTensor):
        weights = format_of(f"shared_experts' {name}", matrix)
    else:
        check_tensor(f"shared_experts' {name}", matrix, DTYPES)
    if (matrix.shape, matrix.device) != (shape, device):
        raise ValueError(
            f"shared_experts' {name} must have shape {list(shape)} on {device}, "
            f"got {list(matrix.shape)} on {matrix.device}"
        )
    return Linear(matrix, precision=precision if precision in dense_precisions(weights) else "auto")


class DenseExpert(LoadsWhole):
    """An expert that every token passes through. `precision` holds where a matrix has it."""

    def __init__(
        self,
        matrices: DenseMatrices,
        activation: Activation,
        hidden: int,
        device: torch.device,
        precision: str,
    ) -> None:
        super().__init__()
        gate, up, down = matrices
        if (gate is None) == activation.gated:
            wanted = "a tensor" if gate is None else "None"
            raise ValueError(f"shared_experts' gate must be {wanted} with activation {activation}")
        width = next(iter(getattr(up, "shape", ())), 0)
        self._activation = activation
        linear = partial(_linear, device=device, precision=precision)
        self.up = linear("up", up, (width, hidden))
        self.gate = None if gate is None else linear("gate", gate, (width, hidden))
        self.down = linear("down", down, (hidden, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Returns the expert's output for x. Both are `[T, H]`."""
        gate, up = self.gate, self.up
        sums: tuple[torch.Tensor, ...]
        if gate is None:
            sums = (up(x).float(),)
        else:
            sums = side_by_side(lambda: gate(x).float(), lambda: up(x).float(), x)
        out: torch.Tensor = self.down(self._activation(*sums).to(x.dtype))
        return out
