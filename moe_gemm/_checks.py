"""Argument checks whose errors name the argument, what was expected and what came."""

import numbers
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch


def alternatives(values: Collection[object]) -> str:
    """'a, b or c'."""
    *others, last = map(str, values)
    return f"{', '.join(others)} or {last}" if others else last


def check_tensor(
    name: str,
    value: object,
    dtypes: Collection[torch.dtype],
    shape: tuple[int, ...] | None = None,
    device: torch.device | None = None,
) -> None:
    """Checks the type, and the shape and device if given."""
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {alternatives(dtypes)}, got {value.dtype}")
    if shape is not None and value.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, got {value.device}")


def check_int(name: str, value: Any, least: int) -> int:
    """Returns a plain int."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def check_choice(name: str, value: object, allowed: Sequence[object]) -> None:
    """Checks that the value is one of a few."""
    if value not in allowed:
        raise ValueError(
            f"{name} must be {alternatives([repr(a) for a in allowed])}, got {value!r}"
        )


def expand_home(name: str | os.PathLike[str]) -> Path:
    """Unlike `Path.expanduser`, it leaves the name of a user with no home as it is."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


FLOAT32 = torch.finfo(torch.float32)
"""Kernels take every number in float32, so that is where it must be in range."""
ACTIVATION_DTYPES = (torch.bfloat16, torch.float16)
ID_DTYPES = (torch.int32, torch.int64)
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
