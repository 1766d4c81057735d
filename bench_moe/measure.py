"""Checks and times one rank at one token count, with the arms interleaved."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import median, quantiles

import torch

from autotune.runner import Timed
from autotune.timing import WorkTimer, capture, time_on_gpu, time_on_host
from bench_moe.failures import Failures
from bench_moe.peers.process import PeerProcess
from moe_gemm import FusedMoE
from moe_gemm.backends import launch
from moe_gemm.backends.launch import Call, Launch
from moe_gemm.ops.moe import GEMMS
from moe_gemm.ops.presets import RankShare, Workload
from moe_gemm.ops.reference import count_local
from moe_gemm.ops.synthetic import route
from moe_gemm.tuning.accuracy import check_output
from moe_gemm.tuning.expert_counts import Batch, ExpertCounts
from moe_gemm.tuning.trial_inputs import POISON

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
ROUNDS_PER_TURN = 5


@dataclass(frozen=True)
class Measurement:
    """One arm on one rank. Only our kernels have times for the GEMMs alone.

    The fields that have a default are filled by `--block` and under torchrun.
    """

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
    block_us: float | None = None
    block_error: float | None = None
    router_backend: str | None = None
    dispatch_us: float | None = None
    compute_us: float | None = None
    combine_us: float | None = None
    total_us: float | None = None
    total_error: float | None = None


def recorded_batch(workload: Workload, counts: ExpertCounts, tokens: int) -> Batch:
    """Returns the typical batch of this size. Raises `ValueError` if there is none."""
    sizes = workload.model.num_experts, workload.model.top_k
    if (batch := counts.typical(*sizes, tokens)) is None:
        raise ValueError(
            f"--expert_counts has no batch for E {sizes[0]}, k {sizes[1]} and about {tokens} "
            f"tokens. It has {counts.describe() or 'no expert counts'}"
        )
    return batch


def make_inputs(
    workload: Workload, routing: str | ExpertCounts, tokens: int, device: torch.device, seed: int
) -> Inputs:
    """Makes the x, ids and routing weights that every rank sees."""
    model, generator = workload.model, torch.Generator(device).manual_seed(seed)
    x = torch.randn(tokens, model.hidden_size, generator=generator, device=device)
    if isinstance(routing, str):
        ids = route(routing, tokens, model.num_experts, model.top_k, seed).to(device)
    else:
        ids = recorded_batch(workload, routing, tokens).ids(tokens, seed).to(device)
    weights = torch.randn(ids.shape, generator=generator, device=device).softmax(-1)
    return x.to(getattr(torch, workload.dtype)), ids, weights


@dataclass(frozen=True)
class _Entry:
    """An arm that has passed its check. A peer's trial is in its own process."""

    trial: Timed | None
    error: float
    backend: str
    tactics: dict[str, str]
    sources: dict[str, str]


def _own_entry(layer: FusedMoE, call: Call, expected: torch.Tensor) -> _Entry:
    run = partial(layer, call.x, call.ids, call.weights, out=call.out, workspace=call.scratch)
    # What is checked is what is timed: the graph's replay.
    replay: Callable[[], object] = capture(run).replay if is_captured(layer) else run
    call.scratch.fill_(POISON)
    call.out.fill_(torch.nan)
    replay()
    error = check_output(call.out, expected)
    report = layer.explain(len(call.ids), call.ids.shape[1], call.out.dtype)
    tactics = {op: part["choice"]["name"] for op, part in report.items()}
    sources = {op: part["source"] for op, part in report.items()}
    backend = report["layer"]["choice"]["backend"]
    return _Entry(Timed(run=run), error, backend, tactics, sources)


def _gemm_trial(launches: list[Launch], op: str, device: torch.device) -> Timed:
    run = partial(launch.run, device_index=device.index)
    own = [launch for launch in launches if launch.op == op]
    before = launches[: launches.index(own[0])]
    return Timed(run=partial(run, own), reset=partial(run, before))


