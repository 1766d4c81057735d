"""Four-bit values, two to a byte, with the even one in the low four bits."""

import torch


def join(values: torch.Tensor) -> torch.Tensor:
    """From uint8 values `[..., K]` to bytes `[..., K/2]`."""
    return values[..., 0::2] | values[..., 1::2] << 4


def split(pairs: torch.Tensor) -> torch.Tensor:
    """From bytes `[..., K/2]` to uint8 values `[..., K]`."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
