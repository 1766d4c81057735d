"""Which experts and which intermediate channels a rank holds."""

from dataclasses import dataclass

from moe_gemm._checks import check_int
from moe_gemm.formats.base import WeightFormat
from moe_gemm.ops.sharding import split_channels, split_evenly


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
        """This rank's run of a layer's `count` experts."""
        if self.ep_size > count:
            raise ValueError(f"ep_size must be at most the {count} experts, got {self.ep_size}")
        return split_evenly(count, self.ep_size)[self.ep_rank]

    def channels(self, intermediate: int, weights: WeightFormat) -> range:
        """This rank's run of each expert's intermediate channels."""
        return split_channels(intermediate, self.tp_size, weights, "tp_size")[self.tp_rank]
