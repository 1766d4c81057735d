"""`bench_moe --report`: checks, tunes and measures a card in one run, which can be resumed."""

import argparse
import io
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path

from autotune import Device
from autotune.offline.commands import tune_table
from autotune.support.command_line import BAD_INPUT
from autotune.support.files import lock_beside, write_whole
from bench_moe import page
from bench_moe.charts import draw_runs
from bench_moe.environment import note_counts, note_roofline
from bench_moe.failures import WRONG_RESULT, Failures
from bench_moe.results import RESULTS_FILE, Run, read_run
from bench_moe.show import gaps
from bench_moe.sweep import Sweep
from bench_moe.tables import arms_side_by_side
from moe_gemm.cli import deployment, doctor
from moe_gemm.jit.cache import KernelCache
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.activations import ACTIVATIONS
from moe_gemm.settings import Settings, read_settings
from moe_gemm.tuning.catalog import MoECatalog, kernels_by_arch
from moe_gemm.tuning.planner import Planner
from moe_gemm.verify.cases import kernels_of
from moe_gemm.verify.subjects import subjects_of

PAGE, CHART, TABLE, PINNED_TABLE = "report.md", "chart.png", "tuned.csv", "pinned.csv"
log = logging.getLogger(__name__)


class _Transcript(io.StringIO):
    """Keeps what a step prints, and shows it as progress."""

    def write(self, text: str) -> int:
        if log.isEnabledFor(logging.INFO):
            sys.stderr.write(text)
        return super().write(text)


@contextmanager
def _step(title: str) -> Iterator[None]:
    log.info("== %s", title)
    start = time.monotonic()
    yield
    log.info("== that took %.0f s", time.monotonic() - start)


def _in_folder(settings: Settings, folder: Path) -> Settings:
    """Rows from elsewhere are not used, and the pins' rows are kept out of the table to ship."""
    tables, written = (folder / TABLE,), folder / PINNED_TABLE
    return replace(settings.without_rows(), tables=tables, cache_table=written, strict=False)


def _resumed(fresh: Run, folder: Path) -> Run:
    """Returns the folder's run, or the fresh one. Times of two set-ups are never mixed."""
    if not (folder / RESULTS_FILE).exists():
        if taken := [name for name in (PAGE, CHART, PINNED_TABLE) if (folder / name).exists()]:
            raise ValueError(f"{folder} has a {taken[0]} but no {RESULTS_FILE}: use another folder")
        return fresh
    saved = read_run(folder)
    then, now = ({**run.workload, **run.environment["versions"]} for run in (saved, fresh))
    then["device"], now["device"] = (run.environment["device"] for run in (saved, fresh))
    if changed := [name for name in now if then.get(name) != now[name]]:
        raise ValueError(
            f"{folder} holds a run that differs in {', '.join(changed)}: use another folder, "
            "and compare the two with --show"
        )
    saved.environment.setdefault("peer_versions", {}).update(fresh.environment["peer_versions"])
    return replace(saved, arms=fresh.arms, left_out=fresh.left_out)


