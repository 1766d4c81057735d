"""Runs dense products on whichever backend the tuner chooses. It holds no weights."""

from typing import Any

import torch
from torch.compiler import is_compiling

from autotune import Device, bucket
from autotune.keys import buckets_up_to
from moe_gemm.backends.launch import dense_copy, has_aligned_rows, is_dense
from moe_gemm.backends.registry import auto_precision
from moe_gemm.backends.torch.linear import TorchLinear
from moe_gemm.formats.registry import FORMATS
from moe_gemm.modules import handles, moves
from moe_gemm.modules.limits import check_room_to_tune
from moe_gemm.ops.linear import LinearProblem, Multiply, Operands
from moe_gemm.ops.moe import dtype_name
from moe_gemm.settings import Settings
from moe_gemm.tuning.dispatcher import Dispatcher
from moe_gemm.tuning.linear import LinearRunner
from moe_gemm.verify.first_use import known_faults


class Product:
    """The product of one shape on one device.

    Args:
        shape: N and K.
        quantized: The name of the weights' format, or None for plain ones.
        in_float32: Whether outputs stay in float32, or are rounded to x's dtype.
        device: Where it runs.
        settings: As the module read them.
        backend: The only one that may run, or `auto`.
        precision: That of quantised weights. What `auto` stands for depends on the device.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        quantized: str | None,
        in_float32: bool,
        device: torch.device,
        settings: Settings,
        backend: str,
        precision: str = "auto",
    ) -> None:
        self._arguments = shape, quantized, in_float32, device, settings, backend, precision
        self.shape, self.quantized, self.in_float32 = shape, quantized, in_float32
        self.device = device
        self.precision, self._needs_bfloat16 = "", False
        if quantized:
            weights, arch = FORMATS[quantized], Device.of(device).arch
            usual = auto_precision(weights, arch, has_input_scales=False)
            self.precision = usual if precision == "auto" else precision
            self._needs_bfloat16 = weights.needs_bfloat16
        call = *shape, quantized or "bfloat16", "bfloat16", in_float32
        sample = LinearProblem.of(*call, precision=self.precision)
        backend = moves.backend_on(device, backend)
        faults = known_faults(sample, device, settings, backend)
        self._dispatcher: Dispatcher[Multiply] = Dispatcher(
            "Linear", "max_tokens", settings, device, backend, faults
        )
        self._handle = handles.new_handle(self, device)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold loaded code, which a copy must not inherit.
        return _beside, (self._handle, self._arguments)

    def on(self, device: torch.device) -> "Product":
        """The same product on a device."""
        if device == self.device:
            return self
        return Product(*self._arguments[:3], device, *self._arguments[4:])

    def runner(self, operands: Operands, tokens: int, dtype: torch.dtype) -> LinearRunner:
        """The runner of a call."""
        weights = self.quantized or dtype_name(operands.weight.dtype)
        call = *self.shape, weights, dtype_name(dtype), self.in_float32
        problem = LinearProblem.of(
            *call, biased=operands.bias is not None, precision=self.precision
        )
        return self._dispatcher.linear_runner(problem, tokens)

    def check_backend(self, operands: Operands, dtype: torch.dtype) -> None:
        """Raises if the wanted backend cannot run, and warns of one that has to dequantise."""
        runner, dispatcher = self.runner(operands, 1, dtype), self._dispatcher
        reasons = {t.backend: runner.rejection(t) for t in reversed(runner.candidates())}
        if not runner.eligible:
            raise dispatcher.refusal(reasons.get(dispatcher.backend, "it has no dense product"))
        if self.quantized and runner.default() == TorchLinear():
            why = "; ".join(f"{name}: {reason}" for name, reason in reasons.items() if reason)
            dispatcher.announce_fallback(
                f"the torch backend, which dequantises the weight at every call: {why}"
            )

    def explain(self, operands: Operands, tokens: int, dtype: torch.dtype) -> dict[str, Any]:
        """What a call would run, and why."""
        return self._dispatcher.explain_one(self.runner(operands, tokens, dtype))

    def warmup(self, operands: Operands, max_tokens: int, dtype: torch.dtype) -> None:
        """Prepares every bucket up to `max_tokens`."""
        if self.device.type == "meta":
            return
        check_room_to_tune(max_tokens, sum(self.shape) * dtype.itemsize, self.device)
        x = self._as_taken(torch.zeros((1, self.shape[1]), dtype=dtype, device=self.device))
        self._dispatcher.warm_up(
            buckets_up_to(max_tokens),
            lambda tokens: self.runner(operands, tokens, dtype),
            lambda tokens: self._multiply(operands, tokens, dtype),
            lambda multiply: multiply(x, operands),
        )

    def __call__(self, x: torch.Tensor, operands: Operands) -> torch.Tensor:
        """Multiplies x `[T, k]`, and returns `[T, n]` with no gradient."""
        if is_compiling():
            shape = self.shape[0], self.in_float32
            out: torch.Tensor = linear_op(self._handle, x.detach(), *operands, *shape)
            return out
        return self.run(x.detach() if x.requires_grad else x, operands)

    def run(self, x: torch.Tensor, operands: Operands) -> torch.Tensor:
        """An eager call. Tensors that the kernels cannot take as they are get copied."""
        index, tokens = self.device.index, x.shape[0]
        if index is not None and torch.cuda.current_device() != index:
            with torch.cuda.device(index):
                return self.run(x, operands)
        if not tokens or x.is_meta:
            return _new_output(None, x, *operands, self.shape[0], self.in_float32)
        dtype, x = x.dtype, self._as_taken(x)
        weight, scale, bias = operands
        if not (is_dense(weight) and (bias is None or is_dense(bias))):
            operands = Operands(
                dense_copy(weight), scale, None if bias is None else dense_copy(bias)
            )
        return self._multiply(operands, tokens, dtype)(x, operands)

    def _as_taken(self, x: torch.Tensor) -> torch.Tensor:
        if self._needs_bfloat16 and x.dtype == torch.float16:
            return x.new_empty(x.shape, dtype=torch.bfloat16).copy_(x)
        return x if has_aligned_rows(x) else dense_copy(x)

    def _multiply(self, operands: Operands, tokens: int, dtype: torch.dtype) -> Multiply:
        key = bucket(tokens), dtype, operands.weight.dtype, operands.bias is None
        if multiply := self._dispatcher.get(key):
            return multiply
        runner = self.runner(operands, tokens, dtype)
        if self.quantized and dtype == torch.float32 and self._dispatcher.backend == "auto":
            self.check_backend(operands, dtype)
        return self._dispatcher.make(key, runner, runner.bind)


def _beside(tensor: torch.Tensor, arguments: tuple[Any, ...]) -> Product:
    """`torch.load` maps a tensor to another device, but not the name of a device."""
    shape, quantized, in_float32, _, *options = arguments
    return Product(shape, quantized, in_float32, tensor.device, *options)


@torch.library.custom_op("moe_gemm::linear", mutates_args=())
def linear_op(
    handle: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: torch.Tensor | None,
    bias: torch.Tensor | None,
    out_features: int,
    in_float32: bool,
) -> torch.Tensor:
    """What compiled and exported graphs call."""
    product: Product = handles.owner_of(handle, "Linear")
    return product.run(x, Operands(weight, scales, bias))


def _new_output(handle: object, x: torch.Tensor, *others: Any) -> torch.Tensor:
    *_, out_features, in_float32 = others
    return x.new_empty((x.shape[0], out_features), dtype=torch.float32 if in_float32 else x.dtype)


linear_op.register_fake(_new_output)
