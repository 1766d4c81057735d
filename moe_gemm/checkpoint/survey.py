"""Walks a whole checkpoint on the CPU, and collects every fault instead of stopping at one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from moe_gemm.checkpoint import dense
from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.experts import Experts, group_by_layer, no_experts
from moe_gemm.checkpoint.files import CheckpointError, Files

_ROUTERS = ("gate.weight", "router.weight")


class LayerSummary(NamedTuple):
    """What equal layers have in common."""

    experts: int
    intermediate: int
    hidden: int
    kinds: tuple[str, ...]
    bias_kinds: tuple[str, ...]
    activation: str
    formats: tuple[str, ...]
    has_input_scales: bool

    @property
    def is_plain(self) -> bool:
        """Whether no matrix is quantised."""
        return bool(self.formats) and not any(name.endswith("NVFP4") for name in self.formats)


class Survey:
    """Reads every header and scale, and the weights of experts that are not quantised.

    Attributes:
        faults: The messages, each once, as keys.
        layers: By prefix, those whose sizes could be read.
        other_bytes: As stored, all that is not a routed expert.
    """

    def __init__(self, path: str | os.PathLike[str], precision: str) -> None:
        self.faults: dict[str, None] = {}
        self.layers: dict[str, LayerSummary] = {}
        self.other_bytes = 0
        with self._noting():
            self._walk(Files(path), precision)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.faults[str(error)] = None

    def _walk(self, files: Files, precision: str) -> None:
        groups = group_by_layer(files.names)
        self._check_files(files, {name for names in groups.values() for name in names})
        config = Config(files.folder)
        if not groups:
            raise no_experts(files)
        self._check_no_layer_is_lost(files, groups)
        layers = []
        for prefix, names in groups.items():
            with self._noting():
                layers.append(Experts(files, config, prefix, names))
        is_calibrated = config.promises_input_scales or any(e.has_input_scales for e in layers)
        with_input_scales = is_calibrated if precision == "auto" else precision == "w4a4"
        for experts in layers:
            with self._noting():
                self._check_layer(experts, with_input_scales)

    def _check_files(self, files: Files, expert_names: set[str]) -> None:
        readable, broken = [], set()
        for name in files.names:
            module = name.rpartition(".")[0]
            try:
                size = files.header(name).nbytes
            except CheckpointError as error:
                self.faults[str(error)] = None
                broken.add(module)
            else:
                if name not in expert_names:
                    readable.append((module, name))
                    self.other_bytes += size
        intact = [name for module, name in readable if module not in broken]
        for linear in dense.sort_tensors(files, intact)[1]:
            with self._noting():
                dense.check_scales(linear)

    def _check_no_layer_is_lost(self, files: Files, groups: dict[str, list[str]]) -> None:
        """Only its router tells a layer that has lost all its experts from a dense one."""
        blocks = {re.sub(r"\d+", "", prefix) for prefix in groups}
        for name in files.names:
            if name.endswith(_ROUTERS):
                prefix = f"{name.rsplit('.', 2)[0]}.experts"
                if prefix not in groups and re.sub(r"\d+", "", prefix) in blocks:
                    self.faults[f"{prefix}.* are all missing, though {name} routes to them"] = None

    def _check_layer(self, experts: Experts, with_input_scales: bool) -> None:
        self.faults |= dict.fromkeys(map(str, experts.strays))
        activation = "unknown activation"
        with self._noting():
            activation = str(experts.activation())
        sizes = experts.sizes(range(experts.count))
        bias_kinds = tuple(kind for kind in experts.kinds if experts.has_bias(kind))
        formats = set()
        for expert in range(experts.count):
            for kind in experts.kinds:
                with self._noting():
                    formats.add(self._check_weights(experts, kind, expert, sizes))
                self._check_small_tensors(
                    experts, kind, expert, with_input_scales, kind in bias_kinds
                )
        self.layers[experts.prefix] = LayerSummary(
            experts.count,
            *sizes,
            experts.kinds,
            bias_kinds,
            activation,
            tuple(sorted(formats)),
            experts.has_input_scales,
        )

    def _check_weights(
        self, experts: Experts, kind: str, expert: int, sizes: tuple[int, int]
    ) -> str:
        """Returns the format's name."""
        matrix = experts.checked(kind, expert, sizes)
        if not matrix.projection.is_quantized:
            matrix.floats(*matrix.spans, torch.device("cpu"))
            dtype = experts.files.header(matrix.name).dtype
            return dtype if dtype == "BF16" else f"{dtype}, for quantize=True or precision='bf16'"
        matrix.block_scales(*matrix.spans)
        return f"{matrix.projection.scheme.producer} NVFP4"

    def _check_small_tensors(
        self, experts: Experts, kind: str, expert: int, with_input_scale: bool, with_bias: bool
    ) -> None:
        """Each on its own, so that one fault does not hide the next."""
        with self._noting():
            matrix = experts.matrix(kind, expert)
            if matrix.projection.may_be_nvfp4:
                with self._noting():
                    matrix.global_scale()
                if with_input_scale:
                    with self._noting():
                        matrix.input_scale()
            if with_bias:
                matrix.bias(range(matrix.shape[0]))
