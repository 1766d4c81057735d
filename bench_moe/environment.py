"""What a run records beside its times: the device, the versions and the method."""

import json
import warnings
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

import torch

import autotune
import moe_gemm
from autotune.offline.provenance import driver_version
from bench_moe import processes
from bench_moe.failures import Failures
from bench_moe.peers import PEERS
from bench_moe.results import Run
from bench_moe.roofline import measure_roofline
from bench_moe.sweep import Sweep
from moe_gemm.backends.cutedsl.kernels.toolchain import compiler_versions
from moe_gemm.formats.precisions import PRECISIONS
from moe_gemm.jit import cache as kernel_cache
from moe_gemm.settings import read_settings
from moe_gemm.verify.first_use import build_id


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


def _versions(sweep: Sweep) -> dict[str, str | None]:
    return {
        "moe_gemm": moe_gemm.__version__,
        "build": build_id(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "driver": driver_version() if sweep.device.type == "cuda" else None,
        **compiler_versions(),
    }


def _peer_versions(sweep: Sweep) -> dict[str, str]:
    versions = {}
    for package in (package for name in sweep.peers for package in PEERS[name].packages):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _workload(sweep: Sweep) -> dict[str, Any]:
    described = asdict(sweep.workload)
    described["model"]["activation"]["name"] = sweep.workload.model.activation.name
    method = {"routing": sweep.routing_name, "iters": sweep.rounds, "seed": sweep.seed}
    return {**described, **method, "block": sweep.block, "backend": sweep.backend}


def new_run(sweep: Sweep) -> Run:
    """Returns a run that has no results yet."""
    environment = {
        "device": asdict(autotune.Device.of(sweep.device)),
        "versions": _versions(sweep),
        "peer_versions": _peer_versions(sweep),
        "roofline": None,
        "collectives": processes.backend_for(sweep.device) if sweep.process else None,
        "notes": _notes(sweep),
    }
    # It goes through JSON, so that it equals a saved run's.
    workload = json.loads(json.dumps(_workload(sweep)))
    ranks = sweep.workload.all_shares() if sweep.process else sweep.workload.shares()
    arms = [*sweep.arms, *sweep.peers]
    return Run(environment, workload, [], arms=arms, ranks=len(ranks), left_out={**sweep.left_out})


def note_roofline(run: Run, sweep: Sweep) -> None:
    """Measures a GPU's limits. If that fails, only the roofline's column is lost."""
    with (failures := Failures()).of("roofline"):
        if sweep.device.type == "cuda":
            inputs = PRECISIONS[sweep.workload.precision].inputs
            run.environment["roofline"] = asdict(measure_roofline(inputs))
    for failure in failures.values():
        warnings.warn(f"the roofline is left out: {failure.cause}", stacklevel=2)


def note_counts(run: Run) -> None:
    """Records how much this process has compiled and tuned."""
    run.environment["kernels_compiled"] = kernel_cache.counts["compiled"]
    run.environment["keys_tuned"] = autotune.stats()["tuned"]
