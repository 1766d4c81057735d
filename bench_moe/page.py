"""A report's one page, in Markdown, fit to paste into a bug report."""

import textwrap
from collections.abc import Iterator

from autotune.support.escaping import escaped
from bench_moe.results import Run
from bench_moe.show import gaps, version_line
from bench_moe.tables import arms_side_by_side, describe_run

_LEGEND = (
    "Microseconds of the whole layer, and in brackets the time over the first column's. "
    "`autotune` is what the tuner chose, `default` is untuned, and `n128` and `n256` pin FC2's "
    "tile. Any other column is another library's layer."
)
_STEP_TITLES = {"doctor": "The installation and the kernels' check", "tune": "Tuning"}


def _verbatim(text: str) -> str:
    """An indented block, which no text inside it can end."""
    return textwrap.indent(text, "    ")


def _folded(title: str, text: str) -> str:
    return f"<details><summary>{title}</summary>\n\n{_verbatim(text)}\n\n</details>"


def _state(run: Run) -> str:
    steps = [run.steps.get(name, {}).get("status") for name in _STEP_TITLES]
    if None in steps or run.unfinished():
        return "**This run is not finished.** The same command goes on with it."
    if any(steps) or run.exit_status():
        return "**This run found faults.** They are listed below."
    return "Every check passed, and every result of ours matched the reference."


def _parts(run: Run, chart: str) -> Iterator[str]:
    model, device = run.workload["model"], run.environment["device"]
    yield f"# moe-gemm report\n\n{_state(run)}"
    facts = [
        run.title,
        f"H {model['hidden_size']}, I {model['intermediate_size']}, E {model['num_experts']}, "
        f"k {model['top_k']}; {device['arch']}, {device['sm_count']} SMs",
        version_line(run),
    ]
    yield _verbatim("\n".join(facts))
    yield " ".join(run.environment["notes"])
    if run.results:
        yield from ("## Times", _LEGEND, arms_side_by_side(run, "pipe"), chart)
    if missing := gaps(run):
        yield from ("## What has no time", _verbatim("\n".join(missing)))
    yield "## Details"
    if run.results:
        yield _folded("Every figure, with the tactics", describe_run(run))
    for name, title in _STEP_TITLES.items():
        if step := run.steps.get(name):
            yield _folded(title + ": FAULTS" * bool(step["status"]), step["output"])


def render(run: Run, chart: str) -> str:
    """Returns the page. `chart` is the Markdown that shows the chart, or says why there is none."""
    return escaped("\n\n".join(filter(None, _parts(run, chart)))) + "\n"
