"""`moe-gemm doctor`: a report on the installation and the GPU, fit to paste into a bug."""

import argparse
import platform
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from autotune import Device
from autotune.offline.provenance import driver_version
from autotune.support import command_line
from autotune.support.files import describe_error, make_folder, make_trusted_folder
from autotune.support.progress import counted, say
from moe_gemm import __version__
from moe_gemm.backends.cutedsl.kernels.specs import SortSpec
from moe_gemm.backends.cutedsl.kernels.toolchain import compiler_versions
from moe_gemm.backends.registry import CHOICES, family_on, rejection
from moe_gemm.backends.triton.kernels import toolchain
from moe_gemm.cli.devices import present_devices
from moe_gemm.cli.flags import add_flag
from moe_gemm.cli.wheel_records import damaged_files
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.formats.registry import FORMATS, MAIN_FORMATS
from moe_gemm.jit.cache import KernelCache
from moe_gemm.ops.activations import ACTIVATIONS
from moe_gemm.ops.linear import DENSE_PACKINGS, LinearProblem
from moe_gemm.ops.moe import Problem
from moe_gemm.ops.presets import MODELS
from moe_gemm.ops.route import RouteProblem
from moe_gemm.settings import Settings, read_settings, unknown_variables, variable_faults
from moe_gemm.verify.first_use import build_id, record_path, save_record
from moe_gemm.verify.has_run import has_run, what_is_new
from moe_gemm.verify.rounds import Report, verify
from moe_gemm.verify.subjects import AnyProblem, subjects_of

LEAST_DRIVER = 580
"""This is the first driver that runs code built by CUDA 13."""
NEEDED = ("nvidia-cutlass-dsl", "apache-tvm-ffi")
_LIBRARIES = "nvidia-cutlass-dsl-libs-"
_FILES_SHOWN = 5
_ANY_SIZES = 256, 256, 1, 1, 1
"""The sizes of a layer that stands for its kind: `--verify` chooses its own."""


class Remark(NamedTuple):
    """A line of the report."""

    topic: str
    text: str
    is_fault: bool = False

    def __str__(self) -> str:
        return f"{'FAULT' if self.is_fault else '':<6}{self.topic:<12}{self.text}"


def _packages() -> Iterator[Remark]:
    yield Remark("moe-gemm", f"{__version__}, build {build_id()}")
    yield Remark("Python", f"{platform.python_version()} on {sys.platform} {platform.machine()}")
    yield Remark("torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'none'}")
    versions = compiler_versions()
    yield Remark("CuTeDSL", ", ".join(f"{name} {v}" for name, v in versions.items()) or "none")
    yield Remark("Triton", toolchain.version() or "none")
    for name in NEEDED:
        if name not in versions:
            yield Remark("install", f"{name} is missing; install moe-gemm again", True)
    for name, version in versions.items():
        if name.startswith(_LIBRARIES) and version != versions.get("nvidia-cutlass-dsl", version):
            yield Remark("install", f"{name} {version} is not nvidia-cutlass-dsl's version", True)


def _installed_files() -> Iterator[Remark]:
    """CuTeDSL's wheels share folders, so an upgrade can leave one version's file in another."""
    damaged = damaged_files(NEEDED)
    for path in sorted(damaged)[:_FILES_SHOWN]:
        yield Remark("install", f"{path} {damaged[path]}", True)
    if damaged:
        advice = "uninstall every nvidia-cutlass-dsl wheel and apache-tvm-ffi, and install again"
        yield Remark("install", f"{counted(len(damaged), 'damaged file')}: {advice}")


def _gpus(cards: list[Device]) -> Iterator[Remark]:
    driver = driver_version()
    yield Remark("driver", driver or "none found")
    major = (driver or "").partition(".")[0]
    if major.isdecimal() and int(major) < LEAST_DRIVER:
        yield Remark(
            "driver", f"the kernels are built by CUDA 13, which needs {LEAST_DRIVER}", True
        )
    if driver and not torch.version.cuda:
        yield Remark("install", "there is a GPU driver, but this torch has no CUDA", True)
    if not cards:
        yield Remark("GPU", "none visible, so layers run on the torch backend")
    for index, card in enumerate(cards):
        if (family := family_on(card.arch, "cutedsl")) is None:
            state = "no CuTeDSL kernels"
        else:
            tested = "tested on this architecture with this compiler"
            if not has_run(family, card.arch):
                tested = f"they {what_is_new(family, card.arch)}, so are checked at first use"
            precisions = dict.fromkeys(precision for _, precision in family.packings)
            state = f"CuTeDSL kernels for {', '.join(precisions)}; {tested}"
        yield Remark(f"GPU {index}", f"{card.name}, {card.arch}, {card.sm_count} SMs: {state}")


def _compiler(arch: str) -> Remark:
    with tempfile.TemporaryDirectory() as folder:
        try:
            KernelCache(Path(folder), arch).compile([SortSpec()], must_keep=True)
        except (OSError, RuntimeError) as error:
            return Remark("compiler", str(error).strip().splitlines()[-1], True)
    return Remark("compiler", f"builds a kernel for {arch}")


def _cache(settings: Settings) -> Remark:
    try:
        make_folder(settings.cache_dir)
        tempfile.TemporaryFile(dir=settings.cache_dir).close()
        for name in ("kernels", "verified"):
            make_trusted_folder(settings.cache_dir / name)
    except OSError as error:
        text = f"cannot write to {settings.cache_dir} ({error.strerror}); set MOE_GEMM_CACHE_DIR"
        return Remark("cache", text, True)
    return Remark("cache", str(settings.cache_dir))


