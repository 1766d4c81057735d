"""The dense layer."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from typing_extensions import override

from moe_gemm._checks import check_choice, check_tensor
from moe_gemm.backends import registry
from moe_gemm.formats.base import Matrix, WeightFormat, parts_of
from moe_gemm.formats.registry import format_of
from moe_gemm.modules import arguments, moves
from moe_gemm.modules.limits import check_tokens
from moe_gemm.modules.product import Product
from moe_gemm.modules.whole_loads import LoadsWhole
from moe_gemm.ops.linear import (
    DENSE_PACKINGS,
    Operands,
    dense_precisions,
    pack_operands,
    unpack_operands,
)
from moe_gemm.settings import read_settings

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def own_copy(tensor: torch.Tensor | None, dtype: torch.dtype | None = None) -> torch.Tensor | None:
    """A contiguous copy, which can be reloaded in place even if it was made in inference mode."""
    if tensor is None:
        return None
    with torch.inference_mode(False):
        copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach())


def register_buffers(module: torch.nn.Module, buffers: dict[str, torch.Tensor | None]) -> None:
    """Private ones stay out of the state. `torch.export` fails if a None precedes a tensor."""
    for name in sorted(buffers, key=lambda name: buffers[name] is None):
        module.register_buffer(name, buffers[name], persistent=not name.startswith("_"))


def _check_weight(weight: object) -> WeightFormat | None:
    """Returns the format of a quantised weight."""
    if not isinstance(weight, Matrix):
        raise TypeError(f"weight must be a tensor or a quantised one, got {type(weight).__name__}")
    if len(weight.shape) != 2 or 0 in weight.shape:
        raise ValueError(f"weight must be [N, K] and not empty, got {list(weight.shape)}")
    if isinstance(weight, torch.Tensor):
        check_tensor("weight", weight, DTYPES)
        return None
    weights = format_of("weight", weight)
    check_choice("weight's format", weights.name, list(DENSE_PACKINGS))
    arguments.check_matrix("weight", weight, weights)
    return weights


class Linear(LoadsWhole):
    """`x @ weight.T + bias`, on the backend that tuning found fastest for x's size. Inference only.

    Args:
        weight: `[N, K]`, a tensor or a quantised one. The module keeps a copy, on its device.
        bias: `[N]`. It is kept in a plain weight's dtype, or else in float32.
        out_dtype: `torch.float32`, or None for x's dtype.
        backend: `cutedsl`, `triton` or `torch`; or `auto`, under which they compete.
        precision: For FP8 weights `w8a8`, `w8a16`, or `auto` as in `FusedMoE`. With 4-bit weights
            it is `w4a16`, and with FP12 `w12a16`.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None
    _packed: torch.Tensor | None
    _scales: torch.Tensor | None

    def __init__(
        self,
        weight: Matrix,
        bias: torch.Tensor | None = None,
        *,
        out_dtype: torch.dtype | None = None,
        backend: str = "auto",
        precision: str = "auto",
    ) -> None:
        super().__init__()
        self._format = _check_weight(weight)
        check_choice("out_dtype", out_dtype, (None, torch.float32))
        check_choice("backend", backend, registry.CHOICES)
        check_choice("precision", precision, ("auto", *dense_precisions(self._format)))
        if bias is not None:
            check_tensor("bias", bias, DTYPES, weight.shape[:1], weight.device)
        self.out_features, self.in_features = n, k = weight.shape
        if self._format:
            packed, scales, _ = pack_operands(self._format.name, weight)
            buffers, dtype = (
                {"_packed": own_copy(packed), "_scales": own_copy(scales)},
                torch.float32,
            )
        else:
            assert isinstance(weight, torch.Tensor)
            buffers, dtype = {"_packed": None, "_scales": None}, weight.dtype
            self.register_buffer("weight", own_copy(weight))
        register_buffers(self, buffers | {"bias": own_copy(bias, dtype)})
        options = out_dtype is not None, weight.device, read_settings(), backend, precision
        quantized = self._format.name if self._format else None
        self._product = self._checked(Product((n, k), quantized, *options))

    def _checked(self, product: Product) -> Product:
        product.check_backend(
            self._operands(), torch.bfloat16 if self._format else self.weight.dtype
        )
        return product

    def _operands(self) -> Operands:
        # Straight from the dictionary: a module's attribute lookup is slow.
        buffers: dict[str, Any] = self._buffers
        weight = buffers["weight"] if buffers["_packed"] is None else buffers["_packed"]
        return Operands(weight, buffers["_scales"], buffers["bias"])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Multiplies x `[..., K]`, and returns `[..., N]`."""
        product = self._product
        check_tensor("x", x, DTYPES, device=product.device)
        if x.ndim == 0 or x.shape[-1] != self.in_features:
            raise ValueError(f"x must have shape [..., {self.in_features}], got {list(x.shape)}")
        if x.ndim == 2:
            return product(x, self._operands())
        out = product(x.reshape(-1, self.in_features), self._operands())
        return out.view(*x.shape[:-1], self.out_features)

    def warmup(self, max_tokens: int, dtype: torch.dtype = torch.bfloat16) -> None:
        """Compiles and loads all that calls of up to `max_tokens` need.

        Inside `autotune.tuning()` it also tunes every bucket.
        """
        check_choice("dtype", dtype, DTYPES)
        if max_tokens := check_tokens("max_tokens", max_tokens, 0):
            self._product.warmup(self._operands(), max_tokens, dtype)

    def explain(self, tokens: int, dtype: torch.dtype = torch.bfloat16) -> dict[str, Any]:
        """What a call would run and why, like one part of `FusedMoE.explain`."""
        check_choice("dtype", dtype, DTYPES)
        return self._product.explain(self._operands(), check_tokens("tokens", tokens, 1), dtype)

    @override
    def extra_repr(self) -> str:
        kind = self._format.name if self._format else self.weight.dtype
        if len(dense_precisions(self._format)) > 1:
            kind = f"{kind} as {self._product.precision}"
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, weight={kind}, "
            f"bias={self.bias is not None}"
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        device = moves.destination(fn, self._product.device)
        if device != self._product.device:
            self._product = self._checked(self._product.on(device))
        change = fn if self._packed is None else lambda tensor: moves.moved(tensor, device)
        super()._apply(change, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self._format:
            matrix = unpack_operands(self._format.name, self._operands(), *self._product.shape)
            keys = [f"{prefix}weight.{part}" for part in self._format.part_names]
            destination.update(zip(keys, parts_of(matrix), strict=True))
        super()._save_to_state_dict(destination, prefix, keep_vars)

    @override
    def _required_keys(self, prefix: str) -> list[str]:
        parts = self._format.part_names if self._format else ()
        return [*(f"{prefix}weight.{part}" for part in parts), *super()._required_keys(prefix)]

    @override
    def _optional_keys(self, given: Mapping[str, Any], prefix: str) -> list[str]:
        return self._format.keys_in(given, f"{prefix}weight.") if self._format else []

    @override
    def _check_state(self, given: Mapping[str, Any], prefix: str, assign: bool) -> None:
        super()._check_state(given, prefix, assign)
        self._read_quantized(given, prefix, assign)

    def _read_quantized(self, given: Any, prefix: str, assign: bool) -> Matrix | None:
        """Returns a state's quantised weight, or None if it has no part of one."""
        weights, keys = self._format, self._optional_keys(given, prefix)
        if weights is None or not any(key in given for key in keys):
            return None
        try:
            matrix = weights.from_parts(map(given.get, keys))
            if not weights.holds(matrix):
                title = format_of("weight", matrix).title
                raise TypeError(f"expected {weights.title}, got {title}")
            arguments.check_matrix("weight", matrix, weights)
            if matrix.shape != self._product.shape:
                raise ValueError(f"expected shape {self._product.shape}, got {tuple(matrix.shape)}")
            if matrix.device.type != "meta":
                DENSE_PACKINGS[weights.name].validate("weight", matrix[None])
        except (TypeError, ValueError) as error:
            raise ValueError(f"{prefix}weight: {error}") from error
        moves.check_values(keys[0], matrix.device, self._product.device, assign)
        return matrix

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        metadata, _, missing_keys, _, _ = others
        if self._format:
            keys = self._optional_keys(state_dict, prefix)
            missing_keys += [key for key in keys if key not in state_dict]
            with self._refusing():
                assign = moves.is_assigning(metadata)
                super()._check_state(state_dict, prefix, assign)
                if (matrix := self._read_quantized(state_dict, prefix, assign)) is not None:
                    self._load_quantized(self._format, matrix, keys[0], metadata)
            state_dict = {key: value for key, value in state_dict.items() if key not in keys}
        super()._load_from_state_dict(state_dict, prefix, *others)
        # With `assign=True` the buffers are the caller's, and the kernels read the bias by address.
        weight = self._operands().weight
        if self.bias is not None:
            dtype = weight.dtype if self._packed is None else torch.float32
            self.bias = moves.moved(self.bias, weight.device).to(dtype)
        self._product = self._product.on(weight.device)

    def _load_quantized(
        self, weights: WeightFormat, matrix: Matrix, key: str, metadata: Any
    ) -> None:
        """Loads in place unless the module moves, so that captured graphs see the new values."""
        assert self._packed is not None and self._scales is not None
        device = moves.after_loading(key, matrix.device, self._packed.device, metadata)
        self._apply(lambda tensor: moves.moved(tensor, device))
        packed, scales, _ = pack_operands(weights.name, matrix.to(device))
        assert scales is not None
        self._packed.copy_(packed)
        self._scales.copy_(scales)
