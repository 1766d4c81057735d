"""What every weight format provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Self, TypeVar, cast

import torch

from moe_gemm._checks import FLOAT_DTYPES, check_tensor

Allocator = Callable[..., torch.Tensor]
"""A function that is called like `torch.empty(shape, dtype=...)`."""


class QuantizedTensor(ABC):
    """Matrices `[..., N, K]`, as a frozen dataclass of tensors that share the leading axes."""

    codes: torch.Tensor

    @property
    @abstractmethod
    def shape(self) -> torch.Size:
        """The logical shape, `[..., N, K]`."""

    @abstractmethod
    def dequantize(self) -> torch.Tensor:
        """The values, in float32."""

    @property
    def device(self) -> torch.device:
        """Where all its tensors are."""
        return self.codes.device

    def __getitem__(self, index: int | slice | None) -> Self:
        """Selects matrices along the first dimension."""
        if len(self.shape) == 2 and index is not None:
            raise IndexError(f"a single {type(self).__name__} matrix cannot be indexed")
        return type(self)(*(part[index] for part in parts_of(self)))

    def to(self, device: torch.device | str) -> Self:
        """The same values on a device."""
        device = torch.device(device)
        return type(self)(*(part.to(device) for part in parts_of(self)))

    def __reduce__(self) -> tuple[object, ...]:
        # torch pickles a float8 tensor, but only `torch.load` can read it back.
        parts = [(p.view(torch.uint8) if p.itemsize == 1 else p, p.dtype) for p in parts_of(self)]
        return _from_views, (type(self), parts)


def _from_views(
    kind: Callable[..., QuantizedTensor], parts: list[tuple[torch.Tensor, torch.dtype]]
) -> QuantizedTensor:
    return kind(*(part.view(dtype) for part, dtype in parts))


Matrix = QuantizedTensor | torch.Tensor
Q = TypeVar("Q", bound=QuantizedTensor)
Matrices = Mapping[str, Matrix]
"""`up`, `down` and, if the experts are gated, `gate`."""
Biases = Mapping[str, torch.Tensor]
"""`[L, N]` for any of the matrices."""


def parts_of(matrix: Matrix) -> tuple[torch.Tensor, ...]:
    """The tensors that a matrix consists of."""
    if isinstance(matrix, torch.Tensor):
        return (matrix,)
    return tuple(part for part in vars(matrix).values() if part is not None)


def copy_matrix(source: Matrix, target: Matrix) -> None:
    """Copies between two matrices of one format and shape."""
    for values, place in zip(parts_of(source), parts_of(target), strict=True):
        place.copy_(values.detach())


def zeros_without_memory(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> torch.Tensor:
    """An `Allocator` for matrices that are only to be copied."""
    return torch.zeros((), dtype=dtype, device=device).expand(shape)


def values_of(matrix: Matrix) -> torch.Tensor:
    """The values of a matrix, in float32."""
    return matrix.float() if isinstance(matrix, torch.Tensor) else matrix.dequantize()


def random_bytes(
    low: int, high: int, shape: tuple[int, ...], generator: torch.Generator
) -> torch.Tensor:
    """Bytes from `low` up to, but not including, `high`, on the generator's device."""
    device = generator.device
    return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8, device=device)


def check_quantizable(tensor: torch.Tensor, block: int) -> torch.Tensor:
    """Checks a quantiser's argument, and returns each matrix's largest magnitude."""
    check_tensor("tensor", tensor, FLOAT_DTYPES)
    if tensor.ndim < 2 or tensor.shape[-1] % block or tensor.numel() == 0:
        multiple = f", with K a multiple of {block}" if block > 1 else ""
        raise ValueError(
            f"tensor must be [..., N, K], not empty{multiple}, got shape {list(tensor.shape)}"
        )
    tensor = tensor.detach()
    largest = torch.maximum(tensor.amax((-2, -1)), -tensor.amin((-2, -1))).float()
    if not largest.is_meta and not largest.isfinite().all():
        raise ValueError("tensor must be finite in float32, got NaN or infinity")
    return largest


