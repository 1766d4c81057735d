"""Tells an engine's operator which layers we run, and why not the others."""

import logging
from collections import Counter
from typing import NamedTuple

import torch

from autotune.keys import buckets_up_to
from moe_gemm import FusedMoE
from moe_gemm.settings import read_settings


class UnsupportedError(RuntimeError):
    """We cannot run a layer. The message is the reason."""


class Calls(NamedTuple):
    """The calls that an engine can make of a layer, as `FusedMoE.warmup` takes them."""

    max_tokens: int
    top_k: int
    dtype: torch.dtype
    expert_major: bool = False


class StartupReport:
    """One process's layers. `log` must be a logger that the engine prints."""

    def __init__(self, engine: str, log: logging.Logger) -> None:
        self._engine, self._log = engine, log
        self._awaited = 0
        self._declined: Counter[str] = Counter()
        self._taken: Counter[str] = Counter()
        self._sizes: dict[tuple[str, str, Calls], list[bool]] = {}

    def hooks_moved(self, version: str, tested: str, cause: object) -> None:
        """For an engine that the plug-in cannot attach to. Raises under `MOE_GEMM_STRICT=1`."""
        self._refuse(
            f"moe-gemm cannot plug into {self._engine} {version}, whose hooks have moved "
            f"({cause}). It is tested with {tested}"
        )

    def decline(self, name: str, reason: object) -> None:
        """Logs each reason once. Raises under `MOE_GEMM_STRICT=1`."""
        if not self._declined[str(reason)]:
            self._refuse(f"moe-gemm cannot run {name} and the layers like it: {reason}")
        self._declined[str(reason)] += 1

    def expect(self) -> None:
        """Notes a layer that we will run, while the model is being built."""
        self._awaited += 1

    def warm_up(self, layer: FusedMoE, weights: str, *kinds: Calls) -> None:
        """Readies an expected layer, whose format is `weights`. The last logs the summary."""
        for calls in kinds:
            layer.warmup(*calls[:3], expert_major=calls.expert_major)
            if (key := (repr(layer), weights, calls)) not in self._sizes:
                self._sizes[key] = _tuned_sizes(layer, calls)
        self._taken[f"{weights} as {layer.precision} on the {layer.backend} backend"] += 1
        self._awaited -= 1
        if not self._awaited:
            self._summarize()

    def _refuse(self, message: str) -> None:
        if read_settings().strict:
            raise UnsupportedError(f"{message}. MOE_GEMM_STRICT=1 makes that an error")
        self._log.warning("%s. %s's own kernels run instead.", message, self._engine)

    def _summarize(self) -> None:
        taken = self._taken.total()
        sizes = [is_tuned for sizes in self._sizes.values() for is_tuned in sizes]
        self._log.info(
            "moe-gemm runs %d of %d MoE layers (%s); %d of %d batch sizes are tuned.",
            taken,
            taken + self._declined.total(),
            ", ".join(f"{count} {kind}" for kind, count in self._taken.items()),
            sum(sizes),
            len(sizes),
        )
        # A draft model for speculative decoding gets a line of its own.
        for record in (self._declined, self._taken, self._sizes):
            record.clear()


def _tuned_sizes(layer: FusedMoE, calls: Calls) -> list[bool]:
    reports = (
        layer.explain(tokens, calls.top_k, calls.dtype, expert_major=calls.expert_major)
        for tokens in buckets_up_to(calls.max_tokens)
    )
    return [all(op["source"] != "default" for op in report.values()) for report in reports]
