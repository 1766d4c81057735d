"""The persistent GEMM's compile-time choices and its shared memory, in plain integers."""

import importlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from moe_gemm.backends.cutedsl.kernels.arch import Arch
from moe_gemm.backends.cutedsl.kernels.decoders.specs import Decoder
from moe_gemm.backends.cutedsl.kernels.specs import (
    SPLIT_FLAG_BYTES,
    WARP,
    WORK_BYTES,
    Fc1Args,
    Fc2Args,
    GemmArgs,
)
from moe_gemm.backends.cutedsl.kernels.toolchain import CuteSpec
from moe_gemm.formats.geometry import CHUNK_ROW_BYTES, PANEL_ROWS, ROW_GROUP, UNIT_ROWS

WARPGROUP_WARPS = 4
QUEUE_DEPTH = 4
MAX_STAGES = 24
BARRIER_AREA_BYTES = 512
PAIR_BYTES = 256
STAGED_GROUPS = 2
"""How many row groups a warp of FC2 transposes at a time."""

_PLAIN_FIELDS = [*GemmArgs.__annotations__.items(), ("experts", int), ("n", int), ("k", int)]
PlainGemmArgs = NamedTuple("PlainGemmArgs", _PLAIN_FIELDS)  # type: ignore[misc]
"""`GemmArgs` and the shape of row-major weights, from which the launch makes a tensor map."""


