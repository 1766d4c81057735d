"""Checks kernels that have never run on a GPU once, and keeps unchecked ones from being used."""

import hashlib
import json
import logging
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import torch

from autotune import Device
from autotune.support.files import (
    describe_error,
    lock_beside,
    make_trusted_folder,
    read_trusted,
    write_trusted,
)
from autotune.tables.recorder import is_capturing
from moe_gemm.backends.registry import TOOLCHAINS
from moe_gemm.jit.cache import KernelCache
from moe_gemm.settings import Settings
from moe_gemm.tuning.moe import UNCHECKED
from moe_gemm.verify.cases import Faults, kernels_of
from moe_gemm.verify.has_run import what_is_new
from moe_gemm.verify.rounds import Report, verify
from moe_gemm.verify.subjects import AnyProblem, Subject, unrun_subjects

FORMAT = 1
log = logging.getLogger(__name__)
_known: dict[Path, Faults] = {}
"""The records that this process has read or made. They serve even if the cache is read-only."""


@cache
def build_id() -> str:
    """Covers the host's code too, since it packs the weights and sets the kernels' arguments."""
    digest = hashlib.sha256(repr([chain.versions() for chain in TOOLCHAINS]).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def record_path(subject: Subject, arch: str, settings: Settings) -> Path:
    """Names a record after the build, and after all that decides which kernels it covers."""
    name = f"{arch}-{build_id()}-{subject.family.name}-{subject.name}.json"
    return settings.cache_dir / "verified" / name


def _read(path: Path) -> Faults | None:
    """A record that is missing, damaged, open to all or of another format is no record."""
    if path not in _known:
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(read_trusted(path))
            if record["format"] == FORMAT:
                _known[path] = {(f["op"], f["tactic"]): str(f["fault"]) for f in record["faults"]}
    return _known.get(path)


def save_record(path: Path, faults: Faults) -> None:
    """Replaces what is known, in this process and then on disk, which may raise `OSError`."""
    _known[path] = faults
    listed = [{"op": op, "tactic": name, "fault": fault} for (op, name), fault in faults.items()]
    write_trusted(path, json.dumps({"format": FORMAT, "faults": listed}, indent=2).encode())


def _remember(path: Path, faults: Faults) -> None:
    try:
        save_record(path, faults)
    except OSError as error:
        warnings.warn(
            f"cannot record the kernels' check ({describe_error(error)}), so every process "
            "repeats it. Set MOE_GEMM_CACHE_DIR to a writable folder.",
            stacklevel=2,
        )


def _records(subject: Subject, arch: str, settings: Settings) -> dict[Path, Faults]:
    """Returns the subject's own record, and that of `doctor --verify` if it had these kernels."""
    own = record_path(subject, arch, settings)
    paths = [own]
    if wide := subject.every_size:
        paths.append(record_path(wide, arch, settings))
        if _read(own) is None and _read(paths[1]) is not None:
            if not set(kernels_of(subject.rounds())).issubset(kernels_of(wide.rounds())):
                return {}
            _known[own] = {}  # This spares later layers the comparison.
    return {path: faults for path in paths if (faults := _read(path)) is not None}


def _describe(subjects: Sequence[Subject], arch: str) -> str:
    families = (subject.family for subject in subjects)
    return ", and ".join(f"its {f.backend} kernels {what_is_new(f, arch)}" for f in families)


def _check(subjects: Sequence[Subject], device: torch.device, settings: Settings) -> Report:
    """Checks the subjects in one worker, and records the outcome unless it could not finish."""
    arch = Device.of(device).arch
    by_subject = [(subject, subject.rounds()) for subject in subjects]
    rounds = [cases for _, own in by_subject for cases in own]
    kernels = KernelCache(settings.cache_dir, arch)
    missing = kernels.missing(kernels_of(rounds))
    if settings.strict and missing:
        raise RuntimeError(
            f"cannot compile {missing[0].name} under MOE_GEMM_STRICT=1: "
            "run `moe-gemm compile` first"
        )
    # As a warning, since the pause is long enough that a user must be told why.
    log.warning(
        "moe-gemm is checking %d cases against a reference, and compiles %d kernels for that: %s. "
        "The result is kept in %s.",
        *(sum(map(len, rounds)), len(missing), _describe(subjects, arch), settings.cache_dir),
    )
    start = time.monotonic()
    report = verify(rounds, device.index, kernels)
    if report.obstacle is None:
        log.info("the check took %.0f s", time.monotonic() - start)
        for subject, own in by_subject:
            names = {name for cases in own for case in cases for name in case.names}
            faults = {name: fault for name, fault in report.faults.items() if name in names}
            _remember(record_path(subject, arch, settings), faults)
    return report


def _check_unrecorded(
    subjects: Sequence[Subject], device: torch.device, settings: Settings
) -> tuple[list[Subject], str | None]:
    """Returns the subjects that are left with no record, and what kept their check from running."""
    arch = Device.of(device).arch

    def unrecorded() -> list[Subject]:
        return [subject for subject in subjects if not _records(subject, arch, settings)]

    if not (left := unrecorded()):
        return [], None
    if device.type == "cuda" and is_capturing():
        raise RuntimeError("cannot check new kernels during CUDA graph capture: call warmup first")
    with ExitStack() as stack:
        # Ranks that start together wait for the first, rather than all checking.
        with suppress(OSError):
            path = record_path(left[0], arch, settings)
            make_trusted_folder(path.parent)
            stack.enter_context(lock_beside(path))
        left = unrecorded()
        report = _check(left, device, settings) if left else Report([], {})
    if report.obstacle is None:
        return [], None
    return left, report.obstacle + "".join(f"; {op} {name} failed" for op, name in report.faults)


def known_faults(
    problem: AnyProblem,
    device: torch.device,
    settings: Settings,
    wanted: str = "auto",
    *,
    may_fall_back: bool = True,
) -> Faults:
    """Returns why each tactic that must not be used is barred, and warns of each.

    If a backend's check cannot run, all its tactics are barred, under `(UNCHECKED, backend)`.
    That is a `RuntimeError` instead in strict mode, if the backend was asked for by name, or if the
    caller has no other.
    """
    arch = Device.of(device).arch
    subjects = unrun_subjects(problem, arch, wanted)
    unchecked, obstacle = _check_unrecorded(subjects, device, settings)
    faults = {
        (UNCHECKED, s.family.backend): f"its check could not run: {obstacle}" for s in unchecked
    }
    if unchecked:
        why = (
            f"{_describe(unchecked, arch)}, and their check could not run ({obstacle}). "
            "Run `moe-gemm doctor --verify` while the GPU is free."
        )
        if settings.strict or wanted != "auto" or not may_fall_back:
            raise RuntimeError(f"moe-gemm will not run unverified kernels: {why}")
        warnings.warn(
            "moe-gemm does not use unverified kernels, and falls back to another backend, in the "
            f"end to torch, which is slow: {why}",
            stacklevel=2,
        )
    for subject in subjects:
        for path, recorded in _records(subject, arch, settings).items():
            _warn_of(recorded, arch, path)
            faults |= {name: f"failed its check on {arch}: {how}" for name, how in recorded.items()}
    return faults


def _warn_of(faults: Faults, arch: str, record: Path) -> None:
    if listed := "; ".join(f"{op} {name} ({fault})" for (op, name), fault in faults.items()):
        warnings.warn(
            f"these tactics failed their check on {arch} and are not used: {listed}. Please report "
            f"the output of `moe-gemm doctor --verify`. To check them again, delete {record}.",
            stacklevel=3,
        )
