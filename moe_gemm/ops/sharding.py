"""How experts and their intermediate channels are shared out among ranks."""

from itertools import pairwise

from moe_gemm.formats.base import WeightFormat
from moe_gemm.formats.geometry import cdiv

_SGLANG_MXFP4_MULTIPLE = 64


def split_evenly(total: int, ranks: int) -> list[range]:
    """Each rank's run. The first ranks get the remainder."""
    each, extra = divmod(total, ranks)
    starts = (rank * each + min(rank, extra) for rank in range(ranks + 1))
    return [range(start, end) for start, end in pairwise(starts)]


def format_for_ranks(weights: WeightFormat, size: int, ranks: int) -> WeightFormat:
    """The format itself, or one with smaller groups if it has too few for every rank to get one."""
    fitting = (each for each in (weights, *weights.finer()) if size // each.size_multiple >= ranks)
    return next(fitting, [weights, *weights.finer()][-1])


def split_channels(size: int, ranks: int, weights: WeightFormat, argument: str) -> list[range]:
    """Each rank's run of intermediate channels. An error calls the ranks by `argument`.

    A run is whole blocks of scales. With more ranks than blocks, several share a block's scale.
    """
    block, step = weights.shard_multiple, weights.size_multiple
    if ranks > (most := cdiv(size, step)):
        raise ValueError(
            f"{argument} must be at most {most}, the runs of {step} in {size} intermediate "
            f"channels, got {ranks}"
        )
    blocks = [range(start, min(start + block, size)) for start in range(0, size, block)]
    if ranks <= len(blocks):
        runs = split_evenly(len(blocks), ranks)
        return [range(blocks[run[0]].start, blocks[run[-1]].stop) for run in runs]
    sharers = [1] * len(blocks)
    for _ in range(ranks - len(blocks)):
        sharers[max(range(len(blocks)), key=lambda i: len(blocks[i]) / sharers[i])] += 1
    return [
        channels[run.start * step : run.stop * step]
        for channels, count in zip(blocks, sharers, strict=True)
        for run in split_evenly(cdiv(len(channels), step), count)
    ]


def engine_shards(size: int, ranks: int, weights: WeightFormat) -> list[tuple[int, WeightFormat]]:
    """The channels and format of a tensor-parallel rank in an engine, vLLM's usual one first.

    Engines give every rank the same share, and pad it where its scales would not fit.
    """
    shard, block = cdiv(size, ranks), weights.shard_multiple
    formats = (each for each in (weights, *weights.finer()) if shard % each.size_multiple == 0)
    weights = next(formats, weights)
    # A shard can take part of one block of scales, but not parts of two.
    is_cut_once = shard % (block // 2) == 0 or shard == block // 4
    multiples = [] if is_cut_once else [block]
    # Weights that are rounded as they load get scales of their own, and so need no such padding.
    multiples += [weights.size_multiple]
    multiples += [_SGLANG_MXFP4_MULTIPLE] * (weights.name == "mxfp4")
    return [(shard + -shard % multiple, weights) for multiple in multiples]