def _tactics(report: Report) -> Iterator[Remark]:
    errors: dict[tuple[str, str], float] = {}
    for case, error, _ in report.outcomes:
        for tactic in case.names:
            errors[tactic] = max(errors.get(tactic, 0.0), error or 0.0)
    for (op, name), error in sorted(errors.items()):
        fault = report.faults.get((op, name))
        yield Remark(op, f"{name}: {fault or f'ok, error {error:.4f}'}", fault is not None)


def _save(path: Path, report: Report) -> Iterator[Remark]:
    try:
        save_record(path, report.faults)
    except OSError as error:
        yield Remark("verify", f"its result is not kept: {describe_error(error)}", True)


def _round_the_layer() -> dict[str, AnyProblem]:
    """Returns the router and the dense products of a common model, by their titles."""
    model = MODELS["deepseek_r1"]
    shape, dtypes = (model.intermediate_size, model.hidden_size), ("bfloat16", "bfloat16")
    return {
        "the router of deepseek_r1": RouteProblem(model.router, model.num_experts, model.top_k),
        **{
            f"Linear on {name}": LinearProblem(*shape, name, *dtypes)
            for name in DENSE_PACKINGS
            if name in MAIN_FORMATS
        },
    }


def _has_kernels(problem: Problem, card: Device, backend: str) -> bool:
    is_refused = backend != "auto" and rejection(backend, card, problem) is not None
    return not is_refused and bool(subjects_of(problem, card.arch, backend))


def _verify(args: argparse.Namespace, card: Device, settings: Settings) -> Iterator[Remark]:
    """Its records spare later modules their first-use check."""
    cache = KernelCache(settings.cache_dir, card.arch)
    options = Problem(*_ANY_SIZES, "bfloat16", ACTIVATIONS[args.activation], biased=args.biases)
    precisions = [args.precision] if args.precision else list(PRECISIONS)
    asked = (
        replace(options, precision=precision, weights=name)
        for precision in precisions
        for name, weights in FORMATS.items()
        if precision in weights.precisions
        and name in ([args.weights] if args.weights else MAIN_FORMATS)
    )
    problems = [problem for problem in asked if _has_kernels(problem, card, args.backend)]
    if not problems:
        wanted = f"{' or '.join(precisions)} kernels" + f" for {args.weights}" * bool(args.weights)
        yield Remark("verify", f"{card.arch} has no {wanted}", True)
    variant = f"{args.activation}{', biases' * args.biases}"
    titled: dict[str, AnyProblem] = {
        f"{p.weights} as {p.precision}, {variant}": p for p in problems
    }
    if not (args.precision or args.weights):
        titled |= _round_the_layer()
    for title, problem in titled.items():
        for own in subjects_of(problem, card.arch, args.backend):
            subject = own.every_size or own
            yield Remark("verify", f"{title}, on {subject.family.backend}")
            report = verify(subject.rounds(), 0, cache)
            if report.obstacle is None and not has_run(subject.family, card.arch):
                yield from _save(record_path(subject, card.arch, settings), report)
            yield from _tactics(report)
            if report.obstacle is not None:
                yield Remark("verify", f"could not start: {report.obstacle}", True)
                return


def _remarks(args: argparse.Namespace) -> Iterator[Remark]:
    yield from _packages()
    yield from _installed_files()
    try:
        cards = present_devices()
    except RuntimeError as error:  # A GPU is counted even if its driver is too old to open it.
        cards = []
        yield Remark("GPU", f"torch cannot open it: {str(error).splitlines()[0]}", True)
    has_kernels = bool(cards) and family_on(cards[0].arch, "cutedsl") is not None
    yield from _gpus(cards)
    yield _compiler(cards[0].arch if has_kernels else "sm_90")
    for name in unknown_variables():
        yield Remark("variables", f"{name} is set, but moe-gemm has no such variable")
    for fault in variable_faults(PRECISIONS, FORMATS):
        yield Remark("variables", fault, True)
    try:
        settings = read_settings()
    except ValueError:
        return
    yield _cache(settings)
    if args.verify and cards:
        yield from _verify(args, cards[0], settings)
    elif args.verify:
        yield Remark("verify", "needs a GPU", True)


def doctor(args: argparse.Namespace) -> int:
    """Report the GPU, the driver and the installation, and any fault in them."""
    faults = 0
    for remark in _remarks(args):
        say(str(remark))
        faults += remark.is_fault
    print(f"Faults found: {faults or 'none'}")
    return int(faults > 0)


def add_command(subparsers: Any) -> None:
    """Adds `doctor`."""
    command = command_line.add_command(subparsers, "doctor", doctor)
    add_flag(command, "verify", action="store_true", help="also check every tactic on GPU 0")
    text = f"for --verify; default: {', '.join(MAIN_FORMATS)}"
    add_flag(command, "weights", choices=FORMATS, metavar="FORMAT", help=text)
    add_flag(command, "precision", choices=PRECISIONS, help="for --verify; default: all")
    add_flag(command, "backend", choices=CHOICES, default="auto", help="for --verify")
    add_flag(command, "activation", choices=ACTIVATIONS, default="swiglu", help="for --verify")
    add_flag(command, "biases", action="store_true", help="for --verify: the kernels with biases")
