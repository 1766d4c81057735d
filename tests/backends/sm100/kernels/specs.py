"""The probes' descriptions and arguments. Importing this does not load the compiler."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from moe_gemm.backends.cutedsl.kernels.specs import WARP, Address
from moe_gemm.backends.cutedsl.kernels.toolchain import CuteSpec
from moe_gemm.backends.sm100.kernels.spec import Sm100Spec
from moe_gemm.jit.naming import fingerprint

WGMMA_ROWS = 64
IMAGE_BYTES, IMAGES, STAGES = 4096, 61, 3
"""Of the hand-over probe. A stage never gets the image that it held on the lap before."""


class ShortImageArgs(NamedTuple):
    """`weights` is the first panel's last image, and `half` a CTA's place in its pair."""

    tokens: Address
    weights: Address
    sums: Address
    panel_bytes: int
    steps: int
    half: int
    stride_error: int


class HandOverArgs(NamedTuple):
    images: Address
    counter: Address
    tickets: Address
    sums: Address
    laps: int


@dataclass(frozen=True)
class Probe(CuteSpec):
    """It has the tile and the cluster of an FC2 kernel."""

    n_tile: int
    token_tile: int
    cluster_n: int = 1

    module: ClassVar[str]
    compile_effort: ClassVar[float] = 1

    @property
    def gemm(self) -> Sm100Spec:
        return Sm100Spec("atomic", "bfloat16", self.n_tile, self.token_tile, self.cluster_n)

    @property
    def name(self) -> str:
        """The GEMM's fingerprint is in it, since the probe's own leaves that source out."""
        return f"{self.module.rpartition('.')[2]}_{self}_{fingerprint(self.gemm)}"

    def __str__(self) -> str:
        return f"n{self.n_tile}_t{self.token_tile}_x{self.cluster_n}"


@dataclass(frozen=True)
class ShortImageProbe(Probe):
    module: ClassVar[str] = f"{__package__}.short_image"
    arguments: ClassVar[tuple[type, ...]] = (ShortImageArgs,)
    threads: ClassVar[int] = 4 * WARP
    cluster_ctas: ClassVar[int] = 1

    @property
    def columns(self) -> int:
        """The rows of the MMA's N side that one CTA holds."""
        return self.gemm.mma_shape[1] // self.gemm.tile_ctas

    @property
    def shared_bytes(self) -> int:
        return self.gemm.stage_bytes + 16


@dataclass(frozen=True)
class HandOverProbe(Probe):
    module: ClassVar[str] = f"{__package__}.hand_over"
    arguments: ClassVar[tuple[type, ...]] = (HandOverArgs,)
    threads: ClassVar[int] = 3 * WARP
    shared_bytes: ClassVar[int] = STAGES * IMAGE_BYTES + 256

    @property
    def cluster_ctas(self) -> int:
        return self.gemm.cluster_ctas
