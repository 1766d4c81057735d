"""The `moe-gemm` command."""

import argparse
import json
import sys
import textwrap
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from autotune import Device
from moe_gemm import __version__, checkpoint, targets
from moe_gemm._checks import alternatives
from moe_gemm.kernel_cache import KernelCache
from moe_gemm.kernels.specs import KernelSpec
from moe_gemm.planning import Planner
from moe_gemm.problem import Problem
from moe_gemm.settings import read_settings
from moe_gemm.verify import doctor
from moe_gemm.verify.cases import kernels_of, rounds_for
from moe_gemm.workloads import Workload, add_flag, add_workload_flags, read_workload

KNOWN_DEVICES = (
    Device("sm_90", "NVIDIA H100 80GB HBM3", 132),
    Device("sm_90", "NVIDIA H100 PCIe", 114),
    Device("sm_90", "NVIDIA H100 NVL", 132),
    Device("sm_90", "NVIDIA H200", 132),
    Device("sm_90", "NVIDIA H20", 78),
    Device("sm_100", "NVIDIA B200", 148),
    Device("sm_103", "NVIDIA B300 SXM6 AC", 148),
)
"""For machines with no GPU. The first of an architecture stands for it."""


def _find_device(arch: str | None, name: str | None) -> Device:
    present = [Device.of(torch.device("cuda", i)) for i in range(torch.cuda.device_count())]
    for device in (*present, *KNOWN_DEVICES):
        named = name is None or f" {name.lower()} " in f" {device.name.lower()} "
        if named and arch in (None, device.arch):
            return device
    known = [repr(device.name) for device in (*present, *KNOWN_DEVICES)]
    raise ValueError(f"--device must name {alternatives(dict.fromkeys(known))}, got {name!r}")


def _plan(args: argparse.Namespace) -> tuple[Workload, list[Problem], Planner]:
    workload, device = read_workload(args), _find_device(args.arch, args.device)
    if args.precision == "auto" and device.arch in targets.TARGETS:
        workload = replace(workload, precision=targets.TARGETS[device.arch].precisions[0])
    problems = list(dict.fromkeys(share.problem for share in workload.shares()))
    for problem in problems:
        if reason := targets.rejection(device, problem.precision, problem.local_experts):
            raise ValueError(f"the cutedsl backend cannot run this: {reason}")
    return workload, problems, Planner(read_settings(), device)


def _print_explanation(tokens: int, report: dict[str, dict[str, Any]]) -> None:
    wrapper = textwrap.TextWrapper(100, subsequent_indent=" " * 16, break_long_words=False)

    def show(label: str, text: str) -> None:
        wrapper.initial_indent = f"    {label:<12}"
        print(wrapper.fill(text))

    print(f"\n{tokens} tokens")
    for op, part in report.items():
        source = f"{part['source']} {part['path']}" if part["path"] else "default (not tuned)"
        stale = " (stale)" if part["stale"] else ""
        print(f"  {op}: {part['choice']['name']}, source: {source}{stale}")
        show("key", part["key"])
        show("candidates", ", ".join(tactic["name"] for tactic in part["candidates"]))
        for reason in dict.fromkeys(tactic["reason"] for tactic in part["rejected"]):
            names = [tactic["name"] for tactic in part["rejected"] if tactic["reason"] == reason]
            show("rejected", f"{', '.join(names)}: {reason}")
        for note in part["notes"]:
            show("note", note)


def explain(args: argparse.Namespace) -> int:
    """Show the key, the candidates, what was rejected and why, and the choice with its source."""
    workload, problems, planner = _plan(args)
    reports = {tokens: planner.explain(problems[0], tokens) for tokens in workload.token_counts}
    if args.json:
        several = [{"tokens": tokens, **report} for tokens, report in reports.items()]
        print(json.dumps(several if len(several) > 1 else next(iter(reports.values())), indent=2))
        return 0
    print(f"{workload}, rank 0, on {planner.device.name}")
    for tokens, report in reports.items():
        _print_explanation(tokens, report)
    return 0


def compile_kernels(args: argparse.Namespace) -> int:
    """Fill the kernel cache for serving and tuning, up to the largest token count."""
    workload, problems, planner = _plan(args)
    specs: dict[KernelSpec, None] = {}
    for problem in problems:
        for tokens in planner.token_counts(max(workload.token_counts)):
            specs |= dict.fromkeys(planner.kernels(planner.runner(problem, tokens), tuning=True))
        if not targets.TARGETS[planner.device.arch].has_run:
            specs |= dict.fromkeys(kernels_of(rounds_for(problem, planner.device.arch)))
    cache = KernelCache(planner.settings.cache_dir, planner.device.arch)
    if args.keep_ptx:
        args.keep_ptx.mkdir(parents=True, exist_ok=True)
    wanted = list(specs) if args.keep_ptx else cache.missing(specs)
    print(
        f"{workload}: compiling {len(wanted)} of {len(specs)} kernels for {cache.arch}", flush=True
    )
    cache.compile(wanted, args.keep_ptx)
    print(f"They are in {cache.folders[-1]}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="moe-gemm", description="Tools for the NVFP4 MoE layer.")
    parser.add_argument("--version", action="version", version=f"moe-gemm {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run in (("explain", explain), ("compile", compile_kernels)):
        command = commands.add_parser(
            name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=run)
        add_workload_flags(command)
        target = command.add_mutually_exclusive_group()
        add_flag(target, "arch", choices=targets.TARGETS, help="default: this GPU's, or sm_90")
        add_flag(target, "device", metavar="NAME", help="a card, such as H100 or 'NVIDIA H200'")
        if run is explain:
            add_flag(command, "json", action="store_true", help="print JSON")
        else:
            add_flag(
                command, "keep_ptx", type=Path, metavar="DIR", help="also write PTX and cubins"
            )
    checkpoint.add_command(commands)
    doctor.add_command(commands)
    return parser


def print_warnings_plainly() -> None:
    """On a command line, the place in our source is only noise."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    args = _parser().parse_args(argv)
    print_warnings_plainly()
    try:
        status: int = args.run(args)
    except (ValueError, OSError) as error:
        print(f"moe-gemm: error: {error}", file=sys.stderr)
        return 2
    return status
