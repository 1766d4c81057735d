"""Runs every rank's share of a workload in turn, on one device."""

import logging
import tempfile
import warnings
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch

import autotune
from bench_moe.measure import Measurement, make_inputs, measure_rank
from bench_moe.peers import Peer, UnavailableError, build_peer
from bench_moe.ranks import arm_settings, build_experts
from moe_gemm import FusedMoE
from moe_gemm.cutedsl_backend import CuteDslBackend
from moe_gemm.weights import Weights
from moe_gemm.workloads import Share, Workload

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    """A workload and how it is measured."""

    workload: Workload
    device: torch.device
    backend: str
    arms: tuple[str, ...]
    peers: tuple[str, ...]
    routing: str
    rounds: int
    seed: int

    def run(self) -> dict[tuple[int, str], list[Measurement]]:
        """Every rank's measurement, by token count and arm."""
        measurements: dict[tuple[int, str], list[Measurement]] = defaultdict(list)
        with tempfile.TemporaryDirectory() as folder:
            for _, shares in groupby(self.workload.shares(), lambda share: share.problem):
                self._run_alike(list(shares), Path(folder) / "empty.csv", measurements)
        return measurements

    def _run_alike(
        self,
        shares: list[Share],
        empty_table: Path,
        measurements: dict[tuple[int, str], list[Measurement]],
    ) -> None:
        log.info("building the weights of rank %d", shares[0].rank)
        experts = build_experts(shares[0].problem, self.backend, self.device, self.seed)
        settings = {arm: arm_settings(arm, empty_table) for arm in self.arms}
        counts = self.workload.token_counts
        rivals = self._build_peers(shares[0], experts.original)
        for share in shares:
            arms = {
                arm: experts.layer._sharing_weights(share.expert_offset, settings[arm])
                for arm in self.arms
            }
            for arm, layer in arms.items():
                self._prepare(arm, layer)
            for done, tokens in enumerate(counts, 1):
                log.info("rank %d: %d tokens (%d of %d)", share.rank, tokens, done, len(counts))
                # The memory of earlier graphs is released only here, never during a capture.
                torch.cuda.empty_cache()
                inputs = make_inputs(self.workload, self.routing, tokens, self.device, self.seed)
                try:
                    results = measure_rank(
                        arms, rivals, experts.original, share, inputs, self.rounds
                    )
                except autotune.MismatchError as error:
                    error.add_note(f"on rank {share.rank} at {tokens} tokens")
                    raise
                for arm, measurement in results.items():
                    measurements[tokens, arm].append(measurement)

    def _build_peers(self, share: Share, weights: Weights) -> dict[str, Peer]:
        rivals = {}
        for name in self.peers:
            log.info("setting up %s", name)
            try:
                rivals[name] = build_peer(name, share.problem, weights, self.workload.token_counts)
            except UnavailableError as reason:
                warnings.warn(f"the peer {name} is left out: {reason}", stacklevel=2)
        return rivals

    def _prepare(self, arm: str, layer: FusedMoE) -> None:
        if isinstance(layer._backend, CuteDslBackend):
            workload = self.workload
            with nullcontext() if arm == "default" else autotune.tuning():
                layer._backend.prepare(
                    list(workload.token_counts),
                    workload.model.top_k,
                    getattr(torch, workload.dtype),
                )
