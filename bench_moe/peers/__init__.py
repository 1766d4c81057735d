"""Other people's MoE layers, driven on our weights. Each is imported only when it is asked for."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch

from moe_gemm.formats.storage import Weights
from moe_gemm.ops.moe import Problem

PEERS = {"humming": "humming_peer.Humming", "torch": "torch_peer.GroupedMatmul"}
MAX_RELATIVE_ERROR, MAX_ROW_ERROR = 0.02, 0.05
"""Peers round at other places than we do and promise no bound, so they only have to be right."""

Variants = Mapping[str, Callable[[], torch.Tensor]]


class UnavailableError(Exception):
    """A peer is not installed, or cannot run this layer."""


class Peer(Protocol):
    """Built from a problem, the row-major weights, and the token counts to be ready for."""

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """Every way that it has of computing the layer. Local ids are from 0; others are above."""


def build_peer(name: str, problem: Problem, weights: Weights, token_counts: Sequence[int]) -> Peer:
    """Raises `UnavailableError` with the reason."""
    if weights.device.type != "cuda":
        raise UnavailableError("it needs a GPU")
    if problem.w4a4 or problem.dtype != "bfloat16":
        raise UnavailableError("it is driven with bfloat16 activations only")
    if problem.biased:
        raise UnavailableError("it is driven without biases")
    if problem.precision == "bf16" and name != "torch":
        raise UnavailableError("it takes quantised weights only")
    module, class_name = PEERS[name].split(".")
    try:
        peer_class = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
    except ImportError as error:
        raise UnavailableError(f"{error.name} is not installed") from error
    peer: Peer = peer_class(problem, weights, token_counts)
    return peer
