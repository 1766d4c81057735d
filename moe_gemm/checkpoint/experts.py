"""Finds the routed experts of each layer among a checkpoint's tensor names."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from moe_gemm._checks import alternatives, check_int
from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.files import CheckpointError, Files
from moe_gemm.checkpoint.matrix import Matrix
from moe_gemm.checkpoint.projection import Projection, scheme_of
from moe_gemm.formats.nvfp4 import BLOCK
from moe_gemm.ops.activations import Activation, ReLU2, SwiGLU

_EXPERTS = ".experts."
_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_TENSOR = re.compile(
    r"(?:(?P<expert>\d+)\.)?(?P<leaf>gate_up_proj|gate_proj|up_proj|down_proj|w[123])"
    r"(?:(?P<separator>[._])(?P<part>.+))?"
)
_LEAVES = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
_MIXTRAL_LEAVES = {"gate": "w1", "up": "w3", "down": "w2"}
_FUSED_LEAVES = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}
_HALVES = {"gate": 0, "up": 1}


def layer_number(name: str) -> int | None:
    """Of a tensor or module."""
    match = _LAYER.search(name)
    return int(match[1]) if match else None


def group_by_layer(names: Iterable[str]) -> dict[str, list[str]]:
    """The experts' tensors under their prefixes, such as `model.layers.3.mlp.experts`."""
    groups = defaultdict(list)
    for name in names:
        block, found, _ = name.partition(_EXPERTS)
        if found:
            groups[f"{block}{_EXPERTS[:-1]}"].append(name)
    numbered = [(n, prefix) for prefix in groups if (n := layer_number(prefix)) is not None]
    return {prefix: groups[prefix] for _, prefix in sorted(numbered)}


def no_experts(files: Files) -> CheckpointError:
    """The fault of a dense model, or of a naming that is not known."""
    return CheckpointError(f"{files.path} has no tensors named like layers.N.*.experts.*")


def find_prefix(files: Files, prefixes: Iterable[str], layer: int | str) -> str:
    """The prefix that a layer number, or a prefix, stands for."""
    prefixes = list(prefixes)
    if not prefixes:
        raise no_experts(files)
    if isinstance(layer, str):
        if layer not in prefixes:
            raise ValueError(f"layer must be an int or a prefix like {prefixes[0]}, got {layer!r}")
        return layer
    layer = check_int("layer", layer, 0)
    found = [prefix for prefix in prefixes if layer_number(prefix) == layer]
    # Multi-token prediction heads number their own layers from 0.
    found = [prefix for prefix in found if "mtp" not in prefix.split(".")]
    if len(found) > 1:
        raise ValueError(f"layer {layer} could be {alternatives(found)}; pass one as layer=")
    if not found:
        others = prefixes[0] if len(prefixes) == 1 else f"{prefixes[0]} to {prefixes[-1]}"
        raise CheckpointError(f"layer {layer} has no experts in {files.path}, which has {others}")
    return found[0]


