"""Runs a layer's Hopper kernels, with the arguments that `Pipeline` gives the real ones."""

from collections.abc import Mapping
from itertools import pairwise

import torch

from autotune import Device
from moe_gemm import pipeline
from moe_gemm.kernels.specs import CombineSpec, KernelSpec, SortSpec
from moe_gemm.planning import Planner, gemm_specs
from moe_gemm.settings import read_settings
from moe_gemm.tactics import GemmTactic
from moe_gemm.weights import PackedWeights
from moe_gemm.workspace import ALIGNMENT, plan_workspace
from tests.ptxsim.launch import KernelLaunch
from tests.ptxsim.layer_case import EXPERT_OFFSET, LayerCase, as_bytes, check_accuracy
from tests.ptxsim.machine import Machine
from tests.ptxsim.memory import GlobalMemory
from tests.tactics import tactic_pairs

ARCH = "sm_90"
Tactics = tuple[GemmTactic, GemmTactic]
_SWIGLU_ONLY = ("limit", "alpha", "beta")
_UNREAD = {
    "fc1_geglu": _SWIGLU_ONLY,
    "fc1_relu2": _SWIGLU_ONLY,
    "fc2_ordered": ("row_tokens",),
    "combine": ("tokens",),
}
"""The arguments that a kernel does not read, by the start of its name."""


def default_tactics(case: LayerCase, sm_count: int) -> Tactics:
    planner = Planner(read_settings(), Device(ARCH, "PTX checker", sm_count))
    _, fc1, fc2 = planner.lookup(planner.runner(case.problem, case.tokens))
    return fc1.tactic, fc2.tactic


def all_tactics(case: LayerCase) -> list[Tactics]:
    return tactic_pairs(case.problem)


def kernels(case: LayerCase, tactics: Tactics) -> list[KernelSpec]:
    return pipeline.kernel_specs(case.problem, *gemm_specs(case.problem, *tactics))


def run_layer(
    case: LayerCase, tactics: Tactics, ptx: Mapping[KernelSpec, str], machine: Machine
) -> float:
    """The output's relative error. Raises `KernelError` on any fault."""
    weights = PackedWeights(case.matrices, torch.device("cpu"))
    scratch = torch.empty(plan_workspace(case.problem, case.tokens).size, dtype=torch.uint8)
    call = pipeline.Call(*case.inputs, torch.empty_like(case.inputs[0]), scratch, EXPERT_OFFSET)
    moved = _allocate(machine.memory, case, weights, call)
    specs = kernels(case, tactics)
    layer = pipeline.Pipeline(case.problem, weights, specs[1:3], specs, machine.sm_count)
    launches = []
    for _, spec, (*groups, ctas) in layer.launches(call):
        unread = [
            name for start in _UNREAD if spec.name.startswith(start) for name in _UNREAD[start]
        ]
        arguments = [
            None if name in unread else _relocated(value, moved)
            for group in groups
            for name, value in group._asdict().items()
        ]
        extra, shared_bytes = _host_code(spec, groups[0], ctas)
        launches.append(
            KernelLaunch(
                spec.name,
                ptx[spec],
                [*arguments, *extra],
                (ctas, 1, 1),
                spec.threads,
                shared_bytes,
                programmatic=True,
            )
        )
    machine.run(launches)
    out = torch.from_numpy(machine.memory.result(moved[call.out.data_ptr()]))
    return check_accuracy(out.view(call.out.dtype).view(call.out.shape), case.expected)


def _allocate(
    memory: GlobalMemory, case: LayerCase, weights: PackedWeights, call: pipeline.Call
) -> dict[int, int]:
    """From host addresses to the checker's. Each part of the scratch has bounds of its own."""
    inputs = {"x": call.x, "ids": call.ids, "routing weights": call.weights}
    inputs |= {name: getattr(weights, name) for name in ("fc1", "fc2", "fc1_scales", "fc2_scales")}
    moved = {
        tensor.data_ptr(): memory.input(name, as_bytes(tensor)) for name, tensor in inputs.items()
    }
    moved[call.out.data_ptr()] = memory.output("out", call.out.nbytes)
    base = -(-call.scratch.data_ptr() // ALIGNMENT) * ALIGNMENT
    at = plan_workspace(case.problem, case.tokens)
    starts = {"counters": 0, **at._replace(size=at.size - ALIGNMENT)._asdict()}
    for (name, start), (_, end) in pairwise(starts.items()):
        moved[base + start] = memory.scratch(name, end - start)
    return moved


def _relocated(value: float, moved: dict[int, int]) -> float:
    return moved.get(value, value) if isinstance(value, int) else value


def _host_code(spec: KernelSpec, first: tuple, ctas: int) -> tuple[list[int], int]:
    """What a kernel's `launch` adds: further arguments, and the size of shared memory."""
    if isinstance(spec, SortSpec):
        from moe_gemm.kernels.sort import SHARED_BYTES  # noqa: PLC0415 - needs the compiler

        return [-(-first.routes // ctas)], SHARED_BYTES
    if isinstance(spec, CombineSpec):
        return [ctas // first.tokens], 0
    return [], spec.shared_bytes
