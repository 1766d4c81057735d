"""On an architecture where the kernels have never run, checks them once before their first use."""

import json
import logging
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from filelock import FileLock

from autotune import Device
from moe_gemm.kernel_cache import KernelCache, fingerprint
from moe_gemm.problem import Problem
from moe_gemm.settings import Settings
from moe_gemm.targets import TARGETS
from moe_gemm.verify.cases import kernels_of, rounds_for
from moe_gemm.verify.supervisor import CannotStartError, verify

FORMAT = 1
log = logging.getLogger(__name__)
Faults = dict[tuple[str, str], str]
_known: dict[Path, Faults] = {}
"""Also serves where the cache folder cannot be written."""


def record_path(problem: Problem, arch: str, settings: Settings) -> Path:
    """Named after the build, and after all that decides which kernels a layer can have."""
    variant = f"{problem.precision}-{problem.activation.name}{'-bias' * problem.biased}"
    return settings.cache_dir / "verified" / f"{arch}-{fingerprint()}-{variant}.json"


def _read(path: Path) -> Faults | None:
    """A record that is missing, damaged or of another format is no record."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(path.read_bytes())
        if record["format"] == FORMAT:
            return {(f["op"], f["tactic"]): str(f["fault"]) for f in record["faults"]}
    return None


def save_record(path: Path, faults: Faults) -> None:
    """Replaces what is known, in this process and, if it can, on disk."""
    _known[path] = faults
    listed = [{"op": op, "tactic": name, "fault": fault} for (op, name), fault in faults.items()]
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": FORMAT, "faults": listed}, indent=2))


def _check(problem: Problem, device: torch.device, arch: str, settings: Settings) -> Faults:
    rounds, cache = rounds_for(problem, arch), KernelCache(settings.cache_dir, arch)
    if settings.strict and (missing := cache.missing(kernels_of(rounds))):
        raise RuntimeError(
            f"cannot compile {missing[0].name} under MOE_GEMM_STRICT=1: "
            "run `moe-gemm compile` first"
        )
    log.info("checking the kernels, which have not run on %s before", arch)
    return verify(rounds, device.index, cache).faults


def _load_or_check(problem: Problem, device: torch.device, arch: str, settings: Settings) -> Faults:
    path = record_path(problem, arch, settings)
    if path not in _known:
        with ExitStack() as stack:
            # Ranks that start together wait for the first, rather than all checking.
            with suppress(OSError):
                stack.enter_context(FileLock(path.with_suffix(".lock")))
            if (faults := _read(path)) is None:
                save_record(path, _check(problem, device, arch, settings))
            else:
                _known[path] = faults
    return _known[path]


def known_faults(problem: Problem, device: torch.device, settings: Settings) -> Faults:
    """By op and name, why a tactic must not be used. Warns of each, and if it cannot tell."""
    arch = Device.of(device).arch
    if TARGETS[arch].has_run:
        return {}
    try:
        faults = _load_or_check(problem, device, arch, settings)
    except CannotStartError as error:
        warnings.warn(
            f"moe-gemm's {arch} kernels are unverified: they have never run on such a GPU, and "
            f"their check could not start ({error}). Run `moe-gemm doctor --verify`.",
            stacklevel=2,
        )
        return {}
    if faults:
        listed = "; ".join(f"{op} {name} ({fault})" for (op, name), fault in faults.items())
        warnings.warn(
            f"these tactics failed their check on {arch} and are not used: {listed}. "
            "Please report the output of `moe-gemm doctor --verify`.",
            stacklevel=2,
        )
    return {name: f"failed its check on {arch}: {fault}" for name, fault in faults.items()}
