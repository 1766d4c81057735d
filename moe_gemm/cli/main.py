"""The `moe-gemm` command."""

import argparse
import json
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from autotune import Device, Key, Runner, Tuner
from autotune.catalog import recorded_runners
from autotune.offline import commands
from autotune.support.command_line import Command, add_command, run_command
from moe_gemm import __version__
from moe_gemm.backends import registry
from moe_gemm.cli import accuracy, check, deployment, doctor, resources
from moe_gemm.cli.devices import find_device
from moe_gemm.cli.flags import add_flag, add_workload_flags, read_workloads
from moe_gemm.jit.spec import KernelSpec
from moe_gemm.ops.presets import Workload
from moe_gemm.ops.route import RouteProblem
from moe_gemm.settings import read_settings
from moe_gemm.tuning.catalog import MoECatalog, kernels_by_arch
from moe_gemm.tuning.linear import LinearRunner
from moe_gemm.tuning.moe import LayerRunner
from moe_gemm.tuning.planner import Planner
from moe_gemm.verify.subjects import first_use_kernels


def _plan(args: argparse.Namespace, device: Device) -> tuple[list[Workload], Planner]:
    """A preset may be loaded by `from_checkpoint` or by an engine, so it is planned for both."""
    workloads = read_workloads(args, device.arch)
    sliced = (each for each in workloads if each.parallel_mode.endswith("TP"))
    workloads += [replace(each, cuts_like_engines=True) for each in sliced]
    return list(dict.fromkeys(workloads)), Planner(read_settings(), device)


def _names_a_model(args: argparse.Namespace) -> bool:
    """Raises `ValueError` for a workload flag that would be ignored for lack of one."""
    if args.model is not None or args.hidden_size is not None:
        return True
    add_workload_flags(untouched := argparse.ArgumentParser())
    for name, default in vars(untouched.parse_args([])).items():
        if getattr(args, name) != default:
            raise ValueError(f"--{name} needs --model: files name their own shapes")
    return False


def _print_explanation(tokens: int, report: dict[str, dict[str, Any]]) -> None:
    wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 16, break_long_words=False)

    def show(label: str, text: str) -> None:
        wrapper.initial_indent = f"    {label:<12}"
        print(wrapper.fill(text))

    def label(tactic: dict[str, str]) -> str:
        return f"{tactic['backend']}:{tactic['name']}".removeprefix("cutedsl:")

    print(f"\n{tokens} tokens")
    for op, part in report.items():
        source = f"{part['source']} {part['path']}" if part["path"] else "default (not tuned)"
        stale = " (stale)" if part["stale"] else ""
        print(f"  {op}: {label(part['choice'])}, source: {source}{stale}")
        show("key", part["key"])
        show("candidates", ", ".join(map(label, part["candidates"])))
        for reason in dict.fromkeys(tactic["reason"] for tactic in part["rejected"]):
            names = [label(tactic) for tactic in part["rejected"] if tactic["reason"] == reason]
            show("rejected", f"{', '.join(names)}: {reason}")
        for note in part["notes"]:
            show("note", note)


def explain(args: argparse.Namespace) -> int:
    """Show the key, the candidates, what was rejected and why, and the choice with its source."""
    (workload, *_), planner = _plan(args, find_device(args.arch, args.device))
    problem = deployment.problems(workload)[0]
    reports = {tokens: planner.explain(problem, tokens) for tokens in workload.token_counts}
    if args.json:
        several = [{"tokens": tokens, **report} for tokens, report in reports.items()]
        print(json.dumps(several if len(several) > 1 else next(iter(reports.values())), indent=2))
        return 0
    print(f"{workload}, rank 0, on {planner.device.name}")
    for tokens, report in reports.items():
        _print_explanation(tokens, report)
    return 0


def _workload_kernels(workload: Workload, planner: Planner, block: bool) -> Iterator[KernelSpec]:
    model, device = workload.model, planner.device
    runners = deployment.block_runners if block else deployment.layer_runners
    # Another card of the architecture finds no row in the tables, and runs or tunes other kernels.
    for each in (planner, Planner(planner.settings.without_rows(), device)):
        yield from kernels_by_arch(runners(workload, each), tuning=True)[device.arch]
    if block:
        yield from _route_kernels(
            RouteProblem(model.router, model.num_experts, model.top_k), device.arch
        )
    yield from _first_use_kernels(list(runners(workload, planner)), device.arch)


