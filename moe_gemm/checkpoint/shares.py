"""Which experts and which intermediate channels a rank holds."""

from dataclasses import dataclass

from moe_gemm._checks import check_int
from moe_gemm.formats.geometry import cdiv
from moe_gemm.ops.presets import split_evenly


@dataclass(frozen=True)
class Rank:
    """A place in expert and tensor parallelism. Where sizes do not divide, the first get more."""

    ep_rank: int = 0
    ep_size: int = 1
    tp_rank: int = 0
    tp_size: int = 1

    def __post_init__(self) -> None:
        for axis, rank, size in (
            ("ep", self.ep_rank, self.ep_size),
            ("tp", self.tp_rank, self.tp_size),
        ):
            if check_int(f"{axis}_rank", rank, 0) >= check_int(f"{axis}_size", size, 1):
                raise ValueError(f"{axis}_rank must be below {axis}_size = {size}, got {rank}")

    def experts(self, count: int) -> range:
        """Of all `count`."""
        if self.ep_size > count:
            raise ValueError(f"ep_size must be at most the {count} experts, got {self.ep_size}")
        return split_evenly(count, self.ep_size)[self.ep_rank]

    def channels(self, intermediate: int, block: int) -> range:
        """Whole blocks, so that no scale spans two ranks. The last block may be short."""
        count = cdiv(intermediate, block)
        if self.tp_size > count:
            raise ValueError(
                f"tp_size must be at most {count}, the blocks of {block} in {intermediate} "
                f"intermediate channels, got {self.tp_size}"
            )
        blocks = split_evenly(count, self.tp_size)[self.tp_rank]
        return range(block * blocks.start, min(block * blocks.stop, intermediate))