def is_captured(layer: FusedMoE) -> bool:
    """Returns whether the layer is timed by graph replay."""
    return layer.device.type == "cuda" and layer._executor.is_capturable


def timer_for(layer: FusedMoE) -> WorkTimer:
    """Returns a timer of graph replays, if the layer can be captured."""
    if layer.device.type != "cuda":
        return time_on_host
    return partial(time_on_gpu, graphs=is_captured(layer))


def _peer_entry(name: str, peer: PeerProcess, share: RankShare, inputs: Inputs) -> _Entry:
    _, ids, weights = inputs
    variant, error = peer.choose((ids - share.expert_offset) % share.problem.num_experts, weights)
    return _Entry(None, error, name, dict.fromkeys(("layer", *GEMMS), variant), {})


def _take_turns(
    trials: Mapping[str, Timed],
    timer: WorkTimer,
    peers: Mapping[str, PeerProcess],
    rounds: int,
    failures: Failures,
) -> dict[str, list[float]]:
    """Our arms alternate sample by sample, and with each peer's process every few samples."""
    samples: dict[str, list[float]] = defaultdict(list)
    turn = ROUNDS_PER_TURN if peers else rounds
    for first in range(0, rounds, turn):
        count = min(turn, rounds - first)
        for arm, times in zip(trials, timer([*trials.values()], count), strict=True):
            samples[arm] += times
        for name, peer in failures.survivors(peers).items():
            with failures.of(name):
                samples[name] += peer.time(count)
    return samples


def _time_gemms(
    layers: Mapping[str, FusedMoE], call: Call, timer: WorkTimer, rounds: int
) -> dict[tuple[str, str], float]:
    gemms = {
        (arm, op): _gemm_trial(launches, op, call.out.device)
        for arm, layer in layers.items()
        if (launches := layer._executor.launches(call._replace(scales=layer._executor.scales)))
        for op in GEMMS
    }
    return dict(zip(gemms, map(median, timer(list(gemms.values()), rounds)), strict=True))


def measure_rank(
    layers: Mapping[str, FusedMoE],
    peers: Mapping[str, PeerProcess],
    share: RankShare,
    inputs: Inputs,
    expected: Mapping[str, torch.Tensor],
    rounds: int,
    failures: Failures,
) -> dict[str, Measurement]:
    """Measures the arms and the peers that are right, and adds the others to `failures`."""
    x, ids, _ = inputs
    size = max((layer.workspace_bytes(*ids.shape) for layer in layers.values()), default=0)
    scratch = x.new_empty(size, dtype=torch.uint8)
    call = Call(*inputs, torch.empty_like(x), scratch, share.expert_offset)
    entries = failures.attempt(layers, lambda arm, layer: _own_entry(layer, call, expected[arm]))
    entries |= failures.attempt(peers, lambda name, peer: _peer_entry(name, peer, share, inputs))

    layers = failures.survivors(layers)
    timer = timer_for(next(iter(layers.values()))) if layers else time_on_host
    trials = {arm: entry.trial for arm, entry in entries.items() if entry.trial}
    samples = _take_turns(trials, timer, peers, rounds, failures)
    call = call._replace(x=x.to(getattr(torch, share.problem.x_dtype)))
    alone = _time_gemms(layers, call, timer, rounds)

    rows, active = count_local(ids - share.expert_offset, share.problem.local_experts)
    flops, weight_bytes = share.problem.work(rows, active)
    results = {}
    for arm, entry in failures.survivors(entries).items():
        # Doubled, since one sample is too few for quartiles.
        low, middle, high = quantiles(samples[arm] * 2, method="inclusive")
        results[arm] = Measurement(
            rank=share.rank,
            backend=entry.backend,
            local_rows=rows,
            active_experts=active,
            layer_us=middle,
            spread=(high - low) / middle,
            fc1_us=alone.get((arm, "fc1")),
            fc2_us=alone.get((arm, "fc2")),
            tactics=entry.tactics,
            sources=entry.sources,
            error=entry.error,
            flops=flops,
            weight_bytes=weight_bytes,
        )
    return results