def _table_kernels(tables: list[Path], planner: Planner) -> Iterator[KernelSpec]:
    settings, arch = planner.settings, planner.device.arch
    if folders := [path for path in tables if path.is_dir()]:
        raise ValueError(f"{folders[0]} is a folder; name the tables in it")
    tuner = Tuner(settings.cache_table, tables)
    runners = recorded_runners(MoECatalog(), tables, tuner).values()
    own = [runner for runner in runners if runner.device.arch == arch]
    if not own:
        raise ValueError(f"no row of {', '.join(map(str, tables))} is for {arch}; see --arch")
    yield from kernels_by_arch(own, tuning=False)[arch]
    yield from _first_use_kernels(own, arch)
    for experts, rule in deployment.likely_routers(own):
        yield from _route_kernels(RouteProblem(rule, experts, top_k=1), arch)


def _route_kernels(problem: RouteProblem, arch: str) -> Iterator[KernelSpec]:
    for tactic, reason in registry.route_verdicts(arch, problem).values():
        yield from () if reason else tactic.kernels(problem)


def _first_use_kernels(runners: Sequence[Runner[Any]], arch: str) -> Iterator[KernelSpec]:
    contexts = (r.context for r in runners if isinstance(r, LayerRunner))
    layers = [(context.problem, context.only_backend) for context in contexts]
    products = [(r.problem, r.only_backend) for r in runners if isinstance(r, LinearRunner)]
    for problem, wanted in dict.fromkeys(layers + products):
        yield from first_use_kernels(problem, arch, wanted)


def compile_kernels(args: argparse.Namespace) -> int:
    """Fill the kernel cache for what tables name, or for serving and tuning a workload."""
    has_workload = args.block or not args.tables or _names_a_model(args)
    workloads, planner = _plan(args, find_device(args.arch, args.device))
    specs = dict.fromkeys(_table_kernels(args.tables, planner) if args.tables else ())
    subjects = list(map(str, args.tables))
    for workload in workloads if has_workload else ():
        specs |= dict.fromkeys(_workload_kernels(workload, planner, args.block))
        subjects.append(str(workload))
    cache = planner.kernels
    if args.keep_ptx:
        args.keep_ptx.mkdir(parents=True, exist_ok=True)
    wanted = list(specs) if args.keep_ptx else cache.missing(specs)
    count = f"{len(wanted)} of {len(specs)} kernels"
    print(f"{'; '.join(dict.fromkeys(subjects))}: compiling {count} for {cache.arch}", flush=True)
    cache.compile(wanted, args.keep_ptx, must_keep=True)
    if args.keep_ptx:
        print(*resources.report(wanted, args.keep_ptx), sep="\n")
    print(f"They are in {cache.folders[-1]}")
    return 0


def tune(args: argparse.Namespace) -> int:
    """Adds the workload's keys to the recorded ones."""
    keys: list[Key] = []
    if not (args.recorded or args.model or args.hidden_size):
        raise ValueError("name recorded files or folders, or a workload with --model")
    if _names_a_model(args):
        here = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
        workloads, planner = _plan(args, Device.of(here))
        runners = deployment.block_runners if args.block else deployment.layer_runners
        keys = [*dict.fromkeys(r.key for each in workloads for r in runners(each, planner))]
    elif args.block:
        raise ValueError("--block needs --model: files name their own shapes")
    args.table = args.table or read_settings().cache_table
    return commands.run_tune(MoECatalog(), args, keys)


def _add_planning(subparsers: Any, name: str, run: Command) -> argparse.ArgumentParser:
    command = add_command(subparsers, name, run)
    add_workload_flags(command)
    target = command.add_mutually_exclusive_group()
    add_flag(target, "arch", help="such as sm_100; default: this GPU's, or sm_90")
    add_flag(target, "device", metavar="NAME", help="a card, such as H100 or 'NVIDIA H200'")
    return command


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moe-gemm", description="Tools for the MoE layer.")
    parser.add_argument("--version", action="version", version=f"moe-gemm {__version__}")
    subparsers, catalog = parser.add_subparsers(required=True, metavar="COMMAND"), MoECatalog()
    command = _add_planning(subparsers, "explain", explain)
    add_flag(command, "json", action="store_true", help="print JSON")
    command = _add_planning(subparsers, "compile", compile_kernels)
    command.add_argument("tables", nargs="*", type=Path, metavar="TABLE", help="tuned tables")
    add_flag(command, "block", action="store_true", help="also its router and shared experts")
    add_flag(command, "keep_ptx", type=Path, metavar="DIR", help="also write PTX and cubins")
    command = commands.add_tune(subparsers, catalog, "tuned.csv in the cache folder")
    command.set_defaults(run=tune)
    add_workload_flags(command)
    add_flag(command, "block", action="store_true", help="also its router and shared experts")
    commands.add_audit(subparsers, catalog)
    commands.add_merge(subparsers, catalog)
    check.add_check(subparsers)
    accuracy.add_accuracy(subparsers)
    doctor.add_command(subparsers)
    return parser


def print_warnings_plainly() -> None:
    """On a command line, the place in our source is only noise."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    print_warnings_plainly()
    return run_command(_parser(), argv)