@dataclass(frozen=True)
class PersistentSpec(CuteSpec, ABC):
    """One FC1 or FC2 kernel.

    A subclass for the width of the activations lays out the stages. A family's subclass of that
    adds the architecture, the main loop and the register budget.

    Attributes:
        epilogue: FC1's activation, or FC2's `atomic` or `ordered`.
        dtype: The type of x for FC1, and of the stored rows for FC2.
        n_tile: The weight rows in a tile.
        token_tile: The most tokens in a tile.
        stage_k: The K of one pipeline stage.
        ctas_per_sm: With 2, the kernel takes half an SM.
        decoder: How the weights become the MMA's A operand.
        biased: Whether each weight row has a bias.
        splits_k: Whether the tiles of the last wave are split along K.
        sends_rows: Whether FC2 ends as `bulk_epilogue` describes.
        multicasts: Whether two CTAs share their loads of weights, as `pair` describes.
    """

    epilogue: str
    dtype: str
    n_tile: int
    token_tile: int
    stage_k: int
    ctas_per_sm: int
    decoder: Decoder
    biased: bool = False
    splits_k: bool = False
    sends_rows: bool = False
    multicasts: bool = False

    arch: ClassVar[Arch]
    roles_module: ClassVar[str]
    mainloop_module: ClassVar[str]
    has_ragged_x: ClassVar[bool]
    module: ClassVar[str] = f"{__package__}.gemm"
    gather_module: ClassVar[str] = "moe_gemm.backends.cutedsl.kernels.gather"
    chunk_row_bytes: ClassVar[int] = CHUNK_ROW_BYTES
    """The size of one chunk of one token in a stage."""
    tile_ctas: ClassVar[int] = 1
    cluster_n: ClassVar[int] = 1
    math_warps: ClassVar[int] = 2 * WARPGROUP_WARPS
    """These warps decode and multiply, and one more warpgroup feeds them."""
    threads: ClassVar[int] = (math_warps + WARPGROUP_WARPS) * WARP

    @property
    @abstractmethod
    def register_split(self) -> tuple[int, int] | None:
        """Registers per math thread and per feeding thread, or None if an even split will do."""

    @property
    @abstractmethod
    def hidden_chunk(self) -> tuple[int, int]:
        """In a chunk of FC1's output, the room for each row and the bytes before the first."""

    @property
    @abstractmethod
    def tokens_apart_bytes(self) -> int:
        """The size of a stage's tokens if they have a ring of their own, or else 0."""

    @property
    @abstractmethod
    def stage_token_bytes(self) -> int:
        """The size of the tokens that lie before a stage's weights."""

    @property
    @abstractmethod
    def stage_bytes(self) -> int:
        """The distance from one stage's weights to the next one's."""

    @property
    @abstractmethod
    def staging_bytes(self) -> int:
        """The shared memory that the epilogue works in."""

    @property
    def name(self) -> str:
        """The kernel's name, in files and in profiles."""
        return (
            f"{'fc1' if self.is_fc1 else 'fc2'}_{self.epilogue}_{self.dtype}"
            f"_n{self.n_tile}_k{self.stage_k}_t{self.token_tile}_c{self.ctas_per_sm}"
            f"{'_bias' * self.biased}{self.decoder.suffix}"
            f"{'_split' * self.splits_k}{'_bulk' * self.sends_rows}{'_pair' * self.multicasts}"
        )

    @property
    def cluster_ctas(self) -> int:
        """The grid is a multiple of this."""
        return 2 if self.multicasts else 1

    @property
    def roles(self) -> Any:
        """The device module with `set_up`, `assist` and `compute_tile`."""
        return importlib.import_module(self.roles_module)

    @property
    def gather(self) -> Any:
        """The device module with `gather_tokens`."""
        return importlib.import_module(self.gather_module)

    @property
    def mainloop(self) -> Any:
        """The family's device module with `multiply_tile`."""
        return importlib.import_module(self.mainloop_module)

    @property
    def arguments(self) -> tuple[type, ...]:
        """The named tuples that a launch takes."""
        shared = PlainGemmArgs if self.decoder.is_plain else GemmArgs
        return shared, Fc1Args if self.is_fc1 else Fc2Args

    def map_arguments(self, data_shape: tuple[int, ...]) -> tuple[int, ...]:
        """What follows `GemmArgs`: the shape of row-major weights."""
        return tuple(data_shape) if self.decoder.is_plain else ()

    @property
    def chunk_k(self) -> int:
        """The K of a chunk."""
        return self.decoder.chunk_k

    @property
    def compile_effort(self) -> float:
        """The effort grows with the main loops and epilogues of all widths."""
        return 1 + sum(self.stage_k / 256 + width * self.warp_units / 200 for width in self.widths)

    @property
    def is_fc1(self) -> bool:
        """Whether tokens are gathered from x, rather than taken from FC1."""
        return self.epilogue not in ("atomic", "ordered")

    @property
    def prefetches(self) -> bool:
        """Whether it fetches weights while the sort runs. For larger tiles they would not last."""
        return self.is_fc1 and self.token_tile <= 32 and not self.decoder.is_plain

    @property
    def pass_chunks(self) -> int:
        """How many chunks one iteration of the main loop takes."""
        return self.stage_chunks

    @property
    def gather_pieces(self) -> int:
        """How many pieces of a row's chunk a gathering thread copies."""
        return 1

    @property
    def gather_prefetch_bytes(self) -> int:
        """L2 fetches a row's next chunk too."""
        return 2 * CHUNK_ROW_BYTES

    @property
    def cta_rows(self) -> int:
        """The most rows of a tile that one CTA takes."""
        return self.token_tile

    @property
    def math_dtype(self) -> str:
        """The type of both operands of a 16-bit MMA. FC1's output is always bfloat16."""
        return self.dtype if self.is_fc1 else "bfloat16"

    @property
    def weight_scale(self) -> float:
        """What the decoded weights must be multiplied by to give their values."""
        return self.decoder.weight_scale

    @property
    def panel_chunk_bytes(self) -> int:
        """The size of one chunk of one panel."""
        return self.decoder.panel_chunk_bytes

    @property
    def warp_units(self) -> int:
        """How many units of weight rows each math warp multiplies."""
        return self.n_tile // (UNIT_ROWS * self.math_warps)

    @property
    def accumulators(self) -> int:
        """How many accumulator registers a math thread needs."""
        return self.warp_units * self.token_tile // 2

    @property
    def panels(self) -> int:
        """How many panels of weight rows a tile has."""
        return self.n_tile // PANEL_ROWS

    @property
    def stage_chunks(self) -> int:
        """How many chunks of K a stage holds."""
        return self.stage_k // self.chunk_k

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """The token counts that have a main loop. Each tile takes the narrowest that fits."""
        # Most tiles are over half full, so the steps are finer there.
        half = self.token_tile // 2
        coarse = 16 if self.token_tile <= 160 else 32
        fine = coarse // 2 if self.token_tile > 32 else coarse
        return (*range(coarse, half + 1, coarse), *reversed(range(self.token_tile, half, -fine)))

    @property
    def stage_panel_bytes(self) -> int:
        """The size of one panel's weights in a stage."""
        return self.stage_chunks * self.panel_chunk_bytes

    @property
    def queue_slot_bytes(self) -> int:
        """A slot holds the work, and in FC2 also a factor and a target for each row."""
        return WORK_BYTES + (0 if self.is_fc1 else 8 * self.token_tile)

    @property
    def output_staging_bytes(self) -> int:
        """Where FC2's math warps transpose their results, or leave them for bulk copies."""
        if self.sends_rows:
            return self.token_tile * self.staged_row_bytes
        return STAGED_GROUPS * ROW_GROUP * self.n_tile * 2

    @property
    def staged_row_bytes(self) -> int:
        """A token's results in a tile, padded so that eight rows fall into different banks."""
        return 2 * self.n_tile + 16

    @property
    def fixed_shared_bytes(self) -> int:
        """The shared memory that is not the stages'."""
        slot_bytes = self.queue_slot_bytes + SPLIT_FLAG_BYTES * self.splits_k
        barrier_bytes = BARRIER_AREA_BYTES + PAIR_BYTES * self.multicasts
        return self.staging_bytes + QUEUE_DEPTH * slot_bytes + barrier_bytes

    @property
    def stages(self) -> int:
        """The pipeline has as many stages as fit."""
        free = self.arch.cta_shared_bytes(self.ctas_per_sm) - self.fixed_shared_bytes
        return min(free // (self.stage_bytes + self.tokens_apart_bytes), MAX_STAGES)

    @property
    def shared_bytes(self) -> int:
        """All of a CTA's shared memory."""
        return self.stages * (self.stage_bytes + self.tokens_apart_bytes) + self.fixed_shared_bytes