class Report:
    """One folder's run. Each step saves what it has finished, and skips what is there."""

    def __init__(self, sweep: Sweep, fresh: Run, folder: Path) -> None:
        settings = {
            arm: own if arm == "default" else _in_folder(own, folder)
            for arm, own in sweep.arms.items()
        }
        self._sweep, self._folder = replace(sweep, arms=settings), folder
        self._device, self._problems = Device.of(sweep.device), deployment.problems(sweep.workload)
        self.run = run = _resumed(fresh, folder)
        self._is_retry = not run.unfinished()
        """Only a finished run tries its failures again, so that none keeps it from finishing."""

    def _planner(self, settings: Settings) -> Planner:
        return Planner(settings, self._device, backend=self._sweep.backend)

    def save(self) -> None:
        """Writes the raw results."""
        note_counts(self.run)
        self.run.save(self._folder / RESULTS_FILE)

    def _kernels(self, arm: str, settings: Settings) -> list[KernelSpec]:
        workload, planner = self._sweep.workload, self._planner(settings)
        runners = [planner.runner(p, n) for p in self._problems for n in workload.token_counts]
        if arm == "autotune":
            runners += deployment.layer_runners(workload, planner)
        return kernels_by_arch(runners, tuning=arm != "default")[self._device.arch]

    def compile(self) -> None:
        """Compiles for all the later steps at once, which keeps every core busy."""
        # A pin may leave no tactic. That arm's cells say so when they are measured.
        by_arm, arch = Failures().attempt(self._sweep.arms, self._kernels), self._device.arch
        specs = [spec for own in by_arm.values() for spec in own]
        for subject in subjects_of(self._problems[0], arch):
            specs += kernels_of((subject.every_size or subject).rounds())
        cache = KernelCache(read_settings().cache_dir, arch)
        try:
            cache.compile(cache.missing(specs))
        except RuntimeError as error:
            warnings.warn(f"not every kernel could be compiled: {error}", stacklevel=2)

    def _command(self, name: str, command: Callable[[], int]) -> None:
        """Runs a step that prints its findings, and keeps all but its count of progress."""
        earlier = self.run.steps.get(name)
        if earlier and not (earlier["status"] and self._is_retry):
            return
        with redirect_stdout(_Transcript()) as transcript:
            with (failures := Failures()).of(name):
                status = command()
            if failures:
                print(failures[name].describe(name))
                status = BAD_INPUT
        lines = [line for line in transcript.getvalue().splitlines() if not line.startswith("[")]
        self.run.steps[name] = {"status": status, "output": "\n".join(lines)}
        self.save()

    def verify(self) -> None:
        """Runs `moe-gemm doctor`, which on a GPU checks every tactic of the workload's format."""
        problem, parser = self._problems[0], argparse.ArgumentParser()
        doctor.add_command(parser.add_subparsers())
        flags = ["doctor", "--weights", problem.weights, "--precision", problem.precision]
        flags += ["--verify"] * bool(self._device.sm_count) + ["--biases"] * problem.biased
        if problem.activation.name in ACTIVATIONS:
            flags += ["--activation", problem.activation.name]
        self._command("doctor", lambda: doctor.doctor(parser.parse_args(flags)))

    def tune(self) -> None:
        """Tunes every bucket with no pin, in workers, so that a tactic may crash or hang."""
        planner = self._planner(read_settings().without_rows())
        keys = [runner.key for runner in deployment.layer_runners(self._sweep.workload, planner)]
        table = self._folder / TABLE
        if not table.exists():
            self.run.steps.pop("tune", None)
        self._command(
            "tune", lambda: tune_table(MoECatalog(), table, (), keys, program="bench_moe")
        )

    def measure(self) -> None:
        """Tunes under each pin, and times all arms and peers at the sizes that are left."""
        run, sweep = self.run, self._sweep
        failed = {entry["num_tokens"] for entry in run.failures if entry["arm"] in run.arms}
        counts = sorted(failed) if self._is_retry else run.unfinished()
        if not counts:
            return
        if run.roofline is None:
            note_roofline(run, sweep)
        sweep = replace(sweep, workload=replace(sweep.workload, token_counts=tuple(counts)))
        with closing(sweep.run()) as sizes:
            for cells in sizes:
                run.put(cells)
                self.save()

    def write_page(self) -> None:
        """Writes the chart and the page, from whatever has been measured."""
        chart = f"![Time against the batch size]({CHART})"
        try:
            draw_runs({"": self.run}, self._folder / CHART)
        except ValueError as error:
            chart = f"There is no chart, since {error}. The same command then draws it."
            warnings.warn(chart, stacklevel=2)
        write_whole(self._folder / PAGE, page.render(self.run, chart).encode())


def _refuse_pins() -> None:
    settings = read_settings()
    if settings.pins or settings.fc2_n256_min_tokens:
        name = settings.pins[0].origin if settings.pins else "MOE_GEMM_FC2_N256_MIN_TOKENS"
        raise ValueError(f"--report compares the pins itself, so {name} must be unset")


def make_report(sweep: Sweep, fresh: Run, folder: Path) -> int:
    """Returns the exit status."""
    _refuse_pins()
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_beside(folder / RESULTS_FILE, timeout=0))
        except TimeoutError:
            raise ValueError(f"another run is writing to {folder}") from None
        report = Report(sweep, fresh, folder)
        report.save()
        stack.callback(report.write_page)
        steps = {
            "compiling": report.compile,
            "checking the installation and the kernels": report.verify,
            "tuning": report.tune,
            "measuring": report.measure,
        }
        try:
            for number, (title, step) in enumerate(steps.items(), 1):
                with _step(f"step {number} of {len(steps)}: {title}"):
                    step()
        except KeyboardInterrupt as interrupt:
            interrupt.__notes__ = [
                f"What is finished is in {folder}, and the same command resumes."
            ]
            raise
    run = report.run
    if run.results:
        print(f"\n{arms_side_by_side(run)}\n")
    faulty = [f"The step `{name}` found faults." for name, s in run.steps.items() if s["status"]]
    print(*gaps(run), *faulty, f"The page to share is {folder / PAGE}.", sep="\n")
    return run.exit_status() or WRONG_RESULT * bool(faulty)
