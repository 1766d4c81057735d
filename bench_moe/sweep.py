"""Runs every rank's share of a workload in turn on one device, or under torchrun its own."""

import logging
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch

import autotune
from autotune.support.progress import track
from bench_moe import processes
from bench_moe.block import BlockParts, measure_block
from bench_moe.failures import Failure, Failures
from bench_moe.measure import Inputs, Measurement, is_captured, make_inputs, measure_rank
from bench_moe.parallel import measure_parallel
from bench_moe.peers.process import PeerProcess
from bench_moe.processes import Process
from bench_moe.ranks import BenchLayer, build_experts
from bench_moe.reference import expected_outputs
from bench_moe.results import Cell
from moe_gemm import FusedMoE
from moe_gemm.ops.presets import RankShare, Workload
from moe_gemm.settings import Settings
from moe_gemm.tuning.expert_counts import ExpertCounts

log = logging.getLogger(__name__)
_Outcome = tuple[str, Measurement | Failure]


class _Shared(NamedTuple):
    """What the ranks of one shape have in common. The weights' values do not affect the time."""

    experts: BenchLayer
    peers: dict[str, PeerProcess]
    parts: BlockParts | None


class _Rank(NamedTuple):
    """A share, with a layer for each arm or the reason why there is none."""

    share: RankShare
    layers: dict[str, FusedMoE]
    unbuilt: Failures


def _extended(cell: Cell, outcome: Measurement | Failure) -> Cell:
    """A cell that fails on one rank has no time at all, since that rank might be the slowest."""
    if isinstance(outcome, Failure):
        return cell._replace(failure=cell.failure or outcome)
    return cell._replace(ranks=(*cell.ranks, outcome))


