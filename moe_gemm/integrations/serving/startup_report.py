"""Tells an engine's operator which layers we run, and why not the others."""

import logging
from collections import Counter
from typing import Any, NamedTuple

import torch

from autotune import Device
from autotune.keys import buckets_up_to
from moe_gemm import FusedMoE
from moe_gemm.formats.registry import FORMATS
from moe_gemm.integrations.serving.options import plugin_settings
from moe_gemm.integrations.serving.tuning import tuning_alone

_TIMED_ARCHS = ("sm_90",)
"""Where our kernels have been timed against the engines' own."""
_NOTABLE_BYTES = 1 << 29


class UnsupportedError(RuntimeError):
    """We cannot run a layer. The message is the reason."""


class Calls(NamedTuple):
    """The calls that an engine can make of a layer, as `FusedMoE.warmup` takes them."""

    max_tokens: int
    top_k: int
    dtype: torch.dtype
    expert_major: bool = False


class StartupReport:
    """Counts one process's layers, and warms up those that we run.

    `log` must be a logger that the engine prints.
    """

    def __init__(self, engine: str, log: logging.Logger) -> None:
        self._engine, self._log = engine, log
        self._awaited = 0
        self._padding_bytes = 0.0
        self._declined: Counter[str] = Counter()
        self._taken: Counter[str] = Counter()
        self._sizes: dict[tuple[str, str, Calls], list[bool]] = {}

    def hooks_moved(self, version: str, tested: str, cause: object) -> None:
        """Reports an engine that the plug-in cannot attach to. Raises if our layer is required."""
        self._refuse(
            f"moe-gemm cannot plug into {self._engine} {version}, whose hooks have moved "
            f"({cause}). It is tested with {tested}"
        )

    def decline(self, name: str, reason: object) -> None:
        """Logs each reason once. Raises if our layer is required."""
        if not self._declined[str(reason)]:
            self._refuse(f"moe-gemm cannot run {name} and the layers like it: {reason}")
        self._declined[str(reason)] += 1

    def expect(self) -> None:
        """Notes a layer that we will run, while the model is being built."""
        self._awaited += 1

    def warm_up(self, layer: FusedMoE, weights: str, *kinds: Calls) -> None:
        """Readies an expected layer, whose format is `weights`. The last logs the summary."""
        for calls in kinds:
            if (key := (repr(layer), weights, calls)) in self._sizes:
                _warm_up(layer, calls)
            else:
                self._sizes[key] = self._warm_up_first(layer, calls)
        self._taken[f"{weights} as {layer.precision} on the {layer.backend} backend"] += 1
        self._padding_bytes += _padding_bytes(layer, weights)
        self._awaited -= 1
        if not self._awaited:
            self._summarize(Device.of(layer.device))

    def _warm_up_first(self, layer: FusedMoE, calls: Calls) -> list[bool]:
        """Layers of one shape share their rows, so only the first of them is tuned."""
        if plugin_settings().tunes and any(map(_needs_tuning, _choices(layer, calls))):
            self._log.info("moe-gemm is tuning its layer, or waiting for the rank that does.")
            with tuning_alone():
                _warm_up(layer, calls)
        else:
            _warm_up(layer, calls)
        return [all(op["source"] != "default" for op in ops) for ops in _choices(layer, calls)]

    def _refuse(self, message: str) -> None:
        if plugin_settings().is_required:
            raise UnsupportedError(
                f"{message}. MOE_GEMM_REQUIRE=1 or MOE_GEMM_STRICT=1 makes that an error"
            )
        self._log.warning("%s. %s's own kernels run instead.", message, self._engine)

    def _summarize(self, card: Device) -> None:
        taken = self._taken.total()
        sizes = [is_tuned for sizes in self._sizes.values() for is_tuned in sizes]
        notes = ""
        if card.sm_count and card.arch not in _TIMED_ARCHS:
            notes += f" Its kernels have never been timed on {card.arch}, and may be slower."
        if self._padding_bytes >= _NOTABLE_BYTES:
            notes += f" Padding adds {self._padding_bytes / 2**30:.1f} GiB to their weights."
        self._log.info(
            "moe-gemm runs %d of %d MoE layers (%s); %d of %d batch sizes are tuned.%s",
            taken,
            taken + self._declined.total(),
            ", ".join(f"{count} {kind}" for kind, count in self._taken.items()),
            sum(sizes),
            len(sizes),
            notes,
        )
        # A draft model for speculative decoding gets a line of its own.
        for record in (self._declined, self._taken, self._sizes):
            record.clear()
        self._padding_bytes = 0


def _padding_bytes(layer: FusedMoE, weights: str) -> float:
    """What the layer stores beyond its weights, since the kernels read whole tiles."""
    count = layer.local_experts * layer.hidden_size * layer.intermediate_size
    needed = count * (3 if layer.activation.gated else 2) * FORMATS[weights].bytes_per_weight
    return sum(tensor.nbytes for tensor in layer.expert_tensors()) - needed


def _warm_up(layer: FusedMoE, calls: Calls) -> None:
    layer.warmup(*calls[:3], expert_major=calls.expert_major)


def _choices(layer: FusedMoE, calls: Calls) -> list[list[dict[str, Any]]]:
    """For each batch size, what `explain` says of the layer and of its two GEMMs."""
    reports = (
        layer.explain(tokens, calls.top_k, calls.dtype, expert_major=calls.expert_major)
        for tokens in buckets_up_to(calls.max_tokens)
    )
    return [list(report.values()) for report in reports]


def _needs_tuning(ops: list[dict[str, Any]]) -> bool:
    return any(op["source"] == "default" or op["stale"] for op in ops)
