"""What the host and the Triton kernels agree on. Importing it does not import Triton."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

from typing_extensions import override

from moe_gemm.backends.triton.kernels.toolchain import TritonToolchain, mma_kind
from moe_gemm.jit.spec import Toolchain

Pointer = Annotated[int, "pointer"]
"""A device address. The spec says what lies there."""
Long = Annotated[int, "64 bits"]

VECTOR_BYTES = 16
VECTOR = 8
"""16-bit elements in the widest access."""
MAX_SHARING_SUMS = 128 * 128
"""With more in a tile, the registers of a CTA leave no room for a second one."""
TILE_ENTRY_WORDS = 4
"""A token tile's expert, first row and row count, and padding."""


class SortArgs(NamedTuple):
    """A route is `token * top_k + slot`. CTAs beyond the sort's zero `clear_words` at `clear`."""

    ids: Pointer
    slot_count: Pointer
    tiles: Pointer
    row_routes: Pointer
    clear: Pointer
    clear_words: Long
    id_words: int
    routes: int
    expert_offset: int
    local_experts: int
    token_tile: int
    shares: int


class Fc1Args(NamedTuple):
    """The gated activations are `g * sigmoid(g * (alpha + cubic * g^2)) * (u + beta)`."""

    weights: Pointer
    global_scales: Pointer
    biases: Pointer
    biased: int
    n: int
    k: int
    slot_count: Pointer
    tiles: Pointer
    row_routes: Pointer
    x: Pointer
    out: Pointer
    x_stride: int
    top_k: int
    limit: float
    alpha: float
    cubic: float
    beta: float


class Fc2Args(NamedTuple):
    """`x` is FC1's output. `out` has a row per token to add to, or a row per route to store."""

    weights: Pointer
    global_scales: Pointer
    biases: Pointer
    biased: int
    n: int
    k: int
    slot_count: Pointer
    tiles: Pointer
    row_routes: Pointer
    x: Pointer
    out: Pointer
    route_weights: Pointer
    top_k: int


class CombineArgs(NamedTuple):
    """Arguments of the fixed-order sum over each token's local routes."""

    rows: Pointer
    ids: Pointer
    out: Pointer
    id_words: int
    top_k: int
    expert_offset: int
    local_experts: int
    width: int


class LinearArgs(NamedTuple):
    """`out` is `[splits, tokens, n]`, and each split takes `split_stages` stages of K."""

    weights: Pointer
    global_scales: Pointer
    biases: Pointer
    biased: int
    n: int
    k: int
    x: Pointer
    out: Pointer
    x_stride: int
    tokens: int
    split_stages: int


class ReduceArgs(NamedTuple):
    """Arguments of the fixed-order sum of `[splits, size]`."""

    parts: Pointer
    out: Pointer
    size: Long
    splits: int


class TritonSpec(ABC):
    """A `KernelSpec` that Triton compiles. The loaded kernel is a `launch.TritonKernel`."""

    toolchain: ClassVar[Toolchain] = TritonToolchain()
    module: ClassVar[str]
    function: ClassVar[str]
    """In `module`. It takes the fields of the one named tuple in `arguments`, then `constants`."""
    arguments: ClassVar[tuple[type, ...]]
    compile_effort: ClassVar[float] = 0.5

    @property
    @abstractmethod
    def name(self) -> str:
        """See `KernelSpec`."""

    @property
    @abstractmethod
    def pointees(self) -> dict[str, str]:
        """The dtype behind each pointer."""

    @property
    @abstractmethod
    def multiples(self) -> dict[str, int]:
        """What arguments are promised to be multiples of. Wide accesses depend on it."""

    @abstractmethod
    def constants(self, capability: int) -> dict[str, object]:
        """The function's compile-time arguments."""

    @property
    def warps(self) -> int:
        """Per CTA."""
        return 4

    @property
    def stages(self) -> int:
        """Of the loops' software pipelines."""
        return 1

    def max_registers(self, capability: int) -> int | None:
        """Per thread, or None for as many as the compiler likes."""
        return None


