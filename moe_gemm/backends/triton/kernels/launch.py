"""Loads and launches a compiled kernel through the CUDA driver, without Triton."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver

from moe_gemm.backends.triton.kernels.arguments import Long, Pointer
from moe_gemm.backends.triton.kernels.binary import Binary
from moe_gemm.jit.spec import KernelSpec

_C_TYPES = {
    Pointer: ctypes.c_void_p,
    Long: ctypes.c_longlong,
    int: ctypes.c_int,
    float: ctypes.c_float,
}
_lock = threading.Lock()


def _checked(result: tuple[Any, ...], doing: str) -> Any:
    """What a driver call returned beside its status."""
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver reported {result[0].name} when {doing}")
    return result[-1]


@cache
def _primary_context(device_index: int) -> Any:
    """The one that torch uses."""
    doing = f"opening device {device_index}"
    _checked(driver.cuInit(0), doing)
    device = _checked(driver.cuDeviceGet(device_index), doing)
    return _checked(driver.cuDevicePrimaryCtxRetain(device), doing)


@contextmanager
def _inside(context: Any) -> Iterator[None]:
    _checked(driver.cuCtxPushCurrent(context), "entering a device's context")
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@contextmanager
def _despite_capture() -> Iterator[None]:
    """Loading puts nothing on a stream, so it need not spoil a graph that is being captured."""
    relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = _checked(driver.cuThreadExchangeStreamCaptureMode(relaxed), "relaxing graph capture")
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(before)


class TritonKernel:
    """One kernel, loaded onto each device when it is first launched there."""

    def __init__(self, spec: KernelSpec, binary: Binary) -> None:
        self.spec, self._binary = spec, binary
        own = tuple(_C_TYPES[kind] for kind in spec.arguments[0].__annotations__.values())
        self._no_scratch = (0,) * (binary.parameters - len(own))
        self._types = own + (ctypes.c_void_p,) * len(self._no_scratch)
        self._launching = f"launching {spec.name}"
        self._functions: dict[int, Any] = {}

    def __call__(
        self, values: tuple[float, ...], grid: int, device_index: int, stream: int
    ) -> None:
        """`values` are the fields of the spec's named tuple."""
        context = _primary_context(device_index)
        # A new thread has no context until it calls the runtime.
        if int(_checked(driver.cuCtxGetCurrent(), self._launching)) != int(context):
            with _inside(context):
                self._launch(values, grid, device_index, stream)
        else:
            self._launch(values, grid, device_index, stream)

    def _launch(self, values: tuple[float, ...], grid: int, device_index: int, stream: int) -> None:
        function = self._functions.get(device_index)
        if function is None:
            function = self._load(device_index)
        shape = grid, 1, 1, self._binary.threads, 1, 1, self._binary.shared_bytes
        parameters = (*values, *self._no_scratch), self._types
        _checked(driver.cuLaunchKernel(function, *shape, stream, parameters, 0), self._launching)

    def _load(self, device_index: int) -> Any:
        binary, doing = self._binary, f"loading {self.spec.name}"
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with _lock, _despite_capture():
            if device_index not in self._functions:
                module = _checked(driver.cuModuleLoadData(binary.cubin), doing)
                function = _checked(
                    driver.cuModuleGetFunction(module, binary.entry.encode()), doing
                )
                _checked(driver.cuFuncSetAttribute(function, limit, binary.shared_bytes), doing)
                self._functions[device_index] = function
        return self._functions[device_index]
