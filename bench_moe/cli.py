"""Times the fused MoE layer, checking every result against a reference."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm.contrib.logging import logging_redirect_tqdm

import autotune
import moe_gemm
from autotune.support.command_line import run_command
from autotune.support.progress import showing_progress
from bench_moe import processes, report
from bench_moe.measure import recorded_batch
from bench_moe.peers import PEERS, peers_for
from bench_moe.ranks import ARMS, check_memory
from bench_moe.roofline import Roofline, measure_roofline
from bench_moe.sweep import Sweep
from moe_gemm.backends import registry as backends
from moe_gemm.backends.cutedsl.kernels.toolchain import compiler_versions
from moe_gemm.cli.flags import add_flag, add_workload_flags, positive_int, read_workload
from moe_gemm.cli.main import print_warnings_plainly
from moe_gemm.formats.precisions import PRECISIONS, FP8Inputs
from moe_gemm.formats.registry import FORMATS
from moe_gemm.jit import cache as kernel_cache
from moe_gemm.ops.presets import Workload
from moe_gemm.ops.synthetic import ROUTINGS
from moe_gemm.settings import read_settings
from moe_gemm.tuning.expert_counts import ExpertCounts

SMALL_HIDDEN, SMALL_INTERMEDIATE, SMALL_EXPERTS, SMALL_TOKENS = 256, 128, 32, 1024
FIRST_WITH_FP8 = (8, 9)


def _some_of(allowed: Collection[str], text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    if not set(names) <= set(allowed):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(allowed)}, got {text!r}")
    return names


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bench_moe", description=__doc__, allow_abbrev=False)
    parser.set_defaults(run=_benchmark)
    add_workload_flags(parser)
    if process := processes.this_process():
        parser.set_defaults(world_size=process.world_size)
    _add_measurement_flags(parser.add_argument_group("measurement"))
    return parser


def _add_measurement_flags(group: Any) -> None:
    add_flag(group, "block", action="store_true", help="also time router and shared experts")
    routing = group.add_mutually_exclusive_group()
    add_flag(routing, "routing", choices=ROUTINGS, default="random", help="default: random")
    add_flag(
        routing,
        "expert_counts",
        nargs="+",
        type=Path,
        metavar="RECORDED",
        help="replay the routing in these recorded files or folders",
    )
    add_flag(
        group,
        "compare",
        type=partial(_some_of, ARMS),
        default=ARMS[:1],
        metavar="ARMS",
        help=f"time some of {','.join(ARMS)} interleaved; n128 and n256 pin FC2's tile",
    )
    add_flag(
        group,
        "peers",
        type=partial(_some_of, (*PEERS, "all")),
        default=(),
        metavar="NAMES",
        help=f"also time some of {','.join(PEERS)} if installed, or all that take the format",
    )
    add_flag(group, "backend", choices=backends.CHOICES, default="auto")
    add_flag(group, "iters", type=positive_int, default=15, metavar="N", help="default: 15")
    add_flag(group, "seed", type=int, default=1234, help="default: 1234")
    add_flag(group, "output_file", "-o", type=Path, metavar="FILE", help="also write JSON")
    add_flag(group, "plot", type=Path, metavar="FILE", help="also draw a picture, such as a .png")
    add_flag(group, "quiet", "-q", action="store_true", help="show no progress")


def _shrink(workload: Workload, args: argparse.Namespace) -> Workload:
    """A preset at a size that a CPU runs in seconds. What the flags spell out is kept."""
    model = workload.model
    block = FORMATS[workload.weights].shard_multiple
    least_intermediate = block * workload.world_size if workload.parallel_mode.endswith("TP") else 0
    experts = min(model.num_experts, max(SMALL_EXPERTS, workload.world_size, model.top_k))
    if args.expert_counts:
        experts = model.num_experts
    small = replace(
        model,
        hidden_size=args.hidden_size or SMALL_HIDDEN,
        intermediate_size=args.intermediate_size or max(SMALL_INTERMEDIATE, least_intermediate),
        num_experts=args.num_experts or experts,
    )
    counts = [count for count in workload.token_counts if args.num_tokens or count <= SMALL_TOKENS]
    name = workload.name if small == model else f"{workload.name} scaled down"
    return replace(workload, name=name, model=small, token_counts=tuple(counts))


def _check_writable(flag: str, path: Path) -> None:
    """Before the run, so that its results are not lost at the end."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{flag} must be a file in a writable folder, got {path}")


def _plotter(path: Path) -> Callable[[list[report.Result], str], None]:
    _check_writable("--plot", path)
    try:
        from bench_moe import plot  # noqa: PLC0415 - matplotlib is an extra
    except ImportError as error:
        raise ValueError("--plot needs matplotlib: pip install matplotlib") from error
    plot.check_format(path)
    return partial(plot.draw, path=path)


def _notes(sweep: Sweep) -> list[str]:
    notes = []
    if sweep.device.type == "cpu":
        notes.append(
            "No GPU was found, so a small model runs on the CPU with the torch backend. "
            "These times say nothing about the GPU kernels."
        )
    if sweep.process:
        notes.append(
            f"Each rank is a process, over {processes.backend_for(sweep.device)}. "
            "The rank whose layer is slowest is reported."
        )
    elif sweep.workload.world_size > 1:
        notes.append(
            "Each rank's share runs in turn on one device, and the slowest is reported. "
            "Communication is left out."
        )
        if sweep.block:
            notes.append("The block's router and shared experts see all ranks' tokens.")
    notes += [f"Pinned: {pin}." for pin in read_settings().pins]
    return notes


