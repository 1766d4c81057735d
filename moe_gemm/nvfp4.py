"""Where an `NVFP4Tensor` that release 2ab7912 pickled looks for its constructor."""

import torch

from moe_gemm.formats.nvfp4 import NVFP4Tensor


def _from_bytes(codes: torch.Tensor, scale_bytes: torch.Tensor, scale: torch.Tensor) -> NVFP4Tensor:
    return NVFP4Tensor(codes, scale_bytes.view(torch.float8_e4m3fn), scale)
