"""Builds one rank's layer from a checkpoint."""

import os
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any, TypeVar

import torch

from autotune import Device
from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.experts import Experts, find_prefix, group_by_layer
from moe_gemm.checkpoint.files import CheckpointError, Files
from moe_gemm.checkpoint.shares import Rank, nvfp4_bytes
from moe_gemm.nvfp4 import BLOCK, NVFP4Tensor
from moe_gemm.targets import TARGETS

Layer = TypeVar("Layer", bound=torch.nn.Module)

_KINDS = ("gate", "up", "down")
_PARTS = tuple(field.name for field in fields(NVFP4Tensor))
_SET_BY_CHECKPOINT = ("num_experts", "expert_offset", "biases")


def load_layer(
    cls: Callable[..., Layer],
    path: str | os.PathLike[str],
    layer: int | str,
    *,
    ep_rank: int = 0,
    ep_size: int = 1,
    tp_rank: int = 0,
    tp_size: int = 1,
    device: torch.device | str | int | None = None,
    quantize: bool = False,
    **options: Any,
) -> Layer:
    """Reads this rank's slice of one layer's routed experts.

    Args:
        cls: `FusedMoE`, or a subclass.
        path: A folder of safetensors files, or one file.
        layer: The decoder layer's number, or the prefix of its experts' tensors.
        ep_rank: Which share of the experts.
        ep_size: How many shares of the experts there are.
        tp_rank: Which share of each expert's intermediate channels.
        tp_size: How many shares of the channels there are.
        device: The current GPU by default, or the CPU if there is none.
        quantize: Quantise experts that are stored as floats.
        **options: For `cls`. `activation` and `input_scales` replace the checkpoint's.
    """
    rank, target = Rank(ep_rank, ep_size, tp_rank, tp_size), resolve_device(device)
    files = Files(path)
    groups = group_by_layer(files.names)
    prefix = find_prefix(files, groups, layer)
    experts = Experts(files, Config(files.folder), prefix, groups[prefix])
    return build_layer(cls, experts, rank, target, quantize, options)


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """With its index, and known to exist."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but torch sees no GPU; pass device='cpu'")
    return torch.empty(0, device=device).device


def build_layer(
    cls: Callable[..., Layer],
    experts: Experts,
    rank: Rank,
    device: torch.device,
    quantize: bool,
    options: dict[str, Any],
) -> Layer:
    """See `load_layer`."""
    if not isinstance(quantize, bool):
        raise TypeError(f"quantize must be True or False, got {quantize!r}")
    if fixed := [name for name in _SET_BY_CHECKPOINT if name in options]:
        raise TypeError(f"{fixed[0]} cannot be given: it follows from the checkpoint and the rank")
    share = _Share(experts, rank, quantize)
    options = options | {
        "num_experts": experts.count,
        "expert_offset": share.local.start,
        "activation": experts.activation(options.get("activation")),
    }
    if options.get("input_scales") is None and _needs_input_scales(experts, device, options):
        options["input_scales"] = _input_scales(experts)
    biases = tuple(share.bias(kind, device) for kind in _KINDS)
    if any(bias is not None for bias in biases):
        options["biases"] = biases
    return _build_filled(partial(cls, **options), share, device)


def _needs_input_scales(experts: Experts, device: torch.device, options: dict[str, Any]) -> bool:
    """A dead calibration scale must not stop a layer that would never use it."""
    precision = options.get("precision", "auto")
    if precision == "auto":
        target = TARGETS.get(Device.of(device).arch)
        return experts.has_input_scales and target is not None and target.packing.native_fp4
    return bool(precision == "w4a4")


def _input_scales(experts: Experts) -> tuple[float, float]:
    """The largest over all E experts, local or not, so that ranks agree."""
    try:
        *fc1, fc2 = (
            max(experts.matrix(kind, expert).input_scale() for expert in range(experts.count))
            for kind in experts.kinds
        )
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. W4A4 needs it; pass input_scales=(fc1, fc2) or precision='w4a16'"
        ) from None
    return max(fc1), fc2


class _Share:
    """One rank's part of a layer, with every header checked before any weight is read."""

    def __init__(self, experts: Experts, rank: Rank, quantize: bool) -> None:
        self._experts, self._rank = experts, rank
        self.local = rank.experts(experts.count)
        sizes = experts.sizes(self.local)
        self._matrices = {
            kind: [experts.checked(kind, expert, sizes) for expert in self.local]
            for kind in experts.kinds
        }
        if experts.strays:
            raise experts.strays[0]
        floats = [m for ms in self._matrices.values() for m in ms if not m.projection.is_quantized]
        if floats and not quantize:
            raise CheckpointError(
                f"{floats[0].name} is not quantised; pass quantize=True to round it to NVFP4"
            )
        channels, hidden = rank.channels(sizes[0]), range(sizes[1])
        self._spans = {
            kind: (hidden, channels) if kind == "down" else (channels, hidden)
            for kind in experts.kinds
        }
        values = len(self.local) * len(experts.kinds) * len(channels) * len(hidden)
        experts.files.mapped_limit = nvfp4_bytes(values) // 4

    def bias(self, kind: str, device: torch.device) -> torch.Tensor | None:
        """The ranks' outputs are summed, so only one of them may add down's bias."""
        if not self._experts.has_bias(kind) or (kind == "down" and self._rank.tp_rank):
            return None
        rows, _ = self._spans[kind]
        return torch.stack([matrix.bias(rows) for matrix in self._matrices[kind]]).to(device)

    def blanks(self, make: Callable[..., torch.Tensor]) -> dict[str, NVFP4Tensor]:
        """Matrices of the right shapes, from `make(shape, dtype=...)`."""
        count = len(self.local)
        return {
            kind: NVFP4Tensor(
                make((count, len(rows), len(columns) // 2), dtype=torch.uint8),
                make((count, len(rows), len(columns) // BLOCK), dtype=torch.float8_e4m3fn),
                make((count,), dtype=torch.float32),
            )
            for kind, (rows, columns) in self._spans.items()
        }

    def fill(self, targets: dict[str, NVFP4Tensor]) -> None:
        """One matrix at a time, and expert by expert, as the files have them."""
        for index in range(len(self.local)):
            for kind, target in targets.items():
                matrix = self._matrices[kind][index]
                _copy(matrix.read(*self._spans[kind], target.device), target[index])


def _copy(source: NVFP4Tensor, target: NVFP4Tensor) -> None:
    for part in _PARTS:
        getattr(target, part).copy_(getattr(source, part))


def _zeros_without_memory(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def _build_filled(build: Callable[..., Layer], share: _Share, device: torch.device) -> Layer:
    if device.type != "cpu":
        matrices = share.blanks(partial(torch.empty, device=device))
        share.fill(matrices)
        return build(*map(matrices.get, _KINDS))
    # A layer copies what it is given. Filling its own state saves holding the slice twice.
    blanks = share.blanks(_zeros_without_memory)
    layer = build(*map(blanks.get, _KINDS))
    state = layer.state_dict()
    share.fill({kind: NVFP4Tensor(*(state[f"{kind}.{p}"] for p in _PARTS)) for kind in blanks})
    layer.load_state_dict(state)
    return layer
