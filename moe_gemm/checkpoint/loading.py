"""Builds one rank's layer from a checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from autotune import Device
from moe_gemm.backends.registry import auto_precision
from moe_gemm.checkpoint.conversion import choose_format, named_format, read_as, stated_precision
from moe_gemm.checkpoint.experts import Experts
from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.readers.base import Reader
from moe_gemm.checkpoint.shares import Rank
from moe_gemm.formats.base import Allocator, Matrix, WeightFormat, copy_matrix, zeros_without_memory
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.ops.sharding import format_for_ranks

Layer = TypeVar("Layer")

_KINDS = ("gate", "up", "down")
_SET_BY_CHECKPOINT = ("num_experts", "expert_offset", "biases")


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    """The device with its index, known to exist."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if torch.device(device).type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"device is {device!r}, but torch sees no GPU; pass device='cpu'")
    return torch.empty(0, device=device).device


@contextmanager
def reading_modes() -> Iterator[None]:
    """Sets aside the caller's default device and autocast, which safetensors and we would obey."""
    with (
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


def needs_input_scales(
    weights: WeightFormat, readers: list[Reader], precision: object, device: torch.device
) -> bool:
    """A dead calibration scale must not stop a layer that would never use it."""
    if precision == "auto":
        is_calibrated = any(reader.has_input_scale for reader in readers)
        precision = auto_precision(weights, Device.of(device).arch, has_input_scales=is_calibrated)
    return any(name == precision and row.inputs.is_calibrated for name, row in PRECISIONS.items())


def read_input_scales(experts: Experts) -> tuple[float, float]:
    """Takes each GEMM's largest over all experts, local or not, so that ranks agree."""
    try:
        *fc1, fc2 = (
            max(experts.reader(kind, expert).input_scale() for expert in range(experts.count))
            for kind in experts.kinds
        )
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}. W4A4 needs it; pass input_scales=(fc1, fc2) or precision='w4a16'"
        ) from None
    return max(fc1), fc2


class Share:
    """One rank's part of a layer, with every header checked before any weight is read.

    Attributes:
        format: The format of the layer's weights.
        readers: A reader for each of this rank's matrices.
    """

    def __init__(
        self, experts: Experts, rank: Rank, quantize: bool | str, options: Mapping[str, Any]
    ) -> None:
        wanted = named_format(quantize)
        if fixed := [name for name in _SET_BY_CHECKPOINT if name in options]:
            raise TypeError(
                f"{fixed[0]} cannot be given: it follows from the checkpoint and the rank"
            )
        self.experts, self._rank, self._options = experts, rank, options
        self._local = rank.experts(experts.count)
        sizes = experts.sizes(self._local)
        self.readers = [experts.checked(k, e, sizes) for e in self._local for k in experts.kinds]
        if experts.strays:
            raise experts.strays[0]
        self.format = choose_format(self.readers, wanted, options)
        if all(reader.format == self.format for reader in self.readers):
            self.format = format_for_ranks(self.format, sizes[0], rank.tp_size)
        channels, hidden = rank.channels(sizes[0], self.format), range(sizes[1])
        self._spans = {
            kind: (hidden, channels) if kind == "down" else (channels, hidden)
            for kind in experts.kinds
        }
        self._bytes = len(self.readers) * len(channels) * len(hidden) * self.format.bytes_per_weight

    def options(self, device: torch.device) -> dict[str, Any]:
        """The constructor's keyword arguments: the caller's, and what the checkpoint adds."""
        options = {
            **self._options,
            "num_experts": self.experts.count,
            "expert_offset": self._local.start,
            "activation": self.experts.activation(self._options.get("activation")),
        }
        if options.get("input_scales") is None:
            if options.get("precision", "auto") == "auto":
                schemes = (reader.projection.scheme for reader in self.readers)
                options["precision"] = stated_precision(self.format, schemes)
            if needs_input_scales(self.format, self.readers, options["precision"], device):
                options["input_scales"] = read_input_scales(self.experts)
        biases = tuple(self._bias(kind, device) for kind in _KINDS)
        return options | ({"biases": biases} if any(b is not None for b in biases) else {})

    def _bias(self, kind: str, device: torch.device) -> torch.Tensor | None:
        """The ranks' outputs are summed, so only one of them may add down's bias."""
        if not self.experts.has_bias(kind) or (kind == "down" and self._rank.tp_rank):
            return None
        rows, _ = self._spans[kind]
        return torch.stack([self.experts.reader(kind, e).bias(rows) for e in self._local]).to(
            device
        )

    def _blanks(self, allocate: Allocator) -> dict[str, Matrix]:
        return {
            kind: self.format.blank((len(self._local), *map(len, spans)), allocate)
            for kind, spans in self._spans.items()
        }

    def _fill(self, store: Callable[[str, int, Matrix], object], device: torch.device) -> None:
        """One matrix at a time, and expert by expert, as the files have them."""
        self.experts.files.mapped_limit = int(self._bytes) // 4
        for index, expert in enumerate(self._local):
            for kind, spans in self._spans.items():
                reader = self.experts.reader(kind, expert)
                store(kind, index, read_as(self.format, reader, *spans, device))

    def matrices(self, device: torch.device) -> list[Matrix | None]:
        """The constructor's gate, up and down."""
        stacks = self._blanks(partial(torch.empty, device=device))
        if device.type != "meta":
            self._fill(lambda kind, index, matrix: copy_matrix(matrix, stacks[kind][index]), device)
        return [stacks.get(kind) for kind in _KINDS]

    def build(self, cls: Callable[..., Layer], device: torch.device) -> Layer:
        """The layer, from `FusedMoE` or a subclass."""
        options = self.options(device)
        if device.type != "cpu":
            return cls(*self.matrices(device), **options)
        # A layer copies what it is given. Filling its own storage saves holding the slice twice.
        layer = cls(*map(self._blanks(zeros_without_memory).get, _KINDS), **options)
        self._fill(layer._executor.weights.overwrite, device)  # type: ignore[attr-defined]
        layer._check_stored()  # type: ignore[attr-defined]
        return layer


def build_layer(
    cls: Callable[..., Layer],
    experts: Experts,
    rank: Rank,
    device: torch.device,
    quantize: bool | str,
    options: dict[str, Any],
) -> Layer:
    """Does the work of `FusedMoE.from_checkpoint`."""
    if norms := experts.names.output_norms:
        raise CheckpointError(
            f"{norms[0]} normalises each expert's output before the sum, which a FusedMoE alone "
            "cannot do; load_pretrained does"
        )
    with reading_modes():
        return Share(experts, rank, quantize, options).build(cls, device)
