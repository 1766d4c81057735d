"""Results as text: every figure of a run, its arms side by side, and several runs compared."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean

from tabulate import tabulate

from bench_moe.peers import PEERS
from bench_moe.results import Result, Run

Times = Mapping[int, float]
"""Microseconds, by token count."""

_COLUMNS = (
    ("tokens", "num_tokens", "{}"),
    ("arm", "arm", "{}"),
    ("rank", "rank", "{}"),
    ("rows", "local_rows", "{}"),
    ("experts", "active_experts", "{}"),
    ("layer us", "layer_us", "{:.1f}"),
    ("spread", "spread", "{:.1%}"),
    ("FC1 us", "fc1_us", "{:.1f}"),
    ("FC2 us", "fc2_us", "{:.1f}"),
    ("dispatch us", "dispatch_us", "{:.1f}"),
    ("compute us", "compute_us", "{:.1f}"),
    ("combine us", "combine_us", "{:.1f}"),
    ("total us", "total_us", "{:.1f}"),
    ("block us", "block_us", "{:.1f}"),
    ("TB/s", "tbps", "{:.2f}"),
    ("TFLOP/s", "tflops", "{:.1f}"),
    ("roofline", "roofline_share", "{:.0%}"),
    ("error", "error", "{:.4f}"),
    ("FC1 tactic", "tactics", "{0[fc1]}"),
    ("FC2 tactic", "tactics", "{0[fc2]}"),
)


def _table(columns: Mapping[str, Sequence[str]], style: str = "plain") -> str:
    return tabulate(columns, "keys", tablefmt=style, stralign="right", disable_numparse=True)


def by_arm(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Groups the results, with our arms before the peers."""
    arms = sorted(dict.fromkeys(r["arm"] for r in results), key=lambda arm: arm in PEERS)
    return {arm: [result for result in results if result["arm"] == arm] for arm in arms}


def times_of(results: Sequence[Result]) -> Times:
    """Returns one arm's times."""
    return {result["num_tokens"]: result["layer_us"] for result in results}


def ratios(times: Times, baseline: Times) -> Times:
    """Divides one arm's times by another's, at the token counts that both have."""
    return {tokens: us / baseline[tokens] for tokens, us in times.items() if tokens in baseline}


def _means(results: Sequence[Result]) -> list[str]:
    arms, lines = by_arm(results), []
    first = next(iter(arms))
    sizes = len({result["num_tokens"] for result in results})
    for arm, own in arms.items():
        line = f"geometric mean, {arm}: {geometric_mean(times_of(own).values()):.1f} us"
        if all(shares := [result["roofline_share"] for result in own]):
            line += f", {geometric_mean(shares):.0%} of the roofline"
        if arm != first and (common := ratios(times_of(own), times_of(arms[first]))):
            line += f", {geometric_mean(common.values()):.3f}x {first}'s time"
        lines.append(line + f" (at {len(own)} of {sizes} sizes)" * (len(own) < sizes))
    return lines


def _detail(results: Sequence[Result]) -> str:
    is_plain_run = all(result["arm"] == "autotune" for result in results)
    columns = {
        heading: ["-" if r.get(field) is None else style.format(r[field]) for r in results]
        for heading, field, style in _COLUMNS
        if any(r.get(field) is not None for r in results) and not (field == "arm" and is_plain_run)
    }
    return "\n".join([_table(columns), *_means(results)])


def describe_run(run: Run) -> str:
    """Returns a line for each cell that has a time, each arm's mean, and the roofline."""
    parts = [_detail(run.results)] if run.results else []
    if unfinished := run.unfinished():
        parts.append(f"Not finished at {', '.join(map(str, unfinished))} tokens.")
    if run.roofline:
        parts.append(f"Roofline on this card: {run.roofline}.")
    return "\n\n".join(parts)


def side_by_side(series: Mapping[str, Times], style: str = "plain") -> str:
    """Gives each series a column. Beside a time is its ratio to the first column's."""
    counts = sorted({tokens for times in series.values() for tokens in times})
    first = next(iter(series))
    columns = {"tokens": [*map(str, counts), "geometric mean"]}
    for name, times in series.items():
        relative = {} if name == first else ratios(times, series[first])
        cells = {tokens: f"{us:.1f}" for tokens, us in times.items()}
        cells |= {tokens: f"{cells[tokens]} ({ratio:.2f}x)" for tokens, ratio in relative.items()}
        mean = f"{geometric_mean(relative.values()):.3f}x" if relative else ""
        columns[name] = [*(cells.get(tokens, "-") for tokens in counts), mean]
    return _table(columns, style)


def arms_side_by_side(run: Run, style: str = "plain") -> str:
    """Sets the arms against the first. With several peers, it adds the best at each size."""
    series = {arm: times_of(results) for arm, results in by_arm(run.results).items()}
    if len(series.keys() & PEERS) > 1:
        theirs = (result for result in run.results if result["arm"] in PEERS)
        series["best peer"] = times_of(sorted(theirs, key=lambda result: -result["layer_us"]))
    return side_by_side(series, style)
