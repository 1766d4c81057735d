"""Runs a layer's kernels, with the arguments that `Pipeline` gives the real ones."""

from collections.abc import Mapping
from itertools import pairwise

import torch

from autotune import Device
from moe_gemm.backends.base import GemmTactic
from moe_gemm.backends.cutedsl import pipeline
from moe_gemm.backends.cutedsl.direct import DirectLauncher
from moe_gemm.backends.cutedsl.family import gemm_specs
from moe_gemm.backends.cutedsl.kernels.persistent.a8.spec import A8QuantizeSpec
from moe_gemm.backends.cutedsl.kernels.persistent.spec import PersistentSpec
from moe_gemm.backends.cutedsl.kernels.specs import (
    UNIT_WEIGHT,
    CombineSpec,
    GemmArgs,
    QuantizeSpec,
    SortSpec,
)
from moe_gemm.backends.launch import Call, Launch
from moe_gemm.backends.registry import layer_kernels
from moe_gemm.backends.scratch import ALIGNMENT, aligned
from moe_gemm.formats.nvfp4 import InputScales
from moe_gemm.formats.storage import PackedWeights
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.settings import read_settings
from moe_gemm.tuning.planner import Planner
from tests.ptxsim.faults import KernelError, Kind
from tests.ptxsim.launch import KernelLaunch, TensorMap
from tests.ptxsim.layer_case import EXPERT_OFFSET, LayerCase, as_bytes, check_accuracy
from tests.ptxsim.machine import Machine
from tests.ptxsim.memory import GlobalMemory
from tests.support.tactics import hidden_by_slot, tactic_pairs

Tactics = tuple[GemmTactic, GemmTactic]
CPU = torch.device("cpu")


def default_tactics(case: LayerCase, sm_count: int) -> Tactics:
    device = Device(case.arch, "PTX checker", sm_count)
    planner = Planner(read_settings(), device, backend=case.backend)
    _, fc1, fc2 = planner.lookup(planner.runner(case.problem, case.tokens))
    return fc1.tactic, fc2.tactic


def all_tactics(case: LayerCase) -> list[Tactics]:
    return tactic_pairs(case.problem, case.arch, case.backend)


def kernels(case: LayerCase, tactics: Tactics) -> list[KernelSpec]:
    return layer_kernels(case.problem, *tactics)


def least_sm_count(case: LayerCase, tactics: Tactics) -> int:
    return max(getattr(gemm, "cluster_ctas", 1) for gemm in gemm_specs(case.problem, *tactics))


def make_pipeline(case: LayerCase, tactics: Tactics, sm_count: int) -> pipeline.CutePipeline:
    problem, family = case.problem, case.family
    packing = family.packings[problem.weights, problem.precision]
    weights = PackedWeights(case.matrices, CPU, packing, case.biases)
    return family.launcher(problem, weights, tactics, kernels(case, tactics), sm_count)


def run_layer(
    case: LayerCase, tactics: Tactics, ptx: Mapping[KernelSpec, str], machine: Machine
) -> float:
    """The output's relative error. Raises `KernelError` on any fault."""
    layer = make_pipeline(case, tactics, machine.sm_count)
    call = make_call(case, layer)
    simulate(layer, call, ptx, machine)
    try:
        if not layer.rounds_inputs:
            return check_accuracy(call.out, case.unrounded())
        is_rounded = case.problem.inputs.is_quantized
        expected = case.expected(hidden_by_slot(layer, call) if is_rounded else None)
    except AssertionError as error:
        raise KernelError(Kind.WRONG_RESULT, str(error)) from None
    return check_accuracy(call.out, expected)


def simulate(
    layer: pipeline.CutePipeline, call: Call, ptx: Mapping[KernelSpec, str], machine: Machine
) -> None:
    """In place of `layer.launch`, whose kernels are their specs. Fills the output and scratch."""
    moved = _allocate_inputs(machine.memory, layer.weights, call)
    kept = as_bytes(call.out) if call.padding and not call.padding.zero_unused else None
    moved[call.out.data_ptr()] = machine.memory.output("out", call.out.nbytes, kept)
    parts = _scratch_parts(layer, call)
    moved |= {start: machine.memory.scratch(name, size) for name, (start, size) in parts.items()}
    if call.weights is None:
        counters = parts["counters"][0]
        moved[counters + UNIT_WEIGHT] = moved[counters] + UNIT_WEIGHT
    machine.run([_describe(launch, ptx, moved) for launch in layer.launches(call)])

    out = torch.from_numpy(machine.memory.result(moved[call.out.data_ptr()]))
    call.out.copy_(out.view(call.out.dtype).view(call.out.shape))
    for start, size in parts.values():
        copy = call.scratch[start - call.scratch.data_ptr() :][:size]
        copy.copy_(torch.from_numpy(machine.memory.contents(moved[start])))


