"""The 4-bit codes of NVFP4 and MXFP4. A byte holds two, with the even one in its low nibble."""

import torch

from moe_gemm.formats import nibbles

MAX_CODE = 6.0
MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, MAX_CODE)
SIGN_BIT = 8


def decode(codes: torch.Tensor) -> torch.Tensor:
    """Decodes bytes `[..., K/2]` to float32 values `[..., K]`."""
    # Worked out on the device, since a copy from the host could not be captured in a graph.
    code = torch.arange(SIGN_BIT, dtype=torch.float32, device=codes.device)
    magnitudes = torch.maximum(code / 2, torch.maximum(code - 2, 2 * code - 8))
    values = torch.cat([magnitudes, -magnitudes])
    byte_values = torch.cartesian_prod(values, values).flip(1)
    return torch.nn.functional.embedding(codes.int(), byte_values).flatten(-2)


def encode(values: torch.Tensor) -> torch.Tensor:
    """Rounds values `[..., K]` to the bytes of the nearest codes. A tie goes to the even code."""
    magnitudes = values.abs()
    codes = values.signbit().to(torch.uint8) * SIGN_BIT
    for code in range(1, len(MAGNITUDES)):
        midpoint = (MAGNITUDES[code - 1] + MAGNITUDES[code]) / 2
        codes += magnitudes > midpoint if code % 2 else magnitudes >= midpoint
    return nibbles.join(codes)


def nonzero_blocks(codes: torch.Tensor, block: int) -> torch.Tensor:
    """`[..., K/block]`: whether each run of `block` codes has one that is not zero."""
    return (torch.unflatten(codes, -1, (-1, block // 2)) & 0x77).amax(-1).ne(0)
