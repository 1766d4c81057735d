"""The GEMMs beside the routed experts. All of them go through `linear`, which uses torch."""

import torch

from moe_gemm._checks import check_tensor
from moe_gemm.activations import Activation, ReLU2

WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
DenseMatrices = tuple[torch.Tensor | None, torch.Tensor, torch.Tensor]


def _multiply(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return _multiply(x, weight)
    if x.is_cuda and x.dtype == weight.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return torch.mm(x.float(), weight.float().T)


# Opaque to Inductor, some of whose rewrites of `mm` lose its `out_dtype`.
_multiply_op = torch.library.custom_op("moe_gemm::float32_product", _multiply, mutates_args=())


@_multiply_op.register_fake
def _product_like(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T` in float32: rounded logits would tie, and change the choice of experts."""
    product: torch.Tensor = (_multiply_op if torch.compiler.is_compiling() else _multiply)(
        x, weight
    )
    return product


class DenseExpert(torch.nn.Module):
    """An unquantised expert that every token passes through. It returns float32."""

    gate: torch.Tensor | None
    up: torch.Tensor
    down: torch.Tensor

    def __init__(
        self, matrices: DenseMatrices, activation: Activation, hidden: int, device: torch.device
    ) -> None:
        super().__init__()
        gate, up, down = matrices
        if (gate is None) != isinstance(activation, ReLU2):
            wanted = "a tensor" if gate is None else "None"
            raise ValueError(f"shared_experts' gate must be {wanted} with activation {activation}")
        check_tensor("shared_experts' up", up, WEIGHT_DTYPES, device=device)
        if up.ndim != 2 or up.shape[1] != hidden:
            raise ValueError(f"shared_experts' up must be [I, {hidden}], got {list(up.shape)}")
        check_tensor("shared_experts' down", down, WEIGHT_DTYPES, up.shape[::-1], device)
        if gate is not None:
            check_tensor("shared_experts' gate", gate, WEIGHT_DTYPES, up.shape, device)
        self._activation = activation
        for name, matrix in (("gate", gate), ("up", up), ("down", down)):
            self.register_buffer(name, own_copy(matrix))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """`[T, H]` to `[T, H]`."""
        hidden = self._activation(*(linear(x, w) for w in (self.gate, self.up) if w is not None))
        return linear(hidden.to(x.dtype), self.down)


def own_copy(tensor: torch.Tensor | None, dtype: torch.dtype | None = None) -> torch.Tensor | None:
    """A contiguous copy, which can be reloaded in place even if it was made in inference mode."""
    if tensor is None:
        return None
    with torch.inference_mode(False):
        copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach())