@dataclass(frozen=True)
class SortSpec(TritonSpec):
    """The routing sort."""

    module = "moe_gemm.backends.triton.kernels.sort"
    function = "triton_sort"
    arguments = (SortArgs,)
    block: ClassVar[int] = 2048
    clear_block: ClassVar[int] = 16384

    @property
    @override
    def name(self) -> str:
        return self.function

    @property
    @override
    def pointees(self) -> dict[str, str]:
        return dict.fromkeys(("ids", "slot_count", "tiles", "row_routes", "clear"), "int32")

    @property
    @override
    def multiples(self) -> dict[str, int]:
        return {"clear": VECTOR_BYTES, "clear_words": VECTOR_BYTES // 4}

    @override
    def constants(self, capability: int) -> dict[str, object]:
        return {"block": self.block, "clear_block": self.clear_block}

    @property
    @override
    def warps(self) -> int:
        return 8


@dataclass(frozen=True)
class _SumSpec(TritonSpec):
    dtype: str

    module = "moe_gemm.backends.triton.kernels.sums"
    block: ClassVar[int]

    @property
    def name(self) -> str:
        return f"{self.function}_{self.dtype}"

    def constants(self, capability: int) -> dict[str, object]:
        return {"block": self.block}


@dataclass(frozen=True)
class CombineSpec(_SumSpec):
    """The sum over a token's routes."""

    function = "triton_combine"
    arguments = (CombineArgs,)
    block = 1024

    @property
    @override
    def pointees(self) -> dict[str, str]:
        return {"rows": "bfloat16", "ids": "int32", "out": self.dtype}

    @property
    @override
    def multiples(self) -> dict[str, int]:
        return {"rows": VECTOR_BYTES, "out": VECTOR_BYTES, "width": VECTOR}


@dataclass(frozen=True)
class ReduceSpec(_SumSpec):
    """The sum over the splits of K."""

    function = "triton_reduce"
    arguments = (ReduceArgs,)
    block = 256

    @property
    @override
    def pointees(self) -> dict[str, str]:
        return {"parts": "float32", "out": self.dtype}

    @property
    def multiples(self) -> dict[str, int]:
        """None, so that any N will do."""
        return {}


@dataclass(frozen=True)
class Tile:
    """A GEMM's main loop: weight rows, token rows and K per stage, and how many stages."""

    n_tile: int
    token_tile: int
    stage_k: int
    stages: int

    def __str__(self) -> str:
        return f"n{self.n_tile}_t{self.token_tile}_k{self.stage_k}_s{self.stages}"

    @property
    def warps(self) -> int:
        """So that a thread has at most 128 sums."""
        return 8 if self.n_tile == 256 or self.n_tile * self.token_tile > 128 * 64 else 4


@dataclass(frozen=True)
class GemmSpec(TritonSpec):
    """What the GEMMs share. `packed` weights are NVFP4; the others, row-major like x."""

    tile: Tile
    packed: bool
    x_dtype: str
    out_dtype: str

    compile_effort = 2.0

    @property
    def n_tile(self) -> int:
        """Weight rows per tile."""
        return self.tile.n_tile

    @property
    def token_tile(self) -> int:
        """The most rows in a tile."""
        return self.tile.token_tile

    @property
    @abstractmethod
    def variant(self) -> str:
        """What else tells the kernel from others, for its name."""

    @property
    @override
    def name(self) -> str:
        dtypes = f"{'nvfp4' if self.packed else 'plain'}_{self.x_dtype}_{self.out_dtype}"
        return f"{self.function}_{self.variant}_{dtypes}_{self.tile}"

    @property
    @override
    def pointees(self) -> dict[str, str]:
        return {
            **dict.fromkeys(("slot_count", "tiles", "row_routes"), "int32"),
            **dict.fromkeys(("global_scales", "biases", "route_weights"), "float32"),
            "weights": "uint32" if self.packed else self.x_dtype,
            "x": self.x_dtype,
            "out": self.out_dtype,
        }

    @property
    @override
    def multiples(self) -> dict[str, int]:
        pointers = dict.fromkeys(("weights", "x", "out"), VECTOR_BYTES)
        return {**pointers, "n": 16, "k": 16, "x_stride": VECTOR}

    @override
    def constants(self, capability: int) -> dict[str, object]:
        return {
            "n_tile": self.tile.n_tile,
            "token_tile": self.tile.token_tile,
            "stage_k": self.tile.stage_k,
            "mma": mma_kind(capability),
        }

    @property
    @override
    def warps(self) -> int:
        return self.tile.warps

    @property
    @override
    def stages(self) -> int:
        return self.tile.stages

    def max_registers(self, capability: int) -> int | None:
        """Leaves room for a second CTA where the main loop can do with that."""
        is_small = self.n_tile * self.token_tile <= MAX_SHARING_SUMS
        return 128 if mma_kind(capability) == "wgmma" and self.warps == 8 and is_small else None


@dataclass(frozen=True)
class Fc1Spec(GemmSpec):
    """Gather, GEMM and activation. With no gate, that is ReLU2."""

    gated: bool

    module = "moe_gemm.backends.triton.kernels.experts"
    function = "triton_fc1"
    arguments = (Fc1Args,)

    @property
    @override
    def variant(self) -> str:
        return "gated" if self.gated else "relu2"

    @override
    def constants(self, capability: int) -> dict[str, object]:
        return {**super().constants(capability), "gated": self.gated}


@dataclass(frozen=True)
class Fc2Spec(GemmSpec):
    """GEMM and finalize."""

    ordered: bool

    module = "moe_gemm.backends.triton.kernels.experts"
    function = "triton_fc2"
    arguments = (Fc2Args,)

    @property
    @override
    def variant(self) -> str:
        return "ordered" if self.ordered else "atomic"

    @override
    def constants(self, capability: int) -> dict[str, object]:
        return {**super().constants(capability), "ordered": self.ordered}


@dataclass(frozen=True)
class LinearSpec(GemmSpec):
    """One matrix. The flags say whether rows of the inputs, and of the output, are aligned."""

    wide_loads: bool
    wide_stores: bool

    module = "moe_gemm.backends.triton.kernels.linear"
    function = "triton_linear"
    arguments = (LinearArgs,)

    @property
    @override
    def variant(self) -> str:
        return f"ld{VECTOR if self.wide_loads else 1}_st{VECTOR if self.wide_stores else 1}"

    @property
    def pointees(self) -> dict[str, str]:
        """The bias of a plain matrix has its dtype."""
        return {**super().pointees, "biases": "float32" if self.packed else self.x_dtype}

    @property
    @override
    def multiples(self) -> dict[str, int]:
        loads = {"weights": VECTOR_BYTES, "x": VECTOR_BYTES, "k": VECTOR, "x_stride": VECTOR}
        stores = {"out": VECTOR_BYTES, "n": VECTOR}
        return (loads if self.wide_loads else {}) | (stores if self.wide_stores else {})
