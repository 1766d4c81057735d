"""Runs dense products on whichever backend the tuner chooses. It holds no weights."""

import warnings
from typing import Any

import torch
from torch.compiler import is_compiling

from autotune import Device, bucket
from autotune.keys import buckets_up_to
from moe_gemm.backends.launch import dense_copy, has_aligned_rows, is_dense
from moe_gemm.jit.cache import KernelCache
from moe_gemm.modules import handles
from moe_gemm.ops.linear import LinearProblem, Multiply, Operands
from moe_gemm.ops.moe import dtype_name
from moe_gemm.settings import Settings
from moe_gemm.tuning.dispatcher import Plans, on_device
from moe_gemm.tuning.linear import LinearRunner
from moe_gemm.tuning.planner import Planner


class Product:
    """Of one shape on one device. With `in_float32`, outputs are not rounded to x's dtype."""

    def __init__(
        self,
        shape: tuple[int, int],
        in_float32: bool,
        device: torch.device,
        settings: Settings,
        backend: str,
    ) -> None:
        self._arguments = shape, in_float32, device, settings, backend
        self.shape, self.in_float32, self.device = shape, in_float32, device
        self._planner = Planner(settings, Device.of(device), backend=backend)
        self._cache = KernelCache(settings.cache_dir, self._planner.device.arch)
        self._plans: Plans[Multiply] = Plans(self._planner, self._cache, "max_tokens")
        self._handle = handles.new_handle(self, device)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold loaded code, which a copy must not inherit.
        return Product, self._arguments

    def on(self, device: torch.device) -> "Product":
        """The same for a device."""
        shape, in_float32, own, settings, backend = self._arguments
        return self if device == own else Product(shape, in_float32, device, settings, backend)

    def runner(self, operands: Operands, tokens: int, dtype: torch.dtype) -> LinearRunner:
        """For a call."""
        weights = dtype_name(operands.weight.dtype) if operands.global_scale is None else "nvfp4"
        dtypes = dtype_name(dtype), "float32" if self.in_float32 else dtype_name(dtype)
        problem = LinearProblem(*self.shape, weights, *dtypes, operands.bias is not None)
        planner = self._planner
        return LinearRunner(
            problem, planner.device, tokens, planner.tuner, self._cache, planner.backend
        )

    def explain(self, operands: Operands, tokens: int, dtype: torch.dtype) -> dict[str, Any]:
        """See `Planner.explain_one`."""
        return self._planner.explain_one(self.runner(operands, tokens, dtype))

    def warmup(self, operands: Operands, max_tokens: int, dtype: torch.dtype) -> None:
        """Compiles for every bucket at once, tunes if tuning is on, and launches each kernel."""
        counts = buckets_up_to(max_tokens)
        x = torch.zeros((1, self.shape[1]), dtype=dtype, device=self.device)
        with on_device(self.device):
            self._plans.load(self.runner(operands, tokens, dtype) for tokens in counts)
            for tokens in counts:
                self._multiply(operands, tokens, dtype)
            # Tuning has outdated the earlier plans, and the driver loads code at its first launch.
            for tokens in counts:
                self._multiply(operands, tokens, dtype)(x, operands)

    def __call__(self, x: torch.Tensor, operands: Operands) -> torch.Tensor:
        """From `[T, k]` to `[T, n]`, with no gradient."""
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
        if not tokens:
            return _new_output(None, x, *operands, self.shape[0], self.in_float32)
        if not has_aligned_rows(x):
            x = dense_copy(x)
        weight, scale, bias = operands
        if not (is_dense(weight) and (bias is None or is_dense(bias))):
            operands = Operands(
                dense_copy(weight), scale, None if bias is None else dense_copy(bias)
            )
        return self._multiply(operands, tokens, x.dtype)(x, operands)

    def _multiply(self, operands: Operands, tokens: int, dtype: torch.dtype) -> Multiply:
        key = bucket(tokens), dtype, operands.weight.dtype, operands.bias is None
        if multiply := self._plans.get(key):
            return multiply
        runner = self.runner(operands, tokens, dtype)
        if (
            runner.problem.weights == "nvfp4"
            and dtype == torch.float32
            and self.device.type != "cpu"
        ):
            warnings.warn(
                "Linear falls back to the torch backend, which dequantises the weight at every "
                "call: the kernels take x in bfloat16 or float16, not float32",
                stacklevel=2,
            )
        return self._plans.make(key, runner, runner.bind)


@torch.library.custom_op("moe_gemm::linear", mutates_args=())
def linear_op(
    handle: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    global_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    out_features: int,
    in_float32: bool,
) -> torch.Tensor:
    """What compiled and exported graphs call."""
    product: Product = handles.owner_of(handle, "Linear")
    return product.run(x, Operands(weight, global_scale, bias))


def _new_output(handle: object, x: torch.Tensor, *others: Any) -> torch.Tensor:
    *_, out_features, in_float32 = others
    return x.new_empty((x.shape[0], out_features), dtype=torch.float32 if in_float32 else x.dtype)


linear_op.register_fake(_new_output)
