"""The flags of `bench_moe`, and the sweep that they describe."""

import argparse
import warnings
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from autotune import Device
from bench_moe import processes
from bench_moe.measure import recorded_batch
from bench_moe.peers import PEERS, peers_for, why_left_out
from bench_moe.ranks import ARMS, arm_settings, check_memory
from bench_moe.sweep import Sweep
from moe_gemm.backends import registry as backends
from moe_gemm.cli.flags import (
    add_flag,
    add_workload_flags,
    int_between,
    read_workload,
)
from moe_gemm.formats.registry import FORMATS
from moe_gemm.ops.presets import Workload
from moe_gemm.ops.synthetic import ROUTINGS
from moe_gemm.tuning.expert_counts import ExpertCounts

SMALL_HIDDEN, SMALL_INTERMEDIATE, SMALL_EXPERTS, SMALL_TOKENS = 256, 128, 32, 1024
MAX_ITERS, MAX_SEED, MAX_PEER_TIMEOUT_S = 100_000, 1 << 62, 86_400
REPORT_DEFAULTS = {"world_size": 4, "compare": ARMS, "peers": ("all",)}
iteration_count = partial(int_between, 1, MAX_ITERS)


def _some_of(allowed: Collection[str], text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip() for name in text.split(",")))
    if not set(names) <= set(allowed):
        raise argparse.ArgumentTypeError(f"expected some of {','.join(allowed)}, got {text!r}")
    return names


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
        type=partial(_some_of, (*PEERS, "all", "none")),
        default=(),
        metavar="NAMES",
        help=f"also time some of {', '.join(PEERS)}; or all that take the layer, or none",
    )
    add_flag(
        group,
        "peer_timeout",
        type=partial(int_between, 1, MAX_PEER_TIMEOUT_S),
        default=600,
        metavar="S",
        help="after which a peer that is compiling or running is left out (default: 600)",
    )
    add_flag(group, "backend", choices=backends.CHOICES, default="auto")
    add_flag(group, "iters", type=iteration_count, default=15, metavar="N", help="default: 15")
    seed = partial(int_between, -MAX_SEED, MAX_SEED)
    add_flag(group, "seed", type=seed, default=1234, help="default: 1234")


def _add_output_flags(group: Any) -> None:
    mode = group.add_mutually_exclusive_group()
    add_flag(mode, "output_file", "-o", type=Path, metavar="FILE", help="also write JSON")
    add_flag(
        mode,
        "report",
        type=Path,
        metavar="DIR",
        help="check, tune and time every arm and peer, at DEP4 by default, and write a page, "
        "the results and a tuned table there; run it again to resume",
    )
    add_flag(
        mode,
        "show",
        nargs="+",
        type=Path,
        metavar="RUN",
        help="measure nothing, but print a saved file or report again, or compare several",
    )
    add_flag(group, "plot", type=Path, metavar="FILE", help="also draw a picture, such as a .png")
    add_flag(group, "quiet", "-q", action="store_true", help="show no progress")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """Adds what `read_sweep` reads, and the flags for the output."""
    add_workload_flags(parser)
    if process := processes.this_process():
        parser.set_defaults(world_size=process.world_size)
    _add_measurement_flags(parser.add_argument_group("measurement"))
    _add_output_flags(parser.add_argument_group("output"))


def _shrink(workload: Workload, args: argparse.Namespace) -> Workload:
    """Scales a preset to a size that a CPU runs in seconds. What the flags spell out is kept."""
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


def _read_routing(args: argparse.Namespace, workload: Workload) -> str | ExpertCounts:
    if args.block:
        if args.routing != "random":
            raise ValueError(f"--block has a router, so cannot take --routing {args.routing}")
        if args.expert_counts:
            raise ValueError("--block has a router, so cannot take --expert_counts")
        workload.model.router.check_sizes(workload.model.num_experts, workload.model.top_k)
    if not args.expert_counts:
        return str(args.routing)
    counts = ExpertCounts(args.expert_counts)
    for tokens in workload.token_counts:
        recorded_batch(workload, counts, tokens)
    return counts


def _read_peers(names: Collection[str], workload: Workload, card: Device) -> dict[str, str | None]:
    """Returns each peer that is asked for, with the reason if it cannot take part."""
    problem = workload.shares()[0].problem
    asked = [*(peers_for(problem, card) if "all" in names else ()), *names]
    reasons = {name: why_left_out(name, problem, card) for name in asked if name in PEERS}
    for name, reason in reasons.items():
        if reason:
            warnings.warn(f"the peer {name} is left out: {reason}", stacklevel=2)
    return reasons


def read_sweep(args: argparse.Namespace) -> Sweep:
    """Raises `ValueError` for flags that do not go together, or a workload that cannot fit."""
    workload, process = read_workload(args), processes.this_process()
    if process and process.world_size != workload.world_size:
        raise ValueError(
            f"--world_size must be left out, or be torchrun's {process.world_size} processes, "
            f"got {workload.world_size}"
        )
    device = processes.choose_device(process)
    card = Device.of(device)
    workload = workload if device.type == "cuda" else _shrink(workload, args)
    workload = replace(workload, precision=read_workload(args, card.arch).precision)
    routing = _read_routing(args, workload)
    check_memory(workload.name, workload.shares()[0].problem, max(workload.token_counts), device)
    reasons = _read_peers(args.peers, workload, card)
    return Sweep(
        workload=workload,
        device=device,
        backend=args.backend,
        arms={arm: arm_settings(arm) for arm in args.compare},
        peers=tuple(name for name, reason in reasons.items() if not reason),
        left_out={name: reason for name, reason in reasons.items() if reason},
        peer_timeout=args.peer_timeout,
        routing=routing,
        rounds=args.iters,
        seed=args.seed,
        block=args.block,
        process=process,
    )
