"""Other people's MoE layers, driven on our weights. Each is imported only when it is asked for."""

import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from moe_gemm._checks import alternatives
from moe_gemm.formats.base import parts_of
from moe_gemm.formats.registry import FORMATS
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.activations import SwiGLU
from moe_gemm.ops.moe import Problem

Variants = Mapping[str, Callable[[], torch.Tensor]]


class UnavailableError(Exception):
    """A peer is not installed, or cannot run this layer."""


class Peer(Protocol):
    """Built from a problem, the row-major weights, and the token counts to be ready for."""

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """Every way that it has of computing the layer. Local ids are from 0; others are above."""


class Driver(NamedTuple):
    """Where a peer's class is, and the layers that it is driven with."""

    path: str
    formats: Collection[str]
    size_multiple: int = 16
    only_swiglu: bool = True


PEERS = {
    "humming": Driver("humming_peer.Humming", ("nvfp4", "mxfp4", "fp8")),
    "deepgemm": Driver("deepgemm_peer.DeepGemm", ("fp8",), size_multiple=128),
    "vllm": Driver("vllm_peer.VllmTriton", ("fp8", "fp8_channel", "fp8_tensor", "bf16")),
    "ogs": Driver("ogs_peer.MatmulOgs", ("bf16",)),
    "torch": Driver("torch_peer.GroupedMatmul", FORMATS, only_swiglu=False),
}


def peers_for(weights: str) -> tuple[str, ...]:
    """All that take a format."""
    return tuple(name for name, driver in PEERS.items() if weights in driver.formats)


def bounds(problem: Problem) -> dict[str, float]:
    """Peers round at other places than we do and promise no bound, so they only have to be right.

    They are judged against unrounded activations, and two roundings to FP8 cost about 0.045.
    """
    if problem.inputs.is_quantized:
        return {"overall": 0.07, "per_row": 0.15}
    return {"overall": 0.02, "per_row": 0.05}


def _rejection(driver: Driver, problem: Problem) -> str | None:
    if problem.weights not in driver.formats:
        return f"it is driven with --weights {alternatives(driver.formats)} only"
    if problem.inputs.is_calibrated or problem.dtype != "bfloat16":
        return "it is driven with a bfloat16 x, and without W4A4"
    if problem.biased:
        return "it is driven without biases"
    if driver.only_swiglu and problem.activation != SwiGLU():
        return "it is driven with plain SwiGLU only"
    multiple = max(driver.size_multiple, problem.format.shard_multiple if driver.only_swiglu else 1)
    if problem.hidden % multiple or problem.intermediate % multiple:
        return f"it needs sizes that are multiples of {multiple}"
    return None


def build_peer(name: str, problem: Problem, weights: Weights, token_counts: Sequence[int]) -> Peer:
    """Raises `UnavailableError` with the reason."""
    if reason := _rejection(PEERS[name], problem):
        raise UnavailableError(reason)
    if weights.device.type != "cuda":
        raise UnavailableError("it needs a GPU")
    module, class_name = PEERS[name].path.split(".")
    try:
        peer_class = getattr(importlib.import_module(f"{__name__}.{module}"), class_name)
    except ImportError as error:
        raise UnavailableError(f"{error.name} is not installed") from error
    peer: Peer = peer_class(problem, weights, token_counts)
    return peer


def local_map(problem: Problem, device: torch.device) -> torch.Tensor | None:
    """Each id's local expert or -1, as vLLM's kernels take it. None if all are local."""
    experts = torch.arange(problem.num_experts, dtype=torch.int32, device=device)
    is_split = problem.local_experts < problem.num_experts
    return experts.where(experts < problem.local_experts, -1) if is_split else None


def stacked_parts(weights: Weights) -> list[list[torch.Tensor]]:
    """FC1's and FC2's codes and scales, with gate's rows before up's."""
    matrices = weights.row_major()
    gate, up, down = (parts_of(matrices[name])[:2] for name in ("gate", "up", "down"))
    return [[torch.cat(pair, 1) for pair in zip(gate, up, strict=True)], list(down)]
