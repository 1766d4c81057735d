"""Records how many tokens real batches send to each expert, without waiting for the GPU."""

import atexit
import logging
import os
import threading
import time
from collections import Counter
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from autotune import bucket
from autotune.tables import recorder
from moe_gemm._checks import ID_DTYPES, check_int, check_tensor
from moe_gemm.settings import read_record_dir
from moe_gemm.tuning.expert_counts import FORMAT, count_columns

SAMPLES_PER_DOUBLING = 4
EXIT_WAIT_S = 2.0
log = logging.getLogger(__name__)


class _Sample(NamedTuple):
    folder: Path
    shape: torch.Size
    counts: torch.Tensor
    """On the host, and valid once `copied` has happened."""
    copied: torch.cuda.Event | None


_calls: Counter[tuple[Path, int, int, int]] = Counter()
_in_flight: list[_Sample] = []
_lock = threading.Lock()


def _is_sampled(call: int) -> bool:
    """Ever more rarely, so a file stays small and still follows a server that runs for weeks."""
    return call % (1 << max(call.bit_length() - SAMPLES_PER_DOUBLING.bit_length(), 0)) == 0


def _count(
    topk_ids: torch.Tensor, num_experts: int
) -> tuple[torch.Tensor, torch.cuda.Event | None]:
    # bincount would read the largest id on the host. Ids out of range go to two spare bins.
    bins = topk_ids.flatten().long().clamp(-1, num_experts) + 1
    counts = bins.new_zeros(num_experts + 2).scatter_add_(0, bins, torch.ones_like(bins))[1:-1]
    if not counts.is_cuda:
        return counts.cpu(), None
    on_host = torch.empty(num_experts, dtype=counts.dtype, device="cpu", pin_memory=True)
    on_host.copy_(counts, non_blocking=True)
    return on_host, torch.cuda.current_stream(counts.device).record_event()


def _write(sample: _Sample) -> None:
    counts, (tokens, top_k) = sample.counts.tolist(), sample.shape
    if any(counts):
        sizes = {"format": FORMAT, "num_experts": len(counts), "top_k": top_k, "tokens": tokens}
        cells = {**sizes, **dict(zip(count_columns(len(counts)), counts, strict=True))}
        recorder.append(sample.folder, "expert_counts", {n: str(v) for n, v in cells.items()})


def _collect() -> None:
    while _in_flight and ((copied := _in_flight[0].copied) is None or copied.query()):
        _write(_in_flight.pop(0))
    if recorder.waiting:
        recorder.retry()


@atexit.register
def _collect_at_exit() -> None:
    # A short wait, not a sync: a GPU that hangs must not keep the process from ending.
    deadline = time.monotonic() + EXIT_WAIT_S
    with _lock, suppress(RuntimeError):
        while _in_flight and time.monotonic() < deadline:
            _collect()


@cache
def _note_capture() -> None:
    log.warning("expert counts are not recorded inside a CUDA graph; record them after its replay")


def record_expert_counts(topk_ids: torch.Tensor, num_experts: int) -> None:
    """Records a batch's tokens per expert in `MOE_GEMM_RECORD_DIR`, for `moe-gemm tune` to replay.

    It does nothing if that is unset, and never syncs. It may be called for every batch: the first
    few of each size are kept, and then ever fewer.

    Args:
        topk_ids: `[T, k]` global expert ids. One outside `0..num_experts - 1` is not counted.
        num_experts: Over all ranks.
    """
    check_tensor("topk_ids", topk_ids, ID_DTYPES)
    if topk_ids.dim() != 2:
        raise ValueError(f"topk_ids must have shape [T, k], got {list(topk_ids.shape)}")
    num_experts = check_int("num_experts", num_experts, 1)
    if (folder := read_record_dir()) is None or not topk_ids.numel():
        return
    if recorder.is_capturing():
        _note_capture()
        return
    tokens, top_k = topk_ids.shape
    with _lock:
        _calls[kind := (folder, num_experts, top_k, bucket(tokens))] += 1
        if _is_sampled(_calls[kind]):
            _in_flight.append(_Sample(folder, topk_ids.shape, *_count(topk_ids, num_experts)))
        _collect()


os.register_at_fork(after_in_child=_in_flight.clear)
