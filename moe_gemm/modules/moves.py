"""torch's rules for where a module goes, for modules that keep their weights in their own form."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

NO_VALUES = "tensors on the meta device have no values to copy"


def destination(fn: Callable[[torch.Tensor], torch.Tensor], device: torch.device) -> torch.device:
    """Returns where `Module._apply` takes a module. Only `to_empty` can leave the meta device."""
    # A move shows on a byte tensor; a dtype cast, which must change nothing, does not.
    return fn(torch.empty(1, dtype=torch.uint8, device=device)).device


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Moves a tensor to a device. One that has no values arrives as zeros."""
    return torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)


def backend_on(device: torch.device, wanted: str) -> str:
    """Nothing runs on the meta device, so a named backend is asked for only after it."""
    return "auto" if device.type == "meta" else wanted


def is_assigning(metadata: Mapping[str, Any]) -> bool:
    """Whether `load_state_dict` was called with `assign=True`."""
    return bool(metadata.get("assign_to_params_buffers"))


def check_values(key: str, source: torch.device, own: torch.device, assign: bool) -> None:
    """Raises `ValueError` if a load would copy from the meta device into real storage."""
    if source.type == "meta" != own.type and not assign:
        raise ValueError(f"{key}: {NO_VALUES}")


def after_loading(
    key: str, source: torch.device, own: torch.device, metadata: Mapping[str, Any]
) -> torch.device:
    """Returns where a load leaves a module. With `assign=True`, that is where the state is."""
    if is_assigning(metadata):
        return source
    if own.type == "meta" != source.type:
        warnings.warn(
            f"for {key}: copying from a non-meta tensor to a module on the meta device is a "
            "no-op. Pass assign=True, or call to_empty first",
            stacklevel=2,
        )
    return own