class Experts:
    """One layer's routed experts. Nothing is read until it is asked for.

    Attributes:
        count: E.
        strays: Faults for tensors that are no part of any matrix.
    """

    def __init__(self, files: Files, config: Config, prefix: str, names: list[str]) -> None:
        self.files, self.prefix, self._config = files, prefix, config
        matches = {name: _TENSOR.fullmatch(name, len(prefix) + 1) for name in names}
        known = [match for match in matches.values() if match]
        if not known:
            raise CheckpointError(f"{names[0]} is not named like an expert's projection")
        leaves = {match["leaf"] for match in known}
        self._leaves = _MIXTRAL_LEAVES if leaves & {"w1", "w2", "w3"} else _LEAVES
        if "gate_up_proj" in leaves:
            self._leaves = _FUSED_LEAVES
        self.is_gated = self._leaves["gate"] in leaves
        self.kinds = ("gate", "up", "down") if self.is_gated else ("up", "down")
        self._is_stacked = all(match["expert"] is None for match in known)
        self._separator = next((m["separator"] for m in known if m["separator"]), "_")
        self._scheme = scheme_of({match["part"] or "weight" for match in known})
        self.count = config.num_experts or self._count_stored(known)
        self.strays: list[CheckpointError] = []
        self._parts: dict[tuple[int | None, str], dict[str, str]] = defaultdict(dict)
        self._projections: dict[tuple[int | None, str], Projection] = {}
        for name, match in matches.items():
            self._file(name, match)

    def _count_stored(self, known: list[re.Match[str]]) -> int:
        if not self._is_stacked:
            return 1 + max(int(match["expert"] or 0) for match in known)
        shapes = [self.files.header(match.string).shape for match in known]
        return max((shape[0] for shape in shapes if len(shape) > 2), default=1)

    def _file(self, name: str, match: re.Match[str] | None) -> None:
        expert = int(match["expert"]) if match and match["expert"] else None
        if (
            not match
            or match["leaf"] not in self._leaves.values()
            or (expert is None) != self._is_stacked
        ):
            fault = f"{name} is no part of an expert, and ignoring it could change the result"
            self.strays.append(CheckpointError(fault))
        elif expert is not None and expert >= self.count:
            fault = f"{name} is beyond the {self.count} experts of {self._config.path}"
            self.strays.append(CheckpointError(fault))
        else:
            self._parts[expert, match["leaf"]][match["part"] or "weight"] = name

    def matrix(self, kind: str, expert: int) -> Matrix:
        """`kind` is `gate`, `up` or `down`."""
        half = _HALVES.get(kind) if self._leaves is _FUSED_LEAVES else None
        projection = self._projection(None if self._is_stacked else expert, self._leaves[kind])
        is_interleaved = half is not None and self._is_interleaved(projection)
        return Matrix(projection, expert if self._is_stacked else None, half, is_interleaved)

    def _projection(self, expert: int | None, leaf: str) -> Projection:
        if (expert, leaf) not in self._projections:
            parts = self._parts[expert, leaf]
            module = self.prefix if expert is None else f"{self.prefix}.{expert}"
            self._projections[expert, leaf] = Projection(
                self.files,
                f"{module}.{leaf}{self._separator}",
                parts,
                scheme_of(set(parts), self._scheme),
                self.count if self._is_stacked else None,
                self._is_float_input_major,
            )
        return self._projections[expert, leaf]

    @cached_property
    def _is_float_input_major(self) -> bool:
        """Whether the stacks are `[E, H, 2I]` and `[E, I, H]`."""
        names = [self._parts[None, leaf].get("weight") for leaf in ("gate_up_proj", "down_proj")]
        match [self.files.header(name).shape for name in names if name]:
            case [(_, hidden, outputs), (_, intermediate, down_outputs)]:
                return (hidden, outputs) == (down_outputs, 2 * intermediate)
        return False

    def _is_interleaved(self, projection: Projection) -> bool:
        if self._config.model_type is None and projection.layout.is_input_major:
            raise CheckpointError(
                f"{projection.stem[:-1]}: gate and up may alternate (gpt_oss) or not (llama4), "
                f"and {self._config.path} has no model_type to tell"
            )
        return self._config.model_type == "gpt_oss"

    def sizes(self, experts: range) -> tuple[int, int]:
        """I and H, as most of these experts' matrices have them, so that the odd one is blamed."""
        votes: Counter[tuple[int, int]] = Counter()
        for expert in experts:
            for kind in self.kinds:
                with suppress(CheckpointError):
                    rows, columns = self.matrix(kind, expert).shape
                    votes[(columns, rows) if kind == "down" else (rows, columns)] += 1
        first = self.matrix("up", experts[0])
        sizes = votes.most_common(1)[0][0] if votes else first.shape
        if sizes[0] % BLOCK or sizes[1] % BLOCK:
            raise CheckpointError(
                f"{first.name}: the experts' sizes must be multiples of {BLOCK}, got {list(sizes)}"
            )
        return sizes

    def checked(self, kind: str, expert: int, sizes: tuple[int, int]) -> Matrix:
        """A matrix whose headers are in order."""
        matrix = self.matrix(kind, expert)
        expected = sizes[::-1] if kind == "down" else sizes
        if matrix.shape != expected:
            raise CheckpointError(
                f"{matrix.name} holds {list(matrix.shape)} values per matrix, "
                f"but the layer's other matrices call for {list(expected)}"
            )
        return matrix

    def has_bias(self, kind: str) -> bool:
        """If any expert has one, all must."""
        wanted = self._leaves[kind]
        return any(leaf == wanted and "bias" in parts for (_, leaf), parts in self._parts.items())

    @property
    def has_input_scales(self) -> bool:
        """Whether any matrix has one."""
        return any(self._scheme.input_scale in parts for parts in self._parts.values())

    def activation(self, chosen: Activation | None = None) -> Activation:
        """The caller's choice or else the config's, checked against the tensors."""
        activation = chosen or self._config.activation(layer_number(self.prefix) or 0)
        if activation is None:
            activation = SwiGLU() if self.is_gated else ReLU2()
            warnings.warn(
                f"found no hidden_act in {self._config.path}, so {activation} is assumed",
                stacklevel=2,
            )
        if self.is_gated != activation.gated:
            gate = self.matrix("gate", 0).projection.stem[:-1]
            state = "there, but has no use with" if self.is_gated else "missing, but is needed by"
            raise CheckpointError(f"{gate} is {state} the activation {activation}")
        return activation
