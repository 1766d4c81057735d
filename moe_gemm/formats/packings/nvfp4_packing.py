"""What the exact packings of NVFP4 share."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from typing_extensions import override

from moe_gemm.formats.base import Matrix
from moe_gemm.formats.nvfp4 import BLOCK, NVFP4Tensor
from moe_gemm.formats.packings.base import Packed, Packing


class NVFP4Packing(Packing[NVFP4Tensor]):
    """The data holds codes and block scales. The scales are the matrices' global scales."""

    @abstractmethod
    def panel_shape(self, width: int) -> tuple[int, ...]:
        """The shape of one panel's bytes."""

    @abstractmethod
    def pack_panels(self, codes: torch.Tensor, scale_bytes: torch.Tensor) -> torch.Tensor:
        """Packs the row-major bytes of whole panels."""

    @abstractmethod
    def unpack_panels(self, packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns row-major codes and scale bytes, with the padding."""

    @override
    def shapes(self, count: int, rows: int, width: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (self.panels(count, rows), *self.panel_shape(width)), (count,)

    @override
    def pack(self, matrices: Sequence[NVFP4Tensor]) -> Packed:
        codes = self.in_panels([matrix.codes for matrix in matrices])
        scale_bytes = self.in_panels([matrix.block_scales.view(torch.uint8) for matrix in matrices])
        scales = torch.stack([matrix.global_scale for matrix in matrices], 1)
        return Packed(self.pack_panels(codes, scale_bytes).unflatten(0, (len(scales), -1)), scales)

    @override
    def unpack(self, packed: Packed, count: int, rows: int, width: int) -> list[Matrix]:
        codes, scale_bytes = (
            self.deinterleave(part.unflatten(0, (len(packed.data), -1)), count, rows)
            for part in self.unpack_panels(packed.data.flatten(0, 1))
        )
        return [
            NVFP4Tensor(
                codes[part][..., : width // 2],
                scale_bytes[part][..., : width // BLOCK].view(torch.float8_e4m3fn),
                packed.scales[:, part],
            )
            for part in range(count)
        ]
