"""Runs every rank's share of a workload in turn on one device, or under torchrun its own."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import torch

import autotune
from autotune.support.progress import track
from bench_moe import processes
from bench_moe.block import BlockParts, measure_block
from bench_moe.measure import Measurement, is_captured, make_inputs, measure_rank
from bench_moe.parallel import measure_parallel
from bench_moe.peers import Peer, UnavailableError, build_peer
from bench_moe.processes import Process
from bench_moe.ranks import BenchLayer, arm_settings, build_experts
from bench_moe.reference import expected_of_peers, expected_outputs
from moe_gemm import FusedMoE
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.presets import RankShare, Workload
from moe_gemm.settings import Settings
from moe_gemm.tuning.expert_counts import ExpertCounts

log = logging.getLogger(__name__)
Measurements = dict[tuple[int, str], list[Measurement]]
_Result = tuple[tuple[int, str], Measurement]


class _Rank(NamedTuple):
    """A share with its layers, one per arm, compiled and tuned."""

    share: RankShare
    experts: BenchLayer
    layers: dict[str, FusedMoE]
    rivals: dict[str, Peer]
    parts: BlockParts | None


@dataclass(frozen=True)
class Sweep:
    """A workload and how it is measured."""

    workload: Workload
    device: torch.device
    backend: str
    arms: tuple[str, ...]
    peers: tuple[str, ...]
    routing: str | ExpertCounts
    rounds: int
    seed: int
    block: bool
    process: Process | None
    """Under torchrun, the one rank that runs here."""

    @property
    def routing_name(self) -> str:
        """For reports."""
        return self.routing if isinstance(self.routing, str) else "recorded"

    def run(self) -> Measurements:
        """Every rank's measurement, by token count and arm."""
        measurements: Measurements = defaultdict(list)
        settings = {arm: arm_settings(arm) for arm in self.arms}
        if self.process:
            results = self._run_own(self.workload.all_shares()[self.process.rank], settings)
        else:
            alike = groupby(self.workload.shares(), lambda share: share.problem)
            results = [r for _, shares in alike for r in self._run_alike([*shares], settings)]
        for cell, measurement in results:
            measurements[cell].append(measurement)
        return measurements

    def _run_alike(self, shares: list[RankShare], settings: dict[str, Settings]) -> list[_Result]:
        experts, rivals = self._build(shares[0], self.seed)
        ranks = (self._ready(share, experts, rivals, settings) for share in shares)
        return [result for rank in ranks for result in self._run_rank(rank)]

    def _run_own(self, share: RankShare, settings: dict[str, Settings]) -> list[_Result]:
        # Tuned before the group exists, so that no rank waits for it in a collective.
        rank = self._ready(share, *self._build(share, self.seed + share.rank), settings)
        with processes.joined(self.device):
            return processes.gather(self._run_rank(rank))

    def _build(self, share: RankShare, seed: int) -> tuple[BenchLayer, dict[str, Peer]]:
        log.info("building the weights of rank %d", share.rank)
        experts = build_experts(share.problem, self.backend, self.device, seed)
        return experts, self._build_peers(share, experts.original)

    def _ready(
        self,
        share: RankShare,
        experts: BenchLayer,
        rivals: dict[str, Peer],
        settings: dict[str, Settings],
    ) -> _Rank:
        layers = {
            arm: experts.layer._sharing_weights(share.expert_offset, settings[arm])
            for arm in self.arms
        }
        for arm, layer in layers.items():
            self._prepare(arm, layer)
        parts = None
        if self.block:
            parts = BlockParts(self.workload, self.backend, self.device, self.seed)
            if self.device.type == "cuda":
                parts.tune(experts.layer, max(self.workload.token_counts))
        return _Rank(share, experts, layers, rivals, parts)

    def _run_rank(self, rank: _Rank) -> list[_Result]:
        counts, number = self.workload.token_counts, rank.share.rank
        results: list[_Result] = []
        for tokens in track(counts, f"timing rank {number}"):
            # The memory of earlier graphs is released only here, never during a capture.
            torch.cuda.empty_cache()
            try:
                results += [((tokens, arm), m) for arm, m in self._measure(rank, tokens).items()]
            except autotune.MismatchError as error:
                error.add_note(f"on rank {number} at {tokens} tokens")
                raise
        return results

    def _measure(self, rank: _Rank, tokens: int) -> dict[str, Measurement]:
        share, experts, layers, rivals, parts = rank
        if parts:
            inputs = parts.make_inputs(tokens)
        else:
            inputs = make_inputs(self.workload, self.routing, tokens, self.device, self.seed)
        if self.process:
            processes.take_from_first(inputs)
        expected = expected_outputs(layers, experts, share, inputs)
        expected |= expected_of_peers(rivals, experts, share, inputs, expected[self.arms[0]])
        results = measure_rank(layers, rivals, share, inputs, expected, self.rounds)
        further: Mapping[str, Mapping[str, Any]] = {}
        if self.process:
            mode = self.workload.parallel_mode
            further = measure_parallel(layers, mode, parts, inputs, expected, self.rounds)
        elif parts:
            further = measure_block(layers, parts, inputs[0], expected, self.rounds)
        return {arm: replace(result, **further.get(arm, {})) for arm, result in results.items()}

    def _build_peers(self, share: RankShare, weights: Weights) -> dict[str, Peer]:
        rivals = {}
        for name in self.peers:
            log.info("setting up %s", name)
            try:
                rivals[name] = build_peer(name, share.problem, weights, self.workload.token_counts)
            except UnavailableError as reason:
                warnings.warn(f"the peer {name} is left out: {reason}", stacklevel=2)
        return rivals

    def _prepare(self, arm: str, layer: FusedMoE) -> None:
        if is_captured(layer):
            workload = self.workload
            with nullcontext() if arm == "default" else autotune.tuning():
                layer._executor.prepare(
                    list(workload.token_counts),
                    workload.model.top_k,
                    getattr(torch, workload.dtype),
                )