def _roofline(sweep: Sweep) -> Roofline | None:
    if sweep.device.type != "cuda":
        return None
    is_fp8 = isinstance(PRECISIONS[sweep.workload.precision].inputs, FP8Inputs)
    return measure_roofline(fp8=is_fp8 and torch.cuda.get_device_capability() >= FIRST_WITH_FP8)


def _environment(sweep: Sweep, roofline: Roofline | None) -> dict[str, Any]:
    return {
        "device": asdict(autotune.Device.of(sweep.device)),
        "versions": {
            "moe_gemm": moe_gemm.__version__,
            "torch": torch.__version__,
            "cuda": torch.version.cuda,
            **compiler_versions(),
        },
        "roofline": asdict(roofline) if roofline else None,
        "kernels_compiled": kernel_cache.counts["compiled"],
        "keys_tuned": autotune.stats()["tuned"],
        "collectives": processes.backend_for(sweep.device) if sweep.process else None,
        "notes": _notes(sweep),
    }


def _describe_workload(sweep: Sweep) -> dict[str, Any]:
    described = asdict(sweep.workload)
    described["model"]["activation"]["name"] = sweep.workload.model.activation.name
    method = {"routing": sweep.routing_name, "iters": sweep.rounds, "seed": sweep.seed}
    return {**described, **method, "block": sweep.block}


def _read_sweep(args: argparse.Namespace) -> Sweep:
    workload, process = read_workload(args), processes.this_process()
    if process and process.world_size != workload.world_size:
        raise ValueError(
            f"--world_size must be left out, or be torchrun's {process.world_size} processes, "
            f"got {workload.world_size}"
        )
    device = processes.choose_device(process)
    workload = workload if device.type == "cuda" else _shrink(workload, args)
    workload = replace(
        workload, precision=read_workload(args, autotune.Device.of(device).arch).precision
    )
    if args.block:
        if args.routing != "random":
            raise ValueError(f"--block has a router, so cannot take --routing {args.routing}")
        if args.expert_counts:
            raise ValueError("--block has a router, so cannot take --expert_counts")
        workload.model.router.check_sizes(workload.model.num_experts, workload.model.top_k)
    routing = args.routing
    if args.expert_counts:
        routing = ExpertCounts(args.expert_counts)
        for tokens in workload.token_counts:
            recorded_batch(workload, routing, tokens)
    check_memory(workload.name, workload.shares()[0].problem, max(workload.token_counts), device)
    peers = peers_for(workload.weights) if "all" in args.peers else args.peers
    method = args.backend, args.compare, peers, routing, args.iters, args.seed
    return Sweep(workload, device, *method, args.block, process)


def _print_results(
    results: list[report.Result], environment: dict[str, Any], roofline: Roofline | None
) -> None:
    print(f"\n{report.format_table(results)}\n")
    if roofline:
        rate, unit = (
            roofline.fp8_tflops or roofline.bf16_tflops,
            " in FP8" * bool(roofline.fp8_tflops),
        )
        print(
            f"Roofline on this card: {roofline.launch_us:.1f} us + bytes at "
            f"{roofline.read_tbps:.2f} TB/s, or {rate:.0f} TFLOP/s{unit}."
        )
    router = results[0]["router_backend"]
    print(
        f"Backend {results[0]['backend']}{f', router {router}' if router else ''}; "
        f"{environment['kernels_compiled']} kernels compiled "
        f"and {environment['keys_tuned']} keys tuned in this run."
    )


def _run(args: argparse.Namespace) -> None:
    sweep = _read_sweep(args)
    if not processes.is_first():
        sweep.run()
        return
    if args.output_file:
        _check_writable("--output_file", args.output_file)
    draw = _plotter(args.plot) if args.plot else None
    card = autotune.Device.of(sweep.device).name
    heading = f"{sweep.workload}, {sweep.routing_name} routing, on {card}"
    print(heading, *_notes(sweep), sep="\n", flush=True)

    roofline = _roofline(sweep)
    results = [report.summarize(*cell, ranks, roofline) for cell, ranks in sweep.run().items()]
    environment = _environment(sweep, roofline)
    _print_results(results, environment, roofline)
    if args.output_file:
        document = {
            "format": report.FORMAT,
            "environment": environment,
            "workload": _describe_workload(sweep),
            "results": results,
        }
        args.output_file.write_text(json.dumps(document, indent=2) + "\n")
    if draw:
        draw(results, heading)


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
    try:
        with _showing_steps(not args.quiet and processes.is_first()):
            _run(args)
    except autotune.MismatchError as error:
        print("bench_moe: wrong result:", error, *getattr(error, "__notes__", []), file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        advice = "Raise --world_size or lower --num_tokens."
        raise ValueError(f"the workload does not fit this GPU. {advice}") from None
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 1 for a wrong result, or 2 for a workload that cannot run."""
    print_warnings_plainly()
    return run_command(_parser(), argv)