def check_elements(name: str, tensor: torch.Tensor, is_sound: torch.Tensor, rule: str) -> None:
    """Raises `ValueError` with the first element that breaks a rule. It waits for the device."""
    if not is_sound.all():
        index = (~is_sound).nonzero()[0].tolist()
        raise ValueError(f"{name} must be {rule}, got {tensor[tuple(index)].item()} at {index}")


class WeightFormat(ABC):
    """One way to store weights. `formats.registry` lists them."""

    name: str
    """The name in tuning keys and in the `--weights` flag."""
    title: str
    """The name in messages."""
    holder: str
    """What a caller passes, for messages: 'an NVFP4Tensor'."""
    part_names: tuple[str, ...]
    """The names of a matrix's tensors in a `state_dict`."""
    optional_parts: tuple[str, ...] = ()
    """The further tensors of a related format. A state that has one is not of this format."""
    bytes_per_weight: float
    """The size of a weight, with its share of the scales."""
    precisions: tuple[str, ...]
    """The precisions in which it can be multiplied."""
    auto_precisions: tuple[str, ...]
    """`auto` is the first of these that the device is made for, or else the last."""
    size_multiple: int = 16
    """A layer's H and I are multiples of this."""
    shard_multiple: int = 16
    """Tensor parallelism cuts I at multiples of this, so that no scale spans two ranks."""
    needs_bfloat16: bool = False
    """Whether its values exceed float16's range, so that a float16 x is rounded to bfloat16."""
    decodes_exactly: bool = True
    """Whether kernels on 16-bit activations multiply by its very values, and not rounded ones."""
    is_variant: bool = False
    """Whether a command that goes through the formats leaves this one out unless it is named."""

    @abstractmethod
    def holds(self, matrix: object) -> bool:
        """Whether something is a matrix in this format."""

    @abstractmethod
    def from_parts(self, parts: Iterable[torch.Tensor]) -> Matrix:
        """The inverse of `parts_of`."""

    @abstractmethod
    def blank(self, shape: tuple[int, ...], allocate: Allocator) -> Matrix:
        """Matrices of a logical shape, on storage from `allocate`."""

    @abstractmethod
    def quantize(self, tensor: torch.Tensor) -> Matrix:
        """Rounds `[..., N, K]` to this format."""

    def _quantize_each(self, tensor: torch.Tensor, quantize: Callable[[torch.Tensor], Q]) -> Q:
        """Rounds one matrix at a time: the float32 temporaries of all experts would not fit."""
        matrices = tensor.detach().reshape(-1, *tensor.shape[-2:])
        stack = self.blank(matrices.shape, matrices.new_empty)
        for index, matrix in enumerate(matrices):
            copy_matrix(quantize(matrix), stack[index])
        parts = (part.view(*tensor.shape[:-2], *part.shape[1:]) for part in parts_of(stack))
        return cast("Q", self.from_parts(parts))

    def keys_in(self, state: Container[str], prefix: str) -> list[str]:
        """The keys of a matrix's tensors, with those optional ones that a state has."""
        further = [prefix + part for part in self.optional_parts if prefix + part in state]
        return [*(prefix + part for part in self.part_names), *further]

    def finer(self) -> list["WeightFormat"]:
        """The formats with smaller groups that hold this one's values exactly, largest first."""
        return []

    def validate(self, name: str, matrix: Matrix) -> None:  # noqa: B027
        """Raises `ValueError` for values that no quantiser writes. It may wait for the device."""

    def check_precision(self, name: str, matrix: Matrix, precision: str) -> None:  # noqa: B027
        """Raises `ValueError` if a precision would drop weights of `[L, N, K]` that matter."""

    def multiplied(self, matrix: Matrix, precision: str) -> torch.Tensor:
        """The values that a precision multiplies by, in float32."""
        return values_of(matrix)

    def random(self, shape: tuple[int, int, int], generator: torch.Generator) -> Matrix:
        """`[L, N, K]` on the generator's device, under which a product keeps its input's size."""
        device = generator.device
        matrices = self.blank(
            shape, lambda size, dtype: torch.empty(size, dtype=dtype, device=device)
        )
        values = torch.empty(shape[1:], dtype=torch.float32, device=device)
        for index in range(shape[0]):
            values.normal_(0, shape[2] ** -0.5, generator=generator)
            copy_matrix(self.quantize(values), matrices[index])
        return matrices

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WeightFormat) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)
