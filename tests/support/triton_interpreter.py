"""Runs the Triton kernels on the CPU, behind the interface of the loaded ones.

Triton's interpreter lacks bfloat16 arithmetic, exact FP8 casts and inline PTX, which are added
here. Every access must fall inside a tensor that the test has named.
"""

import importlib
import re
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from moe_gemm.backends.triton import kernels
from moe_gemm.backends.triton.kernels.arguments import Long, Pointer
from moe_gemm.backends.triton.kernels.specs import DeviceModule, TritonSpec

SCALARS = {int: (tl.int32, np.int32), Long: (tl.int64, np.int64), float: (tl.float32, np.float32)}
DEVICE_MODULES = [
    path.stem
    for path in sorted(TritonSpec.toolchain.shared_source.glob("*.py"))
    if "@triton.jit" in path.read_text()
]
# How many cache hints follow the first three arguments depends on Triton's version.
LOAD_HINTS, STORE_HINTS = (
    [None] * (method.__code__.co_argcount - 4)
    for method in (InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store)
)


def widen(bits, dtype):
    if dtype == tl.float8e4nv:
        return torch.from_numpy(np.array(bits, np.uint8)).view(torch.float8_e4m3fn).float().numpy()
    if dtype == tl.bfloat16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return bits.view(np.float16).astype(np.float32) if dtype == tl.float16 else bits


def narrow(values, dtype):
    if dtype == tl.float16:
        return values.astype(np.float16)
    if dtype == tl.float8e4nv:
        clipped = torch.from_numpy(np.array(values, np.float32)).clamp(-448, 448)
        return clipped.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    rounded = torch.from_numpy(np.array(values, np.float32)).bfloat16()
    return rounded.view(torch.uint16).numpy()


def on_words(text, words):
    """A byte permutation, or a fused multiply-add of pairs of bfloat16."""
    words = np.stack(np.broadcast_arrays(*words), -1).astype(np.uint32)
    if selector := re.fullmatch(r"prmt.b32 \$0, \$1, \$2, 0x([0-7]{4});", text):
        parts = words.view(np.uint8)[..., [int(digit) for digit in reversed(selector[1])]]
    else:
        assert text == "fma.rn.bf16x2 $0, $1, $2, $3;"
        a, b, c = np.split(widen(words.view(np.uint16), tl.bfloat16).astype(np.float64), 3, -1)
        parts = narrow(a * b + c, tl.bfloat16)
    return np.ascontiguousarray(parts).view(np.uint32)[..., 0]


class Builder(InterpreterBuilder):
    spans = ()

    def check(self, pointers, mask):
        """Returns the mask as booleans, which the interpreter does not always keep it in."""
        mask = TensorHandle(np.broadcast_to(mask.data, pointers.data.shape).astype(bool), tl.int1)
        used = pointers.data[mask.data]
        if used.size:
            low, high = int(used.min()), int(used.max())
            assert any(start <= low and high < end for start, end in self.spans), "out of bounds"
        return mask

    def create_masked_load(self, pointers, mask, *rest):
        return super().create_masked_load(pointers, self.check(pointers, mask), *rest)

    def create_masked_store(self, pointers, value, mask, *rest):
        return super().create_masked_store(pointers, value, self.check(pointers, mask), *rest)

    def get_bf16(self, value):
        return TensorHandle(narrow([value], tl.bfloat16), tl.bfloat16)

    def cast_impl(self, source, dtype):
        if not {tl.bfloat16, tl.float8e4nv} & {source.dtype.scalar, dtype.scalar}:
            return super().cast_impl(source, dtype)
        values = widen(source.data, source.dtype.scalar)
        is_wide = dtype.scalar == tl.float32
        return TensorHandle(values if is_wide else narrow(values, dtype.scalar), dtype.scalar)

    def create_fp_to_fp(self, source, dtype, rounding):
        return self.cast_impl(source, dtype)

    def create_dot(self, a, b, sums, *_):
        product = widen(a.data, a.dtype.scalar) @ widen(b.data, b.dtype.scalar)
        return TensorHandle(product + sums.data, tl.float32)

    def create_atomic_rmw(self, operation, pointers, value, mask, *_):
        assert operation.name == "FADD"
        dtype = value.dtype.scalar
        # One row at a time, since a tile may hold a token twice.
        for column in np.flatnonzero(mask.data.any(0)):
            at, added, wanted = (
                TensorHandle(np.ascontiguousarray(part.data[:, column]), part.dtype)
                for part in (pointers, value, mask)
            )
            old = self.create_masked_load(at, wanted, None, *LOAD_HINTS)
            total = narrow(widen(old.data, dtype) + widen(added.data, dtype), dtype)
            self.create_masked_store(at, TensorHandle(total, dtype), wanted, *STORE_HINTS)
        return value

    def create_inline_asm(self, text, _, operands, *rest):
        if text == "mov.b32 $0, $1;":
            return mock.Mock(get_result=lambda _: operands[0])
        if text.startswith(("fma", "prmt")):
            result = TensorHandle(on_words(text, [word.data for word in operands]), tl.uint32)
            return mock.Mock(get_result=lambda _: result)
        half, kind = re.search(
            r"scale, \{(\w+), \1\}; \S+\.(b?f16)x2 \$0, \$1, scale", text
        ).groups()
        dtype = tl.bfloat16 if kind == "bf16" else tl.float16
        codes, scales = (
            widen(np.ascontiguousarray(word.data)[..., None].view(np.uint16), dtype)
            for word in operands
        )
        pairs = narrow(codes * scales[..., ["low", "high"].index(half), None], dtype)
        result = TensorHandle(pairs.view(np.uint32)[..., 0], tl.uint32)
        return mock.Mock(get_result=lambda _: result)


