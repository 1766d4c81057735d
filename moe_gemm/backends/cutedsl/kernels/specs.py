"""What the host and the kernels agree on: kernel descriptions, arguments and scratch formats."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple, Protocol

from moe_gemm.backends.cutedsl.kernels.arch import Arch
from moe_gemm.backends.cutedsl.kernels.toolchain import CuteSpec
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, COUNTER_BYTES, ROW_GROUP
from moe_gemm.jit.spec import KernelSpec

Address = Annotated[int, "64 bits"]
"""A device address, or another value that needs 64 bits."""

WARP = 32

GROUP_BYTES = ROW_GROUP * CHUNK_ROW_BYTES
GATHER_THREADS = 64
WORK_BYTES = 32
CORE_MATRIX_BYTES = 128
"""An 8x8 block of 16-bit values, which is the unit of FC1's output."""

ACTIVATION_INPUTS = {
    **dict.fromkeys(("swiglu", "step_swiglu", "situ", "geglu", "geglu_erf"), 2),
    **dict.fromkeys(("relu2", "silu", "gelu", "gelu_tanh"), 1),
}
"""The functions of `activations`, by name, with how many sums each takes."""

# What `route_rows` holds for a route with no row: it adds nothing, or its output is left alone.
NO_ROW, UNTOUCHED = -1, -2

# Byte offsets into the counters, which the sort resets. Those that change have a cache line each.
TILE_COUNT = 0
UNIT_WEIGHT = 4
"""The routing weight of a call that has none."""
FC1_TICKET = 128
FC2_TICKET = 256
CLEARED_CTAS = 384
FC1_ENDED_SPLITS, FC2_ENDED_SPLITS = 512, 1024
"""A word for each tile whose K is split."""

# Where K is split, the partial sums follow the counters.
MAX_SPLITS = 8
LEAST_SPLIT_K = 768
"""A shorter split saves less time than adding it up takes."""
SPLIT_SLOTS = 144
SPLIT_THREADS = 256
SPLIT_FLAG_BYTES = 4
GEMM_PARTIALS_BYTES = SPLIT_SLOTS * 256 * ROW_GROUP * 4
"""For tiles of one row group and N256, or of two and N128, in float32."""
FC1_PARTIALS, FC2_PARTIALS = COUNTER_BYTES, COUNTER_BYTES + GEMM_PARTIALS_BYTES

# Byte offsets into `InputScales.values`, which starts with the scale of x.
HIDDEN_SCALE = 4
X_ENCODE = 8
HIDDEN_ENCODE = 12


class SortArgs(NamedTuple):
    """Arguments of the routing sort. A route is `token * top_k + slot`.

    Ids below `mapped_ids` are looked up in `expert_map`. With a `capacity`, the call is
    expert-major and `ids` holds the counts. The sort then zeroes `clear_row_bytes` of each used row
    at `clear`, and unless the call `is_weighted`, every row takes the weight of route 0.
    """

    ids: Address
    counters: Address
    tiles: Address
    tile_progress: Address
    row_tokens: Address
    row_routes: Address
    route_rows: Address
    id_bytes: int
    routes: int
    top_k: int
    expert_offset: int
    local_experts: int
    token_tile: int
    expert_map: Address
    clear: Address
    mapped_ids: int
    capacity: int
    is_weighted: int
    clear_row_bytes: int


class GemmArgs(NamedTuple):
    """What FC1 and FC2 share. `hidden` holds the output of FC1.

    Every token tile passes over a slab of `slab_blocks` N tiles before the next slab begins.
    """

    weights: Address
    global_scales: Address
    biases: Address
    counters: Address
    tiles: Address
    tile_progress: Address
    row_tokens: Address
    hidden: Address
    max_tiles: int
    panels: int
    k_chunks: int
    hidden_chunks: int
    slab_blocks: int


class Fc1Args(NamedTuple):
    """FC1's own arguments. It clears `clear_bytes` at `clear` for FC2 to add into.

    The scales are W4A4's: those that decode x, and the layer's `InputScales`. The fields
    that `SortArgs` has too only say which weights to prefetch. `overlaps_fc2` is `start_fc2_if`'s.
    """

    x: Address
    x_block_scales: Address
    x_global_scale: Address
    clear: Address
    clear_bytes: Address
    x_stride_bytes: int
    x_row_bytes: int
    limit: float
    alpha: float
    beta: float
    input_scales: Address
    ids: Address
    expert_map: Address
    id_bytes: int
    routes: int
    expert_offset: int
    local_experts: int
    mapped_ids: int
    overlaps_fc2: int


