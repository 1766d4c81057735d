"""One layer's routed experts in a checkpoint: their count, their sizes and their matrices."""

from collections import Counter, defaultdict
from contextlib import suppress
from functools import cached_property

from moe_gemm.checkpoint import stacked_scales
from moe_gemm.checkpoint.activation import read_activation
from moe_gemm.checkpoint.config import Config
from moe_gemm.checkpoint.files import CheckpointError, Files
from moe_gemm.checkpoint.namings import LayerNames
from moe_gemm.checkpoint.projection import Projection, usual_parts
from moe_gemm.checkpoint.quantization import Scheme
from moe_gemm.checkpoint.readers.base import Reader
from moe_gemm.checkpoint.readers.registry import reader_for
from moe_gemm.ops.activations import Activation, SwiGLU

_HALVES = {"gate": 0, "up": 1}


class Experts:
    """One layer's routed experts, of which nothing is read until it is asked for.

    Attributes:
        count: The number of experts, E.
        kinds: `up` and `down`, after `gate` if there is one.
        strays: Faults for tensors that are no part of any matrix.
    """

    def __init__(self, files: Files, config: Config, names: LayerNames) -> None:
        self.files, self.names, self.prefix = files, names, names.prefix
        self._config, self._layer_config = config, config.of_layer(names.prefix)
        self._naming, self._leaves = names.naming, names.naming.leaves
        self._parts: dict[tuple[int | None, str], dict[str, str]] = defaultdict(dict)
        for name, number, leaf, part in names.tensors:
            self._parts[None if number is None else number - names.first, leaf][part] = name
        self._numbers = {number for number, _ in self._parts if number is not None}
        self._readers: dict[tuple[str, int], Reader] = {}
        is_gated = any(leaf == self._naming.gate for _, leaf in self._parts)
        self.kinds = ("gate", "up", "down") if is_gated else ("up", "down")
        self.count = self._agreed_count()
        self.strays = [
            CheckpointError(
                f"{name} is no part of an expert, and ignoring it could change the result"
            )
            for name in names.strays
        ]
        self._schemes: dict[str, Scheme] = {}

    def _stored_count(self) -> int | None:
        if self._numbers:
            return 1 + max(self._numbers)
        shapes = [self.files.header(tensor.name).shape for tensor in self.names.tensors]
        counts = Counter(shape[0] for shape in shapes if len(shape) > 2)
        return max(counts, key=counts.__getitem__, default=None)

    def _agreed_count(self) -> int:
        stored, stated = self._stored_count(), self._layer_config.expert_count
        if stated is None:
            return stored or 1
        key, count = stated
        may_be_more = bool(self._numbers) and self.files.may_lack_shards
        if stored is None or stored == count or (stored < count and may_be_more):
            return count
        claim = f"{self._config.path}: {key} is {count}"
        raise CheckpointError(
            f"{claim}, but {self.prefix} has {stored} experts", f"{claim} {stored}"
        )

    def require(self, experts: range) -> None:
        """Raises at once if any of these has no tensors at all."""
        absent = (expert for expert in experts if expert not in self._numbers)
        if self._numbers and (expert := next(absent, None)) is not None:
            source = f"of {self._config.path}" if self._layer_config.expert_count else "it numbers"
            raise CheckpointError(
                f"{self.prefix} has no tensors for expert {expert + self.names.first}, "
                f"and has only {len(self._numbers)} of the {self.count} experts {source}"
            )

    def reader(self, kind: str, expert: int) -> Reader:
        """The reader of one expert's `gate`, `up` or `down`."""
        if (kind, expert) not in self._readers:
            half = _HALVES.get(kind) if self._naming.gate == self._naming.up else None
            projection = self.projection(kind, expert)
            reader = reader_for(projection, None if self._numbers else expert, half)
            if half is not None and not self._config.model_types and reader.layout.is_input_major:
                raise CheckpointError(
                    f"{projection.stem[:-1]}: gate and up may alternate (gpt_oss) or not (llama4), "
                    f"and {self._config.path} has no model_type to tell"
                )
            self._readers[kind, expert] = reader
        return self._readers[kind, expert]

    def projection(self, kind: str, expert: int) -> Projection:
        """The tensors that hold a matrix."""
        leaf, number = self._leaves[kind], expert if self._numbers else None
        parts = usual_parts(self._parts.get((number, leaf), {}))
        if leaf not in self._schemes:
            module = self.names.stem.format(expert=self.names.first, leaf=leaf)[:-1]
            self._schemes[leaf] = self._config.quantization.of_stored(module)
        projection = Projection(
            self.files,
            self.names.stem.format(expert=expert + self.names.first, leaf=leaf),
            parts,
            None if self._numbers else self.count,
            kind in self._naming.input_major or self._is_fused_input_major,
            # Only GPT-OSS has `blocks`, so they tell even without a config.
            self._naming.is_interleaved or "blocks" in parts,
            self._naming.is_flat,
            self._schemes[leaf],
        )
        stack = "down_proj" if kind == "down" else "gate_up_proj"
        if name := self.names.stacked_scales.get((stack, stacked_scales.PART)):
            is_apart = self._naming.gate != self._naming.up
            half = _HALVES.get(kind) if is_apart else None
            return stacked_scales.with_stacked_scales(projection, name, expert, half)
        return projection

    @cached_property
    def _is_fused_input_major(self) -> bool:
        """Whether the stacks are `[E, H, 2I]` and `[E, I, H]`."""
        parts = [self._parts.get((None, self._leaves[kind]), {}) for kind in ("up", "down")]
        match [self.files.header(own["weight"]).shape for own in parts if "weight" in own]:
            case [(_, hidden, outputs), (_, intermediate, down_outputs)]:
                is_fused = self._naming.gate == self._naming.up
                return is_fused and (hidden, outputs) == (down_outputs, 2 * intermediate)
        return False

    def sizes(self, experts: range) -> tuple[int, int]:
        """I and H, as most of these experts' matrices have them, so that the odd one is blamed."""
        self.require(experts)
        votes: Counter[tuple[int, int]] = Counter()
        for expert in experts:
            for kind in self.kinds:
                with suppress(CheckpointError):
                    rows, columns = self.reader(kind, expert).shape
                    votes[(columns, rows) if kind == "down" else (rows, columns)] += 1
        return votes.most_common(1)[0][0] if votes else self.reader("up", experts[0]).shape

    def checked(self, kind: str, expert: int, sizes: tuple[int, int]) -> Reader:
        """The reader of a matrix whose headers are in order."""
        reader = self.reader(kind, expert)
        expected = sizes[::-1] if kind == "down" else sizes
        if reader.shape != expected:
            raise CheckpointError(
                f"{reader.name} holds {list(reader.shape)} values per matrix, "
                f"but the layer's other matrices call for {list(expected)}"
            )
        return reader

    def has_bias(self, kind: str) -> bool:
        """Whether any expert has a bias for a kind of matrix. Then all must."""
        wanted = self._leaves[kind]
        return any(leaf == wanted and "bias" in parts for (_, leaf), parts in self._parts.items())

    def activation(self, chosen: Activation | None = None) -> Activation:
        """The caller's choice or else the config's, checked against the tensors."""
        has_gates = "gate" in self.kinds
        activation = chosen or read_activation(
            self._layer_config, self._config.model_types, has_gates
        )
        is_plain = not chosen and isinstance(activation, SwiGLU) and activation.alpha == 1
        if is_plain and any("blocks" in parts for parts in self._parts.values()):
            raise CheckpointError(
                f"{self.prefix} is stored as GPT-OSS's experts are, whose config names silu but "
                f"means another function, and {self._config.path} does not have GPT-OSS's "
                "model_type. Pass activation="
            )
        if isinstance(activation, Activation) and activation.gated != has_gates:
            gate = self.projection("gate", 0).stem[:-1]
            state = "there, but has no use with" if has_gates else "missing, but is needed by"
            raise CheckpointError(f"{gate} is {state} the activation {activation}")
        return activation