BUILDER = Builder()


def interpreted_modules():
    """Copies of the device modules, so that other tests still find the ones that compile."""
    names = [f"moe_gemm.backends.triton.kernels.{name}" for name in DEVICE_MODULES]
    with mock.patch.object(triton, "jit", interpreter.InterpretedFunction):
        originals = {name: sys.modules.pop(name) for name in names if name in sys.modules}
        # An import also binds a module in its package, where `from ... import` finds it.
        with mock.patch.dict(vars(kernels)):
            for name in DEVICE_MODULES:
                vars(kernels).pop(name, None)
            modules = {name: importlib.import_module(name) for name in names}
    for name in names:
        del sys.modules[name]
    sys.modules.update(originals)
    return modules


MODULES = interpreted_modules()


@contextmanager
def interpreting(function):
    """Triton's own jit functions, such as `tl.cdiv`, are interpreted too."""
    wrapped = {}

    def call(self, *arguments, **options):
        if self.fn not in wrapped:
            wrapped[self.fn] = interpreter.InterpretedFunction(self.fn).rewrite()
        return wrapped[self.fn](*arguments, **options)

    with (
        mock.patch.object(interpreter, "interpreter_builder", BUILDER),
        mock.patch.object(interpreter.interpreter_semantic, "builder", BUILDER),
        mock.patch.object(triton.JITFunction, "__call__", call),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call),
        np.errstate(all="ignore"),
    ):
        scope = interpreter._patch_lang(function.fn)
        core = interpreter._patch_lang(tl.standard.zeros.fn)
        # Triton's own way fails with a recent NumPy.
        core.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
        try:
            yield
        finally:
            core.restore()
            scope.restore()


class Interpreted:
    """Stands in for a `TritonKernel`. It also holds the host to the spec's promises."""

    def __init__(self, spec, tensors):
        self.spec, self.tensors = spec, tensors

    def argument(self, name, kind, value):
        assert value % self.spec.multiples[name] == 0 if name in self.spec.multiples else True, name
        if kind == Pointer:
            dtype, storage = tl.pointer_type(getattr(tl, self.spec.pointees[name])), np.uint64
        else:
            dtype, storage = SCALARS[kind]
        return tl.tensor(TensorHandle(np.array([value], storage), dtype), dtype)

    def __call__(self, values, grid, device_index, stream):
        spec = self.spec
        function = getattr(MODULES[spec.module], spec.function)
        kinds = spec.arguments[0].__annotations__.items()
        arguments = [self.argument(*kind, value) for kind, value in zip(kinds, values, strict=True)]
        storages = [tensor.untyped_storage() for tensor in self.tensors if tensor is not None]
        BUILDER.spans = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        constants = {
            name: MODULES[value.path] if isinstance(value, DeviceModule) else value
            for name, value in spec.constants.items()
        }
        assert grid > 0
        BUILDER.set_grid_dim(grid, 1, 1)
        with interpreting(function):
            for index in range(grid):
                BUILDER.set_grid_idx(index, 0, 0)
                function(*arguments, **constants)
