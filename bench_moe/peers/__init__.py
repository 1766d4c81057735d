"""Other people's MoE layers, driven on our weights. Each is imported only in its own process."""

import importlib.util
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch

from autotune import Device
from moe_gemm._checks import alternatives
from moe_gemm.formats.base import parts_of
from moe_gemm.formats.registry import FORMATS
from moe_gemm.formats.storage import Weights
from moe_gemm.ops.activations import SwiGLU
from moe_gemm.ops.moe import Problem

Variants = Mapping[str, Callable[[], torch.Tensor]]
STAND_INS = {"fp12": "bf16"}
"""No peer reads these formats. Each holds another's values exactly, so peers get that one."""
_MODULES = {"humming-kernels": "humming", "flashinfer-python": "flashinfer"}


class Peer(Protocol):
    """Built from a problem, the row-major weights, and the token counts to be ready for."""

    def variants(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Variants:
        """Returns its ways to compute the layer. Local ids are from 0, and others are above."""


class Reach(NamedTuple):
    """Where a peer runs a format: beside which precisions, and on which major architectures.

    An empty field sets no limit.
    """

    precisions: tuple[str, ...] = ()
    majors: tuple[int, ...] = ()

    def has_card(self, card: Device) -> bool:
        """A CPU passes, since it is turned down for a plainer reason."""
        return not (self.majors and card.sm_count) or int(card.arch[3:-1]) in self.majors


class Driver(NamedTuple):
    """Where a peer's class is, what it needs, and the layers that it is driven with."""

    path: str
    packages: tuple[str, ...]
    formats: Mapping[str, Reach]
    size_multiple: int = 16
    only_swiglu: bool = True
    splits_experts: bool = True
    needs_gpu: bool = True


def _flashinfer(name: str, splits_experts: bool = True, **formats: Reach) -> Driver:
    path = f"{__name__}.flashinfer_{name}"
    return Driver(path, ("flashinfer-python",), formats, 128, splits_experts=splits_experts)


_ANY, _HOPPER, _W8A8 = Reach(), Reach(majors=(9,)), Reach(("w8a8",))
_HOPPER_A16, _HOPPER_FP8 = Reach(("w4a16",), (9,)), Reach(("w8a8",), (9,))
PEERS = {
    "humming": Driver(
        f"{__name__}.humming_peer:Humming",
        ("humming-kernels", "vllm"),
        dict.fromkeys(("nvfp4", "mxfp4", "int4", "int4_g128", "fp8"), _ANY),
    ),
    "deepgemm": Driver(f"{__name__}.deepgemm_peer:DeepGemm", ("vllm",), {"fp8": _W8A8}, 128),
    "vllm": Driver(
        f"{__name__}.vllm_peer:VllmTriton",
        ("vllm",),
        dict.fromkeys(("fp8", "fp8_channel", "fp8_tensor"), _W8A8)
        | dict.fromkeys(("int4", "int4_g128", "bf16"), _ANY),
    ),
    "ogs": Driver(f"{__name__}.ogs_peer:MatmulOgs", ("vllm",), {"bf16": _ANY}),
    "fi_trtllm": _flashinfer("blackwell:TensorRTLLM", nvfp4=Reach(("w4a4",), (10,))),
    "fi_cutedsl": _flashinfer("blackwell:CuTeDSL", nvfp4=Reach(("w4a4",), (10,))),
    "fi_b12x": _flashinfer("blackwell:B12x", nvfp4=Reach(("w4a4",), (12,))),
    "fi_cutlass": _flashinfer(
        "cutlass:Cutlass",
        nvfp4=Reach(("w4a4",), (10, 12)),
        mxfp4=_HOPPER,
        fp8=_HOPPER_FP8,
        bf16=Reach(majors=(9, 10, 12)),
    ),
    "fi_sm90": _flashinfer("hopper:Sm90CuTeDSL", bf16=_HOPPER),
    "fi_colonels": _flashinfer("hopper:Colonels", fp8=_HOPPER_FP8, bf16=_HOPPER),
    "fi_frost": _flashinfer(
        "hopper:Frost", splits_experts=False, nvfp4=_HOPPER_A16, mxfp4=_HOPPER_A16, int4=_HOPPER
    ),
    "torch": Driver(
        f"{__name__}.torch_peer:GroupedMatmul",
        (),
        dict.fromkeys(FORMATS, _ANY),
        only_swiglu=False,
        needs_gpu=False,
    ),
}


def _other_layers(driver: Driver, problem: Problem, card: Device) -> str | None:
    """Says which layers or cards a peer is for, if not for this one."""
    reach = driver.formats.get(STAND_INS.get(problem.weights, problem.weights))
    if reach is None:
        return f"it is driven with --weights {alternatives(driver.formats)} only"
    if reach.precisions and problem.precision not in reach.precisions:
        return f"it runs these weights as {alternatives(reach.precisions)} only"
    if not reach.has_card(card):
        return f"it runs these weights on {alternatives([f'sm_{m}x' for m in reach.majors])} only"
    return None


def peers_for(problem: Problem, card: Device) -> list[str]:
    """Returns the peers that are made for a layer's format and precision on a card."""
    return [name for name, driver in PEERS.items() if not _other_layers(driver, problem, card)]


def why_left_out(name: str, problem: Problem, card: Device) -> str | None:
    """Returns why a peer cannot take part, or None. It imports none of the peer."""
    driver = PEERS[name]
    if reason := _other_layers(driver, problem, card):
        return reason
    if problem.dtype != "bfloat16" or problem.biased:
        return "it is driven with a bfloat16 x and without biases"
    if driver.only_swiglu and problem.activation != SwiGLU():
        return "it is driven with plain SwiGLU only"
    multiple = max(driver.size_multiple, problem.format.shard_multiple if driver.only_swiglu else 1)
    if problem.hidden % multiple or problem.intermediate % multiple:
        return f"it needs sizes that are multiples of {multiple}"
    if not driver.splits_experts and problem.local_experts < problem.num_experts:
        return "it has no expert parallelism"
    if driver.needs_gpu and not card.sm_count:
        return "it needs a GPU"
    absent = [p for p in driver.packages if not importlib.util.find_spec(_MODULES.get(p, p))]
    return f"it needs pip install {' '.join(absent)}" if absent else None


def local_map(problem: Problem, device: torch.device) -> torch.Tensor | None:
    """Returns each id's local expert or -1, as vLLM's kernels take it. None if all are local."""
    experts = torch.arange(problem.num_experts, dtype=torch.int32, device=device)
    is_split = problem.local_experts < problem.num_experts
    return experts.where(experts < problem.local_experts, -1) if is_split else None


def stacked_parts(weights: Weights, first: str = "gate") -> list[list[torch.Tensor]]:
    """Returns FC1's and FC2's codes and scales. FC1 has all of `first`'s rows, then the other's."""
    matrices = weights.row_major()
    halves = (parts_of(matrices[name])[:2] for name in sorted(("gate", "up"), key=first.__ne__))
    fc1 = [torch.cat(pair, 1) for pair in zip(*halves, strict=True)]
    return [fc1, list(parts_of(matrices["down"])[:2])]


def typed_scales(scales: torch.Tensor) -> torch.Tensor:
    """Gives MXFP4's scales, which we hold as bytes, torch's type for them."""
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
