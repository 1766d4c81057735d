"""On an architecture where the kernels have never run, checks them once before their first use."""

import hashlib
import json
import logging
import warnings
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import torch

from autotune import Device
from autotune.support.files import describe_error, lock_beside, make_subfolder, write_whole
from moe_gemm.backends.registry import TOOLCHAINS
from moe_gemm.jit.cache import KernelCache
from moe_gemm.settings import Settings
from moe_gemm.verify.cases import Faults, kernels_of
from moe_gemm.verify.rounds import Report, verify
from moe_gemm.verify.subjects import AnyProblem, subject_of

FORMAT = 1
log = logging.getLogger(__name__)
_known: dict[Path, Faults] = {}
"""Also serves where the cache folder cannot be written."""


@cache
def build_id() -> str:
    """Covers the host's code too, since it packs the weights and sets the kernels' arguments."""
    digest = hashlib.sha256(repr([chain.versions() for chain in TOOLCHAINS]).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def record_path(problem: AnyProblem, arch: str, settings: Settings) -> Path:
    """Named after the build, and after all that decides which kernels a module can have."""
    variant = subject_of(problem, arch).name
    return settings.cache_dir / "verified" / f"{arch}-{build_id()}-{variant}.json"


def _read(path: Path) -> Faults | None:
    """A record that is missing, damaged or of another format is no record."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        record = json.loads(path.read_bytes())
        if record["format"] == FORMAT:
            return {(f["op"], f["tactic"]): str(f["fault"]) for f in record["faults"]}
    return None


def save_record(path: Path, faults: Faults) -> None:
    """Replaces what is known, in this process and then on disk, which may raise `OSError`."""
    _known[path] = faults
    listed = [{"op": op, "tactic": name, "fault": fault} for (op, name), fault in faults.items()]
    make_subfolder(path.parent)
    write_whole(path, json.dumps({"format": FORMAT, "faults": listed}, indent=2).encode())


def _remember(path: Path, faults: Faults) -> None:
    try:
        save_record(path, faults)
    except OSError as error:
        warnings.warn(
            f"cannot record the kernels' check ({describe_error(error)}), so every process "
            "repeats it. Set MOE_GEMM_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )


def _check(problem: AnyProblem, device: torch.device, arch: str, settings: Settings) -> Report:
    rounds, kernels = subject_of(problem, arch).rounds(), KernelCache(settings.cache_dir, arch)
    if settings.strict and (missing := kernels.missing(kernels_of(rounds))):
        raise RuntimeError(
            f"cannot compile {missing[0].name} under MOE_GEMM_STRICT=1: "
            "run `moe-gemm compile` first"
        )
    log.info("checking the kernels, which have not run on %s before", arch)
    return verify(rounds, device.index, kernels)


def _load_or_check(
    problem: AnyProblem, device: torch.device, arch: str, settings: Settings
) -> Report:
    path = record_path(problem, arch, settings)
    if path in _known:
        return Report([], _known[path])
    with ExitStack() as stack:
        # Ranks that start together wait for the first, rather than all checking.
        with suppress(OSError):
            make_subfolder(path.parent)
            stack.enter_context(lock_beside(path))
        if (faults := _read(path)) is not None:
            _known[path] = faults
            return Report([], faults)
        report = _check(problem, device, arch, settings)
        if report.obstacle is None:
            _remember(path, report.faults)
        return report


def known_faults(problem: AnyProblem, device: torch.device, settings: Settings) -> Faults:
    """By op and name, why a tactic must not be used. Warns of each, and if it cannot tell."""
    arch = Device.of(device).arch
    if subject_of(problem, arch).has_run:
        return {}
    _, faults, obstacle = _load_or_check(problem, device, arch, settings)
    if obstacle is not None:
        warnings.warn(
            f"moe-gemm's {arch} kernels are unverified: they have never run on such a GPU, and "
            f"their check could not start ({obstacle}). Run `moe-gemm doctor --verify`.",
            stacklevel=2,
        )
    if faults:
        listed = "; ".join(f"{op} {name} ({fault})" for (op, name), fault in faults.items())
        warnings.warn(
            f"these tactics failed their check on {arch} and are not used: {listed}. "
            "Please report the output of `moe-gemm doctor --verify`. To check them again, delete "
            f"{record_path(problem, arch, settings)}.",
            stacklevel=2,
        )
    return {name: f"failed its check on {arch}: {fault}" for name, fault in faults.items()}
