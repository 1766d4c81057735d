"""Four-bit values, two to a byte, with the even one in the low four bits."""

import torch


def join(values: torch.Tensor) -> torch.Tensor:
    """Packs uint8 values `[..., K]` into bytes `[..., K/2]`."""
    return values[..., 0::2] | values[..., 1::2] << 4


def split(pairs: torch.Tensor) -> torch.Tensor:
    """Unpacks bytes `[..., K/2]` into uint8 values `[..., K]`."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
