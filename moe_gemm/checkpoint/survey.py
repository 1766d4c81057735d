"""Walks a whole checkpoint on the CPU, and collects every fault instead of stopping at one."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import product
from typing import NamedTuple

from moe_gemm.checkpoint import dense
from moe_gemm.checkpoint.conversion import (
    UnaskedRoundingError,
    choose_format,
    named_format,
    stated_precision,
)
from moe_gemm.checkpoint.experts import Experts
from moe_gemm.checkpoint.files import CheckpointError
from moe_gemm.checkpoint.loading import needs_input_scales, reading_modes, resolve_device
from moe_gemm.checkpoint.namings import without_numbers
from moe_gemm.checkpoint.readers.base import Reader
from moe_gemm.checkpoint.readers.registry import reader_for
from moe_gemm.checkpoint.source import Checkpoint
from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.bf16 import BF16
from moe_gemm.formats.precisions import PRECISIONS

_ROUTER = re.compile(r"(.+)\.(?:gate|router|router\.layer)\.weight")


class LayerSummary(NamedTuple):
    """What equal layers have in common."""

    experts: int
    intermediate: int
    hidden: int
    kinds: tuple[str, ...]
    bias_kinds: tuple[str, ...]
    activation: str
    stored_as: tuple[str, ...]
    format: WeightFormat
    has_input_scales: bool
    precision: str
    """The one that was asked for, or else the one that the checkpoint states, or `auto`."""


class Survey:
    """Takes the steps of loading with a `precision` and `quantize`, but keeps nothing.

    Attributes:
        faults: What would stop loading: a message for each cause.
        linear_faults: For the causes that lie in a linear layer outside the experts, its weight.
        notes: What would not stop loading, but is worth knowing.
        layers: By prefix, those that a whole model has and whose sizes could be read.
        other_bytes: The stored size of all that is not a routed expert.
        is_whole_model: Whether it seems to hold more than some layers.
    """

    def __init__(self, path: str | os.PathLike[str], precision: str, quantize: bool | str) -> None:
        self.faults: dict[str, str] = {}
        self.linear_faults: dict[str, str] = {}
        self.notes: dict[str, str] = {}
        self.layers: dict[str, LayerSummary] = {}
        self.other_bytes, self.is_whole_model = 0, False
        self._precision, self._wanted = precision, named_format(quantize)
        self._unused: str | None = None
        with warnings.catch_warnings(record=True) as caught, reading_modes(), self._noting():
            warnings.simplefilter("always", UserWarning)
            self._walk(Checkpoint(path))
        self.notes |= {str(warning.message): str(warning.message) for warning in caught}

    def excuse_unused(self, is_used: Callable[[str], bool]) -> None:
        """Turns the faults of linear layers that the model has no place for into notes."""
        for cause, weight in self.linear_faults.items():
            if not is_used(weight):
                text = f"a tensor that is never used would not load: {self.faults.pop(cause)}"
                self.notes.setdefault("unused", text)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            if self._unused:
                self.notes.setdefault(self._unused, f"{self._unused}: {error}")
            else:
                self.faults.setdefault(error.cause, str(error))

    @contextmanager
    def _excusing(self, reason: str | None) -> Iterator[None]:
        """With a reason, the faults within are one note, which gives the first of them."""
        outer, self._unused = self._unused, self._unused or reason
        with self._noting():
            yield
        self._unused = outer

    def _within(self, checkpoint: Checkpoint, name: str) -> AbstractContextManager[None]:
        is_spare = checkpoint.is_spare(name)
        return self._excusing(
            "a prediction head, which the model does without, would not load" if is_spare else None
        )

    def _walk(self, checkpoint: Checkpoint) -> None:
        self._check_other_tensors(checkpoint)
        for path in checkpoint.files.unindexed:
            self.notes[path.name] = (
                f"{path.name} is not in the index, so it is not checked, and only from_checkpoint "
                "looks there. To check it, name it in place of the folder"
            )
        checkpoint.require_experts()
        self._check_no_layer_is_lost(checkpoint)
        for prefix in checkpoint.layers:
            with self._within(checkpoint, prefix):
                self._check_layer(checkpoint.experts(prefix))

    def _check_other_tensors(self, checkpoint: Checkpoint) -> None:
        files, sizes = checkpoint.files, {}
        for name in checkpoint.other_names:
            with self._within(checkpoint, name):
                sizes[name] = files.header(name).nbytes
        self.other_bytes = sum(sizes.values())
        self.is_whole_model = files.path.is_dir() and any("embed" in name for name in sizes)
        broken = {name.rpartition(".")[0] for name in checkpoint.other_names if name not in sizes}
        intact = [name for name in sizes if name.rpartition(".")[0] not in broken]
        for linear in dense.sort_tensors(files, checkpoint.config, intact)[1]:
            known = len(self.faults)
            with self._within(checkpoint, linear.stem):
                self._check_values(reader_for(linear))
            self.linear_faults |= dict.fromkeys([*self.faults][known:], f"{linear.stem}weight")

    def _check_no_layer_is_lost(self, checkpoint: Checkpoint) -> None:
        """Only its router tells a layer that has lost all its experts from a dense one."""
        patterns = set(map(without_numbers, checkpoint.layers))
        for router in filter(None, map(_ROUTER.fullmatch, checkpoint.files.names)):
            for prefix in (f"{router[1]}.experts", router[1]):
                if without_numbers(prefix) in patterns and prefix not in checkpoint.layers:
                    with self._within(checkpoint, prefix):
                        raise CheckpointError(
                            f"{prefix}.* are all missing, though {router[0]} routes to them"
                        )

    def _check_values(self, reader: Reader) -> None:
        _ = reader.shape
        for check in reader.checks():
            with self._noting():
                check()

    def _check_layer(self, experts: Experts) -> None:
        for stray in experts.strays:
            with self._noting():
                raise stray
        if experts.names.output_norms:
            self.notes["norm"] = (
                "each expert's output is normalised, so only load_pretrained loads these experts"
            )
        activation = "unknown activation"
        with self._noting():
            activation = str(experts.activation())
        sizes = experts.sizes(range(experts.count))
        bias_kinds = tuple(filter(experts.has_bias, experts.kinds))
        readers = self._check_matrices(experts, sizes, bias_kinds)
        weights = self._format(readers)
        self._check_input_scales(weights, readers)
        stated = stated_precision(weights, (reader.projection.scheme for reader in readers))
        if not self._unused:
            self.layers[experts.prefix] = LayerSummary(
                experts.count,
                *sizes,
                experts.kinds,
                bias_kinds,
                activation,
                tuple(sorted({reader.title for reader in readers})),
                weights,
                any(reader.has_input_scale for reader in readers),
                stated if self._precision == "auto" else self._precision,
            )

    def _check_matrices(
        self, experts: Experts, sizes: tuple[int, int], bias_kinds: tuple[str, ...]
    ) -> list[Reader]:
        """Returns the readers of those whose headers are in order."""
        readers = []
        for expert, kind in product(range(experts.count), experts.kinds):
            with self._noting():
                readers.append(reader := experts.checked(kind, expert, sizes))
                self._check_values(reader)
                if kind in bias_kinds:
                    reader.bias(reader.spans[0])
        return readers

    def _format(self, readers: list[Reader]) -> WeightFormat:
        try:
            return choose_format(readers, self._wanted, {"precision": self._precision})
        except UnaskedRoundingError as error:
            self.notes.setdefault("rounding", str(error))
            return BF16

    def _check_input_scales(self, weights: WeightFormat, readers: list[Reader]) -> None:
        is_needed = needs_input_scales(weights, readers, self._precision, resolve_device(None))
        could_be = self._precision == "auto" and any(reader.has_input_scale for reader in readers)
        could_calibrate = any(PRECISIONS[name].inputs.is_calibrated for name in weights.precisions)
        if could_calibrate and self._precision == "auto" and not could_be:
            self.notes["input scales"] = (
                "the experts have no input scales, so W4A4 needs input_scales= and is no default"
            )
        if is_needed or could_be:
            with self._excusing(
                None if is_needed else "W4A4, the default on Blackwell, would not load"
            ):
                for reader in readers:
                    with self._noting():
                        reader.input_scale()
