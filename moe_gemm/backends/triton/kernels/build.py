"""Runs Triton's compiler, with no GPU. The kernel cache does so in a worker process."""

import importlib
import re
from multiprocessing.connection import Connection
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from moe_gemm.backends.triton.kernels import toolchain
from moe_gemm.backends.triton.kernels.arguments import Long, Pointer
from moe_gemm.backends.triton.kernels.binary import Binary
from moe_gemm.backends.triton.kernels.decoders import FP8
from moe_gemm.backends.triton.kernels.specs import DeviceModule, TritonSpec
from moe_gemm.jit.worker import Built, answer_specs

WARP = 32
_SCALARS = {int: "i32", Long: "i64", float: "fp32"}
_POINTERS = {
    "int8": "*i8",
    "int32": "*i32",
    "uint32": "*u32",
    FP8: "*fp8e4nv",
    "bfloat16": "*bf16",
    "float16": "*fp16",
    "float32": "*fp32",
}


def _source(spec: TritonSpec) -> ASTSource:
    function = getattr(importlib.import_module(spec.module), spec.function)
    kinds = spec.arguments[0].__annotations__
    constants = {
        name: importlib.import_module(value.path) if isinstance(value, DeviceModule) else value
        for name, value in spec.constants.items()
    }
    if function.arg_names != [*kinds, *constants]:
        raise TypeError(f"{spec.function} and its spec disagree on its arguments")
    signature = {
        name: _POINTERS[spec.pointees[name]] if kind == Pointer else _SCALARS[kind]
        for name, kind in kinds.items()
    }
    hints = {
        (index,): [["tt.divisibility", spec.multiples[name]]]
        for index, name in enumerate(kinds)
        if name in spec.multiples
    }
    signature |= dict.fromkeys(constants, "constexpr")
    return ASTSource(function, signature, constants, hints)


def compile_spec(spec: TritonSpec, arch: str) -> Any:
    """Triton's result. A release that takes more shared memory than planned gets fewer stages."""
    target = GPUTarget("cuda", toolchain.capability(arch), WARP)
    options = {
        "num_warps": spec.warps,
        "maxnreg": spec.max_registers,
        "enable_fp_fusion": True,
    }
    for stages in range(spec.stages, 0, -1):
        options["num_stages"] = stages
        compiled = triton.compile(_source(spec), target=target, options=options)
        if compiled.metadata.shared <= toolchain.shared_limit(arch):
            return compiled
    raise RuntimeError(f"{spec.name} needs more shared memory than {arch} has")


def binary_of(compiled: Any) -> Binary:
    """Refuses a kernel that `launch` could not run."""
    facts, ptx = compiled.metadata, compiled.asm["ptx"]
    if facts.global_scratch_size or facts.profile_scratch_size:
        raise RuntimeError(f"Triton wants scratch memory of its own for {facts.name}")
    parameters = len(set(re.findall(rf"\b{facts.name}_param_\d+", ptx)))
    return Binary(
        facts.name, WARP * facts.num_warps, facts.shared, parameters, compiled.asm["cubin"]
    )


def _build(spec: TritonSpec, arch: str) -> Built:
    compiled = compile_spec(spec, arch)
    binary = binary_of(compiled)
    return Built(binary.to_bytes(), compiled.asm["ptx"].encode(), binary.cubin)


def serve(pipe: Connection) -> None:
    """Builds the kernels that the parent process sends."""
    answer_specs(pipe, _build)
