"""Times the fused MoE layer, checking every result against a reference."""

import argparse
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from tqdm.contrib.logging import logging_redirect_tqdm

from autotune import Device
from autotune.support.command_line import run_command
from autotune.support.files import real_path
from autotune.support.progress import showing_progress
from bench_moe import processes
from bench_moe.charts import draw_runs, plotting
from bench_moe.environment import new_run, note_counts, note_roofline
from bench_moe.flags import REPORT_DEFAULTS, add_flags, read_sweep
from bench_moe.report import make_report
from bench_moe.results import Run
from bench_moe.show import show
from bench_moe.sweep import Sweep
from bench_moe.tables import describe_run
from moe_gemm.cli.main import print_warnings_plainly


def _check_writable(flag: str, path: Path | None) -> None:
    """Refuses a path before the run, so that its results are not lost at the end."""
    if path is None:
        return
    needed = [path] if path.exists() else []
    if path.is_file() or not path.exists():
        needed.append(real_path(path).parent)  # A file is written beside its place, and then moved.
    if path.is_dir() or not all(os.access(each, os.W_OK) for each in needed):
        raise ValueError(f"{flag} must be a file in a writable folder, got {path}")


def _check_outputs(args: argparse.Namespace) -> None:
    if args.report and (args.plot or processes.this_process()):
        raise ValueError("--report has its own chart and one process, so no --plot or torchrun")
    if processes.is_first():
        _check_writable("--output_file", args.output_file)
        _check_writable("--plot", args.plot)
        if args.plot:
            plotting().check_format(args.plot)


def _keep(run: Run, args: argparse.Namespace) -> None:
    """Prints the results first, so that a full disk does not lose them."""
    note_counts(run)
    first, counts = run.results[0], run.environment
    router = f", router {first['router_backend']}" if first["router_backend"] else ""
    print(
        f"\n{describe_run(run)}\nBackend {first['backend']}{router}; {counts['kernels_compiled']} "
        f"kernels compiled and {counts['keys_tuned']} keys tuned in this run.",
        flush=True,
    )
    if args.output_file:
        run.save(args.output_file)
    if args.plot:
        draw_runs({"": run}, args.plot)


def _measure(sweep: Sweep, run: Run, args: argparse.Namespace) -> int:
    """However it ends, the cells that are finished are printed and saved."""
    if processes.is_first():
        note_roofline(run, sweep)
    try:
        with closing(sweep.run()) as sizes:
            for cells in sizes:
                run.put(cells)
    finally:
        for line in run.failure_lines(of_peers=False):
            print(f"bench_moe: {line}", file=sys.stderr)
        if processes.is_first():
            if run.results:
                _keep(run, args)
            for line in run.failure_lines(of_peers=True):
                warnings.warn(f"a peer is left out: {line}", stacklevel=2)
    return run.exit_status()


@contextmanager
def _showing_steps(shown: bool) -> Iterator[None]:
    """The packages log their long steps, such as tuning. Those lines go above any bar."""
    loggers = [logging.getLogger(name) for name in ("bench_moe", "moe_gemm") if shown]
    handler = logging.StreamHandler()
    with ExitStack() as undo:
        for logger in loggers:
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        with showing_progress(shown), logging_redirect_tqdm(loggers):
            yield


def _benchmark(args: argparse.Namespace) -> int:
    _check_outputs(args)
    if args.show:
        return show(args.show, args.plot)
    sweep = read_sweep(args)
    run = new_run(sweep)
    if processes.is_first():
        heading = (
            f"{sweep.workload}, {sweep.routing_name} routing, on {Device.of(sweep.device).name}"
        )
        print(heading, *run.environment["notes"], sep="\n", flush=True)
    with _showing_steps(not args.quiet and processes.is_first()):
        return make_report(sweep, run, args.report) if args.report else _measure(sweep, run, args)


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 for a wrong result, or 2 for a workload or a cell that cannot run."""
    print_warnings_plainly()
    parser = argparse.ArgumentParser(prog="bench_moe", description=__doc__, allow_abbrev=False)
    parser.set_defaults(run=_benchmark)
    add_flags(parser)
    if parser.parse_args(argv).report:
        parser.set_defaults(**REPORT_DEFAULTS)
    return run_command(parser, argv)
