"""Checks and times the layer with its collectives. All ranks do so together."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import distributed

from autotune.timing import FLUSH_BYTES, WARMUP_ROUNDS
from bench_moe.block import BlockParts, block_fields
from bench_moe.failures import Failures
from bench_moe.measure import Inputs
from moe_gemm import FusedMoE
from moe_gemm.modules.parallel import ParallelMoE
from moe_gemm.ops.sharding import split_evenly
from moe_gemm.tuning.accuracy import check_output

Steps = Sequence[Callable[[Any], Any]]
"""Each takes what the one before gave."""
FLUSHES = 8
"""One empties the L2. The others keep the GPU busy until the host has queued all the steps."""


def _sample_on_host(steps: Steps, value: Any) -> list[float]:
    distributed.barrier()
    marks = [time.perf_counter()]
    for step in steps:
        value = step(value)
        marks.append(time.perf_counter())
    return [(end - start) * 1e6 for start, end in pairwise(marks)]


def _sample_on_gpu(flush: torch.Tensor, steps: Steps, value: Any) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(steps) + 1)]
    for _ in range(FLUSHES):
        total = flush.sum()
    # Lines the ranks up on their streams, where a barrier would hold the host back as well.
    distributed.all_reduce(total)
    marks[0].record()
    for step, mark in zip(steps, marks[1:], strict=True):
        value = step(value)
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in pairwise(marks)]


def _time_steps(steps: Steps, value: Any, device: torch.device, rounds: int) -> list[float]:
    """Returns the median of each step, and then that of their sum."""
    sample: Callable[[Steps, Any], list[float]] = _sample_on_host
    if device.type == "cuda":
        sample = partial(_sample_on_gpu, torch.empty(FLUSH_BYTES // 4, device=device))
    samples = [sample(steps, value) for _ in range(WARMUP_ROUNDS + rounds)][WARMUP_ROUNDS:]
    return [*map(median, zip(*samples, strict=True)), median(map(sum, samples))]


def _own_tokens(mode: str, tokens: int) -> tuple[list[int], slice]:
    """Returns every rank's token count, and where this rank's tokens lie among all."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    if mode.startswith("T"):
        return [tokens] * ranks, slice(None)
    runs = split_evenly(tokens, ranks)
    return list(map(len, runs)), slice(runs[rank].start, runs[rank].stop)


def _measure_arm(
    whole: ParallelMoE,
    parts: BlockParts | None,
    inputs: Sequence[torch.Tensor],
    counts: list[int],
    expected: torch.Tensor,
    rounds: int,
) -> Callable[[], dict[str, Any]]:
    """Returns the check, which gives the fields. A rank that raised here would strand the rest."""
    x = inputs[0]
    out = whole(*inputs, token_counts=counts)
    steps: Steps = (
        partial(whole._dispatch, counts=counts),
        lambda gathered: whole.layer(*gathered),
        partial(whole._combine, counts=counts),
    )
    names = "dispatch_us", "compute_us", "combine_us", "total_us"
    times = dict(zip(names, _time_steps(steps, inputs, x.device, rounds), strict=True))
    if parts:
        block = partial(parts.around(whole), token_counts=counts)
        block_out, block_us = block(x), _time_steps([block], x, x.device, rounds)[0]

    def check() -> dict[str, Any]:
        fields = {**times, "total_error": check_output(out, expected)}
        if parts:
            error = check_output(block_out, parts.expected(x, expected))
            fields |= block_fields(parts, block_us, error)
        return fields

    return check


def measure_parallel(
    layers: Mapping[str, FusedMoE],
    mode: str,
    parts: BlockParts | None,
    inputs: Inputs,
    expected: Mapping[str, torch.Tensor],
    rounds: int,
    failures: Failures,
) -> dict[str, dict[str, Any]]:
    """Returns the further fields of each right arm's `Measurement`.

    `expected` is this rank's part of the sum.
    """
    counts, own = _own_tokens(mode, len(inputs[0]))
    own_inputs = [tensor[own] for tensor in inputs]
    fields = {}
    for arm, layer in layers.items():
        total = expected[arm].clone()
        distributed.all_reduce(total)
        whole = ParallelMoE(layer, mode)
        check = _measure_arm(whole, parts, own_inputs, counts, total[own], rounds)
        with failures.of(arm):
            fields[arm] = check()
    return fields
