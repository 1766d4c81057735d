"""The results, as JSON rows and as a table."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import geometric_mean
from typing import Any

from tabulate import tabulate

from bench_moe.measure import Measurement
from bench_moe.roofline import Roofline

FORMAT = 1
Result = dict[str, Any]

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


def _rates(measurement: Measurement, roofline: Roofline | None) -> Result:
    us, flops, weight_bytes = measurement.layer_us, measurement.flops, measurement.weight_bytes
    roofline_us = roofline.us(flops, weight_bytes) if roofline else None
    return {
        **asdict(measurement),
        "tbps": weight_bytes / us / 1e6,
        "tflops": flops / us / 1e6,
        "roofline_us": roofline_us,
        "roofline_share": roofline_us / us if roofline_us else None,
    }


def summarize(
    tokens: int, arm: str, ranks: Sequence[Measurement], roofline: Roofline | None
) -> Result:
    """The slowest rank's figures, with every rank's under `ranks`."""
    rows = [_rates(measurement, roofline) for measurement in ranks]
    slowest = max(rows, key=lambda row: row["layer_us"])
    return {"num_tokens": tokens, "arm": arm, **slowest, "ranks": rows}


def format_table(results: Sequence[Result]) -> str:
    """One line per token count and arm, then each arm's geometric mean."""
    arms = list(dict.fromkeys(result["arm"] for result in results))
    columns = {
        heading: ["-" if r[field] is None else style.format(r[field]) for r in results]
        for heading, field, style in _COLUMNS
        if results[0][field] is not None and (field != "arm" or arms != ["autotune"])
    }
    lines = [tabulate(columns, "keys", tablefmt="plain", stralign="right", disable_numparse=True)]

    baseline = {r["num_tokens"]: r["layer_us"] for r in results if r["arm"] == arms[0]}
    for arm in arms:
        own = [result for result in results if result["arm"] == arm]
        line = f"geometric mean, {arm}: {geometric_mean(r['layer_us'] for r in own):.1f} us"
        if own[0]["roofline_share"] is not None:
            line += f", {geometric_mean(r['roofline_share'] for r in own):.0%} of the roofline"
        if arm != arms[0]:
            ratio = geometric_mean(r["layer_us"] / baseline[r["num_tokens"]] for r in own)
            line += f", {ratio:.3f}x {arms[0]}'s time"
        lines.append(line)
    return "\n".join(lines)
