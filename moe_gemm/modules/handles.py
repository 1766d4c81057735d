"""How a `torch.library` op finds the object that runs it.

A handle is a tensor, so that it is an input of the graph and one graph serves all layers of a
shape. It is on the object's device, as CUDA graphs need their inputs to be.
"""

import secrets
from typing import Any
from weakref import WeakValueDictionary

import torch

_by_address: WeakValueDictionary[int, Any] = WeakValueDictionary()
_by_value: WeakValueDictionary[int, Any] = WeakValueDictionary()


def new_handle(owner: object, device: torch.device) -> torch.Tensor:
    """Returns `owner._handle`. It is random, so that another process's graph finds nothing."""
    value = secrets.randbits(63)
    with torch.inference_mode(False):
        handle = torch.tensor([value], dtype=torch.int64, device=device)
    _by_address[handle.data_ptr()] = _by_value[value] = owner
    return handle


def owner_of(handle: torch.Tensor, kind: str) -> Any:
    """Returns the object that a handle stands for. `kind` names its class in the error."""
    address = handle.data_ptr()
    owner = _by_address.get(address)
    # An owner that has moved leaves its old address to others.
    if owner is None or owner._handle.data_ptr() != address:
        # A copy of a handle has to be read, which waits for the device.
        owner = _by_value.get(int(handle))
    if owner is None:
        raise RuntimeError(
            f"this graph's {kind} no longer exists. A graph does not hold it, so it runs only "
            "in the process that made it, while the module is alive."
        )
    return owner
