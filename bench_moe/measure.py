"""Checks and times one rank at one token count, with the arms interleaved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median, quantiles

import torch

from autotune import Trial, check_close
from autotune.timing import Timer, capture, time_on_gpu, time_on_host
from bench_moe.ranks import INPUT_SCALES
from moe_gemm import FusedMoE, pipeline
from moe_gemm.cutedsl_backend import CuteDslBackend
from moe_gemm.problem import MAX_RELATIVE_ERROR, MAX_ROW_ERROR
from moe_gemm.runners import GEMMS
from moe_gemm.synthetic import route
from moe_gemm.torch_backend import count_local, run_experts
from moe_gemm.weights import Weights
from moe_gemm.workbench import POISON
from moe_gemm.workloads import Share, Workload

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Measurement:
    """One arm on one rank. The torch backend has no times for the GEMMs alone."""

    rank: int
    backend: str
    local_rows: int
    active_experts: int
    layer_us: float
    spread: float
    """The interquartile range of the layer's samples over their median."""
    fc1_us: float | None
    fc2_us: float | None
    tactics: dict[str, str]
    sources: dict[str, str]
    error: float
    flops: float
    weight_bytes: float


def make_inputs(
    workload: Workload, routing: str, tokens: int, device: torch.device, seed: int
) -> Inputs:
    """The x, ids and routing weights that every rank sees."""
    model, generator = workload.model, torch.Generator(device).manual_seed(seed)
    x = torch.randn(tokens, model.hidden_size, generator=generator, device=device)
    ids = route(routing, tokens, model.num_experts, model.top_k, seed).to(device)
    weights = torch.randn(ids.shape, generator=generator, device=device).softmax(-1)
    return x.to(getattr(torch, workload.dtype)), ids, weights


def _reference(original: Weights, share: Share, inputs: Inputs) -> torch.Tensor:
    x, ids, weights = inputs
    compute = partial(
        run_experts, original, share.problem.activation, x, ids - share.expert_offset, weights
    )
    # W4A4 rounds FC1's float32 output to 4 bits, so float64 would pick other codes at the ties.
    if share.problem.precision == "w4a4":
        return compute(INPUT_SCALES)
    return compute(dtype=torch.float64)


def _layer_trial(
    layer: FusedMoE,
    inputs: Inputs,
    out: torch.Tensor,
    scratch: torch.Tensor,
    expected: torch.Tensor,
) -> Trial:
    run = partial(layer, *inputs, out=out, workspace=scratch)

    def check() -> float:
        # What is checked is what is timed: the graph's replay.
        replay: Callable[[], object] = capture(run).replay if layer.backend == "cutedsl" else run
        scratch.fill_(POISON)
        out.fill_(torch.nan)
        replay()
        return check_close(out, expected, overall=MAX_RELATIVE_ERROR, per_row=MAX_ROW_ERROR)

    return Trial(run=run, check=check)


def _gemm_trial(backend: CuteDslBackend, op: str, call: pipeline.Call) -> Trial:
    run = partial(pipeline.run, device_index=call.x.device.index)
    launches = backend.launches(call)
    own = [launch for launch in launches if launch.op == op]
    before = launches[: launches.index(own[0])]
    return Trial(run=partial(run, own), reset=partial(run, before), check=float)


def _timer(layer: FusedMoE) -> Timer:
    if layer.device.type != "cuda":
        return time_on_host
    return partial(time_on_gpu, graphs=layer.backend == "cutedsl")


def measure_rank(
    arms: Mapping[str, FusedMoE], original: Weights, share: Share, inputs: Inputs, rounds: int
) -> dict[str, Measurement]:
    """Raises `MismatchError`, and times nothing, if an arm's output is wrong."""
    x, ids, _ = inputs
    layers = list(arms.values())
    out = torch.empty_like(x)
    scratch = x.new_empty(layers[0].workspace_bytes(*ids.shape), dtype=torch.uint8)
    expected = _reference(original, share, inputs)
    trials = [_layer_trial(layer, inputs, out, scratch, expected) for layer in layers]
    errors = [trial.check() for trial in trials]
    timer = _timer(layers[0])
    samples = timer(trials, rounds)

    call = pipeline.Call(*inputs, out, scratch, share.expert_offset)
    backends = [b for layer in layers if isinstance(b := layer._backend, CuteDslBackend)]
    alone = {
        op: [median(t) for t in timer([_gemm_trial(b, op, call) for b in backends], rounds)]
        for op in (GEMMS if backends else ())
    }

    rows, active = count_local(ids - share.expert_offset, share.problem.local_experts)
    flops, weight_bytes = share.problem.work(rows, active)
    results = {}
    for index, (arm, layer) in enumerate(arms.items()):
        report = layer.explain(len(x), share.problem.top_k, x.dtype)
        low, middle, high = quantiles(samples[index] * 2, method="inclusive")
        results[arm] = Measurement(
            rank=share.rank,
            backend=layer.backend,
            local_rows=rows,
            active_experts=active,
            layer_us=middle,
            spread=(high - low) / middle,
            fc1_us=alone["fc1"][index] if alone else None,
            fc2_us=alone["fc2"][index] if alone else None,
            tactics={op: part["choice"]["name"] for op, part in report.items()},
            sources={op: part["source"] for op, part in report.items()},
            error=errors[index],
            flops=flops,
            weight_bytes=weight_bytes,
        )
    return results
