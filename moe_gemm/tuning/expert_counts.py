"""Recorded tokens per expert, read from their files and turned back into ids."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from autotune import bucket
from autotune.keys import whole_number
from autotune.tables.csv_text import Parser, describe_faults, read_file, read_sheet
from autotune.tables.shapes import has_columns, recorded_files
from autotune.tables.table_format import format_version

FORMAT = 1
_SIZES = ("num_experts", "top_k", "tokens")
_REQUIRED = ("format", *_SIZES, "expert_0")


def count_columns(num_experts: int) -> list[str]:
    """Names the column of each expert's count."""
    return [f"expert_{index}" for index in range(num_experts)]


def holds_counts(path: Path) -> bool:
    """Tells from its header whether a file holds expert counts."""
    return has_columns(path, ["expert_0"])


@dataclass(frozen=True)
class Batch:
    """One recorded call."""

    tokens: int
    top_k: int
    counts: tuple[int, ...]

    def busiest_rank(self, local: int) -> tuple[int, ...]:
        """Returns the counts of the rank that gets most tokens, if each has `local` experts."""
        last = len(self.counts) - local
        firsts = (min(first, last) for first in range(0, len(self.counts), local))
        return max((self.counts[first : first + local] for first in firsts), key=sum)

    def ids(self, tokens: int, seed: int, local: int | None = None) -> torch.Tensor:
        """Makes `[tokens, top_k]` ids on the CPU, with the counts scaled and -1 in spare slots.

        With `local`, they are the busiest rank's alone, relative to its offset.
        """
        counts = torch.tensor(self.busiest_rank(local) if local else self.counts, device="cpu")
        # Rounding the running sum keeps the total within the slots.
        ends = (counts.cumsum(0) * tokens + self.tokens // 2) // self.tokens
        slots = torch.arange(tokens * self.top_k, device="cpu")
        experts = torch.searchsorted(ends, slots, right=True)
        # Column by column, so that an expert meets a token twice only if its count demands it.
        ids = experts.where(experts < len(counts), -1).view(self.top_k, tokens).T
        order = torch.randperm(tokens, generator=torch.Generator().manual_seed(seed), device="cpu")
        return ids[order].int().contiguous()


def _batch(cells: dict[str, str]) -> Batch:
    experts, top_k, tokens = (int(cells[name]) for name in _SIZES)
    names = count_columns(min(experts, len(cells)))
    if blank := [name for name in names if not cells.get(name)]:
        raise ValueError(f"num_experts is {experts}, but {blank[0]} is blank or absent")
    counts = tuple(int(cells[name]) for name in names)
    if cells.get(f"expert_{experts}"):
        raise ValueError(f"num_experts is {experts}, but expert_{experts} has a count")
    if not 0 < sum(counts) <= tokens * top_k:
        raise ValueError(f"the counts add up to {sum(counts)}, not to 1..{tokens * top_k}")
    return Batch(tokens, top_k, counts)


def read_batches(path: Path) -> list[Batch]:
    """Raises `ValueError`, with line and cause, if any line is damaged or ambiguous."""
    sheet = read_sheet(read_file(path), _REQUIRED)
    parsers: dict[str, Parser] = {"format": partial(format_version, latest=FORMAT)}
    parsers |= dict.fromkeys(_SIZES, whole_number)
    for name in sheet.columns:
        if name.startswith("expert_"):
            parsers[name] = lambda text: text and whole_number(text)
    lines, columns = sheet.parse(parsers)
    batches = []
    for line, cells in zip(lines, zip(*columns.values(), strict=True), strict=True):
        try:
            if line not in sheet.faults:
                batches.append(_batch(dict(zip(columns, cells, strict=True))))
        except ValueError as error:
            sheet.faults[line] = str(error)
    if sheet.faults:
        raise ValueError(describe_faults(path, sheet.faults))
    return batches


class ExpertCounts:
    """The batches in some recorded files and folders, by model and token bucket."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._batches: dict[tuple[int, int, int], list[Batch]] = defaultdict(list)
        for path in filter(holds_counts, recorded_files(paths)):
            self.add(path)

    def add(self, path: Path) -> None:
        """Reads one file."""
        for batch in read_batches(path):
            self._batches[len(batch.counts), batch.top_k, bucket(batch.tokens)].append(batch)

    def usual(self, num_experts: int, top_k: int, tokens: int) -> list[Batch]:
        """Ranks a bucket's batches by active experts and then by skew, and keeps the middle half.

        So the dummy batches of a warm-up do not count.
        """
        batches = self._batches.get((num_experts, top_k, bucket(tokens)), [])
        ranked = sorted(batches, key=lambda b: (-b.counts.count(0), -max(b.counts), b.counts))
        trim = (len(ranked) + 1) // 4
        return ranked[trim : len(ranked) - trim]

    def typical(self, num_experts: int, top_k: int, tokens: int) -> Batch | None:
        """Returns the bucket's median batch, if it has any."""
        batches = self.usual(num_experts, top_k, tokens)
        return batches[len(batches) // 2] if batches else None

    def describe(self) -> str:
        """Lists the models and their buckets, for a message."""
        buckets = defaultdict(list)
        for experts, top_k, tokens in sorted(self._batches):
            buckets[f"E {experts}, k {top_k}"].append(str(tokens))
        return "; ".join(
            f"{model} at {', '.join(sizes)} tokens" for model, sizes in buckets.items()
        )
