"""Builds one rank's layer from a checkpoint."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from autotune import Device
from moe_gemm.backends.registry import auto_precision
from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.experts import Experts, find_prefix, group_by_layer
from moe_gemm.checkpoint.files import CheckpointError, Files
from moe_gemm.checkpoint.projection import Projection
from moe_gemm.checkpoint.shares import Rank, nvfp4_bytes
from moe_gemm.formats.base import Matrix, copy_matrix
from moe_gemm.formats.nvfp4 import BLOCK, NVFP4, NVFP4Tensor

if TYPE_CHECKING:
    from moe_gemm.modules.fused_moe import FusedMoE

Layer = TypeVar("Layer", bound="FusedMoE")

_KINDS = ("gate", "up", "down")
_SET_BY_CHECKPOINT = ("num_experts", "expert_offset", "biases")


def find_experts(path: str | os.PathLike[str], layer: int | str) -> Experts:
    """Those of a layer number, or of a prefix."""
    files = Files(path)
    groups = group_by_layer(files.names)
    prefix = find_prefix(files, groups, layer)
    return Experts(files, Config(files.folder), prefix, groups[prefix])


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
    """See `FusedMoE.from_checkpoint`."""
    if not isinstance(quantize, bool):
        raise TypeError(f"quantize must be True or False, got {quantize!r}")
    if fixed := [name for name in _SET_BY_CHECKPOINT if name in options]:
        raise TypeError(f"{fixed[0]} cannot be given: it follows from the checkpoint and the rank")
    share = _Share(experts, rank, quantize, options)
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


def stays_plain(floats: Projection, options: dict[str, Any]) -> bool:
    """Whether unquantised weights make a bfloat16 layer. Nothing is rounded unasked."""
    precision = options.get("precision", "auto")
    if precision == "auto" and options.get("input_scales") is None:
        return floats.files.header(floats.name("weight")).dtype == "BF16"
    return bool(precision == "bf16")


def _needs_input_scales(experts: Experts, device: torch.device, options: dict[str, Any]) -> bool:
    """A dead calibration scale must not stop a layer that would never use it."""
    precision = options.get("precision", "auto")
    if precision == "auto":
        return (
            auto_precision(NVFP4, Device.of(device).arch, has_input_scales=experts.has_input_scales)
            == "w4a4"
        )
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

    def __init__(
        self, experts: Experts, rank: Rank, quantize: bool, options: dict[str, Any]
    ) -> None:
        self._experts, self._rank = experts, rank
        self.local = rank.experts(experts.count)
        sizes = experts.sizes(self.local)
        self._matrices = {
            kind: [experts.checked(kind, expert, sizes) for expert in self.local]
            for kind in experts.kinds
        }
        if experts.strays:
            raise experts.strays[0]
        self._is_plain = self._choose_plain(quantize, options)
        channels, hidden = rank.channels(sizes[0]), range(sizes[1])
        self._spans = {
            kind: (hidden, channels) if kind == "down" else (channels, hidden)
            for kind in experts.kinds
        }
        values = len(self.local) * len(experts.kinds) * len(channels) * len(hidden)
        size = values * torch.bfloat16.itemsize if self._is_plain else nvfp4_bytes(values)
        experts.files.mapped_limit = size // 4

    def _choose_plain(self, quantize: bool, options: dict[str, Any]) -> bool:
        matrices = [matrix for matrices in self._matrices.values() for matrix in matrices]
        floats = [matrix for matrix in matrices if not matrix.projection.is_quantized]
        if quantize or not floats:
            return False
        is_mixed = len(floats) < len(matrices)
        for matrix in floats:
            if is_mixed or not stays_plain(matrix.projection, options):
                dtype = self._experts.files.header(matrix.name).dtype
                other = "" if is_mixed else ", or precision='bf16' for a bfloat16 layer"
                raise CheckpointError(
                    f"{matrix.name} is {dtype}, not quantised; "
                    f"pass quantize=True to round it to NVFP4{other}"
                )
        return True

    def bias(self, kind: str, device: torch.device) -> torch.Tensor | None:
        """The ranks' outputs are summed, so only one of them may add down's bias."""
        if not self._experts.has_bias(kind) or (kind == "down" and self._rank.tp_rank):
            return None
        rows, _ = self._spans[kind]
        return torch.stack([matrix.bias(rows) for matrix in self._matrices[kind]]).to(device)

    def blanks(self, make: Callable[..., torch.Tensor]) -> dict[str, Matrix]:
        """Matrices of the right shapes, from `make(shape, dtype=...)`."""
        count = len(self.local)

        def blank(rows: int, columns: int) -> Matrix:
            if self._is_plain:
                return make((count, rows, columns), dtype=torch.bfloat16)
            return NVFP4Tensor(
                make((count, rows, columns // 2), dtype=torch.uint8),
                make((count, rows, columns // BLOCK), dtype=torch.float8_e4m3fn),
                make((count,), dtype=torch.float32),
            )

        return {kind: blank(*map(len, spans)) for kind, spans in self._spans.items()}

    def fill(self, store: Callable[[str, int, Matrix], object], device: torch.device) -> None:
        """One matrix at a time, and expert by expert, as the files have them."""
        for index in range(len(self.local)):
            for kind, spans in self._spans.items():
                matrix = self._matrices[kind][index]
                read = matrix.floats if self._is_plain else matrix.read
                store(kind, index, read(*spans, device))


def _zeros_without_memory(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.zeros((), dtype=dtype, device="cpu").expand(shape)


def _build_filled(build: Callable[..., Layer], share: _Share, device: torch.device) -> Layer:
    if device.type != "cpu":
        stacks = share.blanks(partial(torch.empty, device=device))
        share.fill(lambda kind, index, matrix: copy_matrix(matrix, stacks[kind][index]), device)
        return build(*map(stacks.get, _KINDS))
    # A layer copies what it is given. Filling its own storage saves holding the slice twice.
    layer = build(*map(share.blanks(_zeros_without_memory).get, _KINDS))
    share.fill(layer._executor.weights.overwrite, device)
    return layer
