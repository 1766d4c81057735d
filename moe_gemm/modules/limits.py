"""Refuses at once a token count that no call could have, rather than working up to it."""

import os

import torch

import autotune
from moe_gemm._checks import check_int
from moe_gemm.ops.moe import MAX_ROUTES


def check_tokens(name: str, tokens: int, least: int, top_k: int = 1) -> int:
    """Returns a token count as an int, if a call may have so many tokens at this top-k."""
    tokens = check_int(name, tokens, least)
    if top_k > MAX_ROUTES:
        raise ValueError(f"top_k must be at most {MAX_ROUTES}")
    if tokens * top_k > MAX_ROUTES:
        why = f" with a top-k of {top_k}, as a call may have {MAX_ROUTES} routes" * (top_k > 1)
        raise ValueError(f"{name} must be at most {MAX_ROUTES // top_k}{why}")
    return tokens


def check_room_to_tune(max_tokens: int, token_bytes: int, device: torch.device) -> None:
    """Raises `ValueError` if tuning is on, and the largest call's x and output would not fit."""
    if not autotune.is_tuning():
        return
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if max_tokens * token_bytes > memory:
        raise ValueError(
            f"max_tokens is too large to tune for: x and the output of {max_tokens} tokens take "
            f"{max_tokens * token_bytes >> 30} GiB, and {device} has {memory >> 30} GiB"
        )