class Fc2Args(NamedTuple):
    """FC2's own arguments. The two counts tell when FC1 has done its part.

    `input_scales` is zero if the layer has none.
    """

    out: Address
    row_routes: Address
    route_weights: Address
    out_width: int
    fc1_blocks: int
    fc1_ctas: int
    weight_scale: float
    input_scales: Address


class QuantizeArgs(NamedTuple):
    """Arguments of the input quantiser. Rows of `blocks` are padded with zeros to `row_blocks`."""

    x: Address
    codes: Address
    block_scales: Address
    tokens: int
    x_stride_bytes: int
    blocks: int
    row_blocks: int
    sort_ctas: int
    input_scales: Address


class CombineArgs(NamedTuple):
    """Arguments of the fixed-order sum over each token's rows."""

    rows: Address
    route_rows: Address
    out: Address
    tokens: int
    top_k: int
    width: int


class TileShape(Protocol):
    """What the roles that architectures share need to know of a GEMM."""

    arch: ClassVar[Arch]

    @property
    def epilogue(self) -> str:
        """FC1's activation, or FC2's `atomic` or `ordered`."""

    @property
    def dtype(self) -> str:
        """For FC2, that of the rows which it adds or stores."""

    @property
    def biased(self) -> bool:
        """Whether each weight row has a bias."""

    @property
    def cta_rows(self) -> int:
        """The most rows of a tile that one CTA takes."""

    @property
    def stage_chunks(self) -> int:
        """How many times `CHUNK_ROW_BYTES` of a row a stage holds."""

    @property
    def widths(self) -> tuple[int, ...]:
        """The row counts that tiles are rounded up to."""

    @property
    def gather_pieces(self) -> int:
        """How many pieces of a row's chunk a gathering thread copies. Two halve its addresses."""

    @property
    def gather_prefetch_bytes(self) -> int:
        """How much of a row L2 fetches when the gather misses."""

    @property
    def has_ragged_x(self) -> bool:
        """Whether a row of x may end inside a stage."""

    @property
    def chunk_k(self) -> int:
        """The K of a chunk."""

    @property
    def splits_k(self) -> bool:
        """Whether its work comes from `split_k.find_split`."""


class CuteGemm(KernelSpec, Protocol):
    """What the pipeline needs to know of an FC1 or FC2 kernel."""

    @property
    def n_tile(self) -> int:
        """Weight rows per tile."""

    @property
    def panels(self) -> int:
        """Panels per tile."""

    @property
    def token_tile(self) -> int:
        """The most rows in a tile."""

    @property
    def tile_ctas(self) -> int:
        """CTAs that share a tile's rows."""

    @property
    def cluster_n(self) -> int:
        """How many N tiles a ticket stands for."""

    @property
    def cluster_ctas(self) -> int:
        """The grid is a multiple of this."""

    @property
    def chunk_k(self) -> int:
        """The unit in which its arguments count K."""

    @property
    def weight_scale(self) -> float:
        """What the weights that are multiplied must be scaled by."""

    def map_arguments(self, data_shape: tuple[int, ...]) -> tuple[int, ...]:
        """What follows `GemmArgs`, if the launch makes a tensor map of the weights."""


@dataclass(frozen=True)
class SortSpec(CuteSpec):
    """The routing sort."""

    module: ClassVar[str] = "moe_gemm.backends.cutedsl.kernels.sort"
    threads: ClassVar[int] = 1024
    max_experts: ClassVar[int] = threads
    shared_bytes: ClassVar[int] = 4 * max_experts + 8 * (threads // WARP)
    name: ClassVar[str] = "sort"
    arguments: ClassVar[tuple[type, ...]] = (SortArgs,)
    compile_effort: ClassVar[float] = 1


@dataclass(frozen=True)
class QuantizeSpec(CuteSpec):
    """The routing sort, with further CTAs that quantise x meanwhile."""

    dtype: str
    converts_in_hardware: bool

    module: ClassVar[str] = "moe_gemm.backends.cutedsl.kernels.quantize"
    threads: ClassVar[int] = SortSpec.threads
    shared_bytes: ClassVar[int] = SortSpec.shared_bytes
    arguments: ClassVar[tuple[type, ...]] = (SortArgs, QuantizeArgs)
    compile_effort: ClassVar[float] = 2

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return f"sort_quantize_{self.dtype}{'_cvt' * self.converts_in_hardware}"


@dataclass(frozen=True)
class CombineSpec(CuteSpec):
    """The fixed-order sum."""

    dtype: str

    module: ClassVar[str] = "moe_gemm.backends.cutedsl.kernels.combine"
    threads: ClassVar[int] = 128
    shared_bytes: ClassVar[int] = 0
    columns_per_thread: ClassVar[int] = 8
    arguments: ClassVar[tuple[type, ...]] = (CombineArgs,)
    compile_effort: ClassVar[float] = 1

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return f"combine_{self.dtype}"
