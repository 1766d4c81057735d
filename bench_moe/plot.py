"""Draws latency, and the share of the roofline, against tokens."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter, StrMethodFormatter

from bench_moe.peers import PEERS
from bench_moe.report import Result


def check_format(path: Path) -> None:
    """Raises `ValueError` unless matplotlib can write such a file."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise ValueError(f"--plot must end in one of .{', .'.join(formats)}, got {path}")


def draw(results: Sequence[Result], title: str, path: Path) -> None:
    """One line per arm. With no roofline, as on a CPU, latency alone."""
    results = sorted(results, key=lambda result: result["num_tokens"])
    has_roofline = results[0]["roofline_us"] is not None
    fields = {"layer_us": "layer time, µs (lower is better)"}
    if has_roofline:
        fields["roofline_share"] = "share of the roofline"
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    figure.suptitle(title, fontsize=10)
    axes = figure.subplots(1, len(fields), squeeze=False)[0]
    tokens = sorted({result["num_tokens"] for result in results})
    for panel, (field, label) in zip(axes, fields.items(), strict=True):
        for arm in dict.fromkeys(result["arm"] for result in results):
            points = [(r["num_tokens"], r[field]) for r in results if r["arm"] == arm]
            style, name = ("s--", arm) if arm in PEERS else ("o-", f"moe-gemm, {arm}")
            panel.plot(*zip(*points, strict=True), style, label=name)
        panel.set(xscale="log", xlabel="tokens", ylabel=label)
        panel.set_xticks(tokens, map(str, tokens))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.grid(alpha=0.3)
    axes[0].set_yscale("log")
    axes[0].yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes[0].legend()
    if has_roofline:
        axes[1].set_ylim(bottom=0)
        axes[1].yaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(path, dpi=110)
