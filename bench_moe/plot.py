"""Draws results against the batch size. Importing it needs matplotlib, which is an extra."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator, StrMethodFormatter

from bench_moe.peers import PEERS
from bench_moe.results import Result, write_output
from bench_moe.tables import Times, ratios, times_of

_TIME = "layer time, µs (lower is better)"
_SHARE = "share of the roofline, %"
_MARKERS = "os^vDPX<>"
_PANEL_INCHES = 5.2, 4.4


def check_format(path: Path) -> None:
    """Raises `ValueError` unless matplotlib can write such a file."""
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix.lower().removeprefix(".") not in formats:
        raise ValueError(f"--plot must end in one of .{', .'.join(formats)}, got {path}")


def _panels(series: Mapping[str, Sequence[Result]]) -> dict[str, dict[str, Times]]:
    """Returns each panel's lines, by the label of its axis."""
    times = {name: times_of(results) for name, results in series.items()}
    panels, first = {_TIME: times}, next(iter(times))
    if len(times) > 1:
        relative = {name: ratios(own, times[first]) for name, own in times.items()}
        panels[f"time over that of {first}"] = relative
    shares: dict[str, Times] = {
        name: {r["num_tokens"]: 100 * r["roofline_share"] for r in results if r["roofline_share"]}
        for name, results in series.items()
    }
    return panels | ({_SHARE: shares} if any(shares.values()) else {})


def draw(series: Mapping[str, Sequence[Result]], title: str, path: Path) -> None:
    """Draws a line for each series, dashed if it is a peer's."""
    panels, (width, height) = _panels(series), _PANEL_INCHES
    figure = Figure(figsize=(width * max(len(panels), 2), height), layout="constrained")
    figure.suptitle(title, fontsize=10, parse_math=False)
    counts = sorted({result["num_tokens"] for results in series.values() for result in results})
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for panel, (label, lines) in zip(axes, panels.items(), strict=True):
        for index, (name, points) in enumerate(lines.items()):
            line = "--" if series[name][0]["arm"] in PEERS else "-"
            style, own = _MARKERS[index % len(_MARKERS)] + line, sorted(points)
            panel.plot(own, [points[tokens] for tokens in own], style, fillstyle="none")
        panel.set(xscale="log", xlabel="tokens in the batch")
        panel.set_ylabel(label, parse_math=False)
        panel.set_xticks(counts, map(str, counts))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.grid(alpha=0.3)
    axes[0].set_yscale("log")
    axes[0].yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes[0].yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes[0].yaxis.set_minor_formatter(NullFormatter())
    for text in axes[0].legend(axes[0].get_lines(), series).get_texts():
        text.set_parse_math(False)
    if _SHARE in panels:
        axes[-1].set_ylim(bottom=0)
    figure.savefig(picture := BytesIO(), format=path.suffix[1:].lower(), dpi=110)
    write_output(path, picture.getvalue())
