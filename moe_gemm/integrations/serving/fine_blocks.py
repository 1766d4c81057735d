"""FP8 shards that begin or end inside a block, so that two ranks share the block's scale."""

from dataclasses import dataclass

import torch

from moe_gemm.integrations.serving.schemes import FP8_BLOCK_SIZE


@dataclass(frozen=True)
class FineBlocks:
    """An engine loads such a shard in finer blocks, among which it repeats each scale.

    Our format lets only the last block be partial. The order of an expert's intermediate channels
    does not change its output, so a partial block at a shard's start is moved to its end.

    Attributes:
        size: How many channels the engine's blocks have.
        head: How many of the shard's channels come before its first whole block.
    """

    size: int
    head: int

    @staticmethod
    def of_shard(size: int, channels: int, rank: int) -> "FineBlocks | None":
        """Describes one of several equal shards. None if some would have two partial blocks."""
        if FP8_BLOCK_SIZE % (channels % FP8_BLOCK_SIZE) or (
            channels > FP8_BLOCK_SIZE and 2 * channels % FP8_BLOCK_SIZE
        ):
            return None
        return FineBlocks(size, -rank * channels % FP8_BLOCK_SIZE % channels)

    def join(self, codes: torch.Tensor, scales: torch.Tensor, axis: int) -> list[torch.Tensor]:
        """The codes and scales in the checkpoint's blocks. `axis` is that of the channels."""
        # vLLM cuts the blocks along both axes, and SGLang only along the channels.
        down, across = (FP8_BLOCK_SIZE * scales.shape[i] // codes.shape[i] for i in (1, 2))
        joined = scales.roll(-self.head // self.size, axis)[:, ::down, ::across]
        return [_roll(codes, -self.head, axis), joined.contiguous()]

    def restore(self, codes: torch.Tensor, axis: int) -> torch.Tensor:
        """Puts joined codes back in the engine's order."""
        return _roll(codes, self.head, axis)


def _roll(codes: torch.Tensor, shift: int, axis: int) -> torch.Tensor:
    return codes.view(torch.uint8).roll(shift, axis).view(codes.dtype) if shift else codes