def make_call(case: LayerCase, layer: pipeline.CutePipeline) -> Call:
    x, ids, factors = case.inputs
    size = case.family.scratch_bytes(case.arch, case.problem, case.tokens)
    reads = getattr(torch, case.problem.x_dtype)
    return Call(
        x.to(reads) if isinstance(x, torch.Tensor) else layer.accept(x),
        ids,
        factors,
        torch.empty(x.shape, dtype=getattr(torch, case.dtype)),
        torch.empty(size, dtype=torch.uint8),
        EXPERT_OFFSET,
        case.input_scales and InputScales.on(CPU, case.input_scales),
        max_sms=case.max_sms,
    )


def _allocate_inputs(memory: GlobalMemory, weights: PackedWeights, call: Call) -> dict[int, int]:
    """From host addresses to the checker's."""
    inputs = {"x": call.x} if isinstance(call.x, torch.Tensor) else dict(vars(call.x))
    inputs |= {"ids": call.ids, "routing weights": call.weights, "expert map": call.expert_map}
    inputs["input scales"] = call.scales and call.scales.values
    for op in ("fc1", "fc2"):
        inputs |= {f"{op} {name}": part for name, part in getattr(weights, op)._asdict().items()}
    tensors = {name: t for name, t in inputs.items() if isinstance(t, torch.Tensor) and t.numel()}
    return {t.data_ptr(): memory.input(name, as_bytes(t)) for name, t in tensors.items()}


def _scratch_parts(layer: pipeline.CutePipeline, call: Call) -> dict[str, tuple[int, int]]:
    """Host addresses and sizes. Each part gets bounds of its own."""
    base = aligned(call.scratch.data_ptr())
    if isinstance(layer, DirectLauncher):
        return {"hidden": (base, len(call.scratch) - ALIGNMENT)}
    at = layer.flow.scratch(len(call.out))
    starts = {"counters": 0, **at._replace(size=at.size - ALIGNMENT)._asdict()}
    spans = pairwise(starts.items())
    return {name: (base + start, end - start) for (name, start), (_, end) in spans if end > start}


def plain_map(address: int, experts: int, n: int, k: int) -> TensorMap:
    """As `persistent.weights.plain_map` makes it."""
    return TensorMap(address, 16, (k, n, experts), (2 * k, 2 * k * n), (64, 128, 1), 128)


def _describe(launch: Launch, ptx: Mapping[KernelSpec, str], moved: dict[int, int]) -> KernelLaunch:
    """Here a launch's kernel is its spec."""
    _, spec, (*groups, ctas) = launch
    named = [kind(*group) for kind, group in zip(spec.arguments, groups, strict=True)]
    arguments = [moved.get(v, v) if isinstance(v, int) else v for group in named for v in group]
    if isinstance(spec, PersistentSpec) and spec.decoder.is_plain:
        # The launch turns the matrices' shape into a tensor map.
        at = len(GemmArgs._fields)
        shape = arguments[at : len(named[0])]
        arguments = [*arguments[:at], *arguments[len(named[0]) :], plain_map(arguments[0], *shape)]
    return KernelLaunch(
        spec.name,
        ptx[spec],
        [*arguments, *_host_code(spec, named, ctas)],
        (ctas, 1, 1),
        spec.threads,
        spec.shared_bytes,
        (getattr(spec, "cluster_ctas", 1), 1, 1),
        programmatic=True,
    )


def _host_code(spec: KernelSpec, named: list[tuple], ctas: int) -> list[int]:
    """The arguments that a kernel's `launch` adds."""
    if isinstance(spec, SortSpec):
        return [-(-named[0].routes // ctas)]
    if isinstance(spec, QuantizeSpec | A8QuantizeSpec):
        return [-(-named[0].routes // named[1].sort_ctas)]
    if isinstance(spec, CombineSpec):
        return [ctas // named[0].tokens]
    return []
