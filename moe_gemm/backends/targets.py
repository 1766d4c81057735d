"""What each architecture runs, and how its weights lie in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from moe_gemm.backends.base import Tiling
from moe_gemm.backends.sm90 import tactics as hopper_tactics
from moe_gemm.backends.sm100 import tactics as blackwell_tactics
from moe_gemm.formats import nvfp4_fragments as hopper
from moe_gemm.formats import nvfp4_images as blackwell
from moe_gemm.formats.storage import PLAIN, Packing


@dataclass(frozen=True)
class Target:
    """One family of kernels.

    Attributes:
        build: Raise it when a change to any backend could change which tactic wins.
        precisions: The first is the one that they are made for.
        layouts: The layer's CuTeDSL candidates.
        packing: How the weights and FC1's output lie in memory.
        search_within: Layouts whose estimate is further than this from the best are not timed.
        has_run: Whether the kernels have been tested on such a GPU. If not, they are checked
            before their first use.
    """

    build: str
    precisions: tuple[str, ...]
    layouts: Sequence[Tiling]
    packing: Packing
    search_within: float
    has_run: bool


HOPPER = Target(
    build="sm90-r1",
    precisions=("w4a16", "w4a4", "bf16"),
    layouts=hopper_tactics.TILINGS,
    packing=hopper.PACKING,
    search_within=1.2,
    has_run=True,
)
BLACKWELL = Target(
    build="sm100-r1",
    precisions=("w4a4",),
    layouts=blackwell_tactics.TILINGS,
    packing=blackwell.PACKING,
    # Wide, because its cost model has not been compared with a GPU.
    search_within=2.0,
    has_run=False,
)
TARGETS = {"sm_90": HOPPER, "sm_100": BLACKWELL, "sm_103": BLACKWELL}
"""The architectures that have CuTeDSL kernels."""
PORTABLE = replace(HOPPER, build="portable-r1", layouts=(), has_run=False)
"""For the others. Triton reads Hopper's packing."""


def native_precision(arch: str) -> str:
    """What `auto` stands for with NVFP4 weights, if there are input scales."""
    return TARGETS.get(arch, PORTABLE).precisions[0]


def target_for(arch: str, precision: str) -> Target:
    """Of a layer."""
    target = TARGETS.get(arch, PORTABLE)
    if precision not in target.precisions:
        target = PORTABLE
    return replace(target, packing=PLAIN) if precision == "bf16" else target
