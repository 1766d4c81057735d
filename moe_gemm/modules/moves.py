"""torch's rules for where a module goes, for modules that keep their weights in their own form."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

NO_VALUES = "tensors on the meta device have no values to copy"


def destination(fn: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> torch.device:
    """Where `Module._apply` is to take a module. Only `to_empty` can leave the meta device."""
    # A move shows on a byte tensor; a dtype cast, which must change nothing, does not.
    return fn(torch.empty(1, dtype=torch.uint8, device=device)).device


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor on a device. One that has no values arrives as zeros."""
    return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)


def backend_on(device: torch.device, wanted: str) -> str:
    """Nothing runs on the meta device, so a named backend is asked for only after it."""
    return "auto" if device.type == "meta" else wanted


def after_loading(
    key: str, source: torch.device, own: torch.device, metadata: Mapping[str, Any]
) -> torch.device:
    """Where `load_state_dict` leaves a module. With `assign=True`, that is where the state is."""
    if metadata.get("assign_to_params_buffers"):
        return source
    if source.type == "meta" != own.type:
        raise ValueError(f"{key}: {NO_VALUES}")
    if own.type == "meta" != source.type:
        warnings.warn(
            f"for {key}: copying from a non-meta tensor to a module on the meta device is a "
            "no-op. Pass assign=True, or call to_empty first",
            stacklevel=2,
        )
    return own