@dataclass(frozen=True)
class Sweep:
    """A workload and how it is measured.

    Attributes:
        arms: Our layer's settings in each arm.
        peers: The peers to time.
        left_out: Why each of the other peers that were asked for cannot take part.
        peer_timeout: The seconds that a peer may take over one step.
        process: Under torchrun, the one rank that runs here.
    """

    workload: Workload
    device: torch.device
    backend: str
    arms: Mapping[str, Settings]
    peers: tuple[str, ...]
    left_out: Mapping[str, str]
    peer_timeout: float
    routing: str | ExpertCounts
    rounds: int
    seed: int
    block: bool
    process: Process | None

    @property
    def routing_name(self) -> str:
        """The routing, as the output names it."""
        return self.routing if isinstance(self.routing, str) else "recorded"

    def run(self) -> Generator[list[Cell], None, None]:
        """Yields a token count's cells as soon as it has run on the ranks of one shape."""
        cells: dict[tuple[int, str], Cell] = {}
        for shares in self._alike_shares():
            for tokens, outcomes in self._run_alike(shares):
                for arm, outcome in outcomes:
                    cell = cells.get((tokens, arm), Cell(tokens, arm))
                    cells[tokens, arm] = _extended(cell, outcome)
                yield [cells[tokens, arm] for arm in (*self.arms, *self.peers)]

    def _alike_shares(self) -> list[list[RankShare]]:
        if self.process:
            return [[self.workload.all_shares()[self.process.rank]]]
        return [[*run] for _, run in groupby(self.workload.shares(), lambda share: share.problem)]

    def _run_alike(self, shares: list[RankShare]) -> Iterator[tuple[int, list[_Outcome]]]:
        first, last = shares[0], shares[-1]
        seed = self.seed + (first.rank if self.process else 0)
        log.info("building the weights of rank %d", first.rank)
        experts = build_experts(first.problem, self.backend, self.device, seed)
        # Tuned before the group exists, so that no rank waits for it in a collective.
        ranks, parts = [self._ready(share, experts) for share in shares], self._parts(experts)
        with ExitStack() as stack:
            shared = _Shared(experts, self._start_peers(stack, first, seed), parts)
            if self.process:
                stack.enter_context(processes.joined(self.device))
            label = f"ranks {first.rank} to {last.rank}" if shares[1:] else f"rank {first.rank}"
            for tokens in track(self.workload.token_counts, f"timing {label}"):
                outcomes = [o for rank in ranks for o in self._measure(shared, rank, tokens)]
                yield tokens, processes.gather(outcomes) if self.process else outcomes
                self._check_device()

    def _check_device(self) -> None:
        """Ends the sweep after a fault that has spoilt this process's use of the GPU."""
        try:
            if self.device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError as error:
            cause = str(error).splitlines()[0]
            raise ValueError(f"nothing more can run on the GPU in this process: {cause}") from None

    def _ready(self, share: RankShare, experts: BenchLayer) -> _Rank:
        unbuilt, twin = Failures(), experts.layer._sharing_weights
        layers = unbuilt.attempt(self.arms, lambda _, settings: twin(share.expert_offset, settings))
        # Compiles for all sizes at once. A size that fails here fails again in its own cell.
        Failures().attempt(layers, partial(self._prepare, self.workload.token_counts))
        return _Rank(share, layers, unbuilt)

    def _prepare(self, token_counts: Sequence[int], arm: str, layer: FusedMoE) -> FusedMoE:
        if is_captured(layer):
            top_k, dtype = self.workload.model.top_k, getattr(torch, self.workload.dtype)
            with nullcontext() if arm == "default" else autotune.tuning():
                layer._executor.prepare(list(token_counts), top_k, dtype)
        return layer

    def _parts(self, experts: BenchLayer) -> BlockParts | None:
        if not self.block:
            return None
        parts = BlockParts(self.workload, self.backend, self.device, self.seed)
        if self.device.type == "cuda":
            parts.tune(experts.layer, max(self.workload.token_counts))
        return parts

    def _start_peers(self, stack: ExitStack, share: RankShare, seed: int) -> dict[str, PeerProcess]:
        """The peers set up side by side, and nothing is timed until all have."""
        torch.cuda.empty_cache()
        layer = share.problem, self.device, seed, self.workload.token_counts
        peers = {
            name: stack.enter_context(PeerProcess(name, *layer, self.peer_timeout))
            for name in self.peers
        }
        for name, peer in peers.items():
            log.info("setting up %s", name)
            peer.wait_until_ready()
        return peers

    def _inputs(self, parts: BlockParts | None, tokens: int) -> Inputs:
        if parts:
            inputs = parts.make_inputs(tokens)
        else:
            inputs = make_inputs(self.workload, self.routing, tokens, self.device, self.seed)
        if self.process:
            processes.take_from_first(inputs)
        return inputs

    def _measure(self, shared: _Shared, rank: _Rank, tokens: int) -> list[_Outcome]:
        (experts, peers, parts), share, failures = shared, rank.share, Failures(rank.unbuilt)
        results: Mapping[str, Measurement] = {}
        with failures.of(*self.arms, *peers):
            # The memory of earlier graphs is released only here, never during a capture.
            torch.cuda.empty_cache()
            inputs = self._inputs(parts, tokens)
            layers = failures.attempt(rank.layers, partial(self._prepare, [tokens]))
            expected = expected_outputs(layers, experts, share, inputs, failures)
            results = measure_rank(layers, peers, share, inputs, expected, self.rounds, failures)
        failed = processes.gather([*failures]) if self.process else [*failures]
        further: Mapping[str, Mapping[str, Any]] = {}
        if sound := {arm: layer for arm, layer in rank.layers.items() if arm not in failed}:
            rest = inputs, expected, self.rounds, failures
            if self.process:
                further = measure_parallel(sound, self.workload.parallel_mode, parts, *rest)
            elif parts:
                with failures.of(*sound):
                    further = measure_block(sound, parts, *rest)
        place = f" (rank {share.rank})" * (self.workload.world_size > 1)
        return [
            *((arm, replace(m, **further.get(arm, {}))) for arm, m in results.items()),
            *((arm, replace(f, cause=f.cause + place)) for arm, f in failures.items()),
        ]
