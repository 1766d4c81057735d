"""Finds installed files that are not as their wheels recorded them."""

import base64
import csv
import hashlib
from collections import defaultdict
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from packaging.utils import canonicalize_name

_NEVER_LOADED = {"..", "iket", "stubs"}
"""Scripts, CuTeDSL's profiler and its link stubs, which a slimmed image may leave out."""


def _matches(path: Path, recorded: str) -> bool:
    algorithm, _, digest = recorded.partition("=")
    with path.open("rb") as file:
        found = hashlib.file_digest(file, algorithm).digest()
    return base64.urlsafe_b64encode(found).rstrip(b"=").decode() == digest


def _wheels(prefixes: tuple[str, ...]) -> Iterable[metadata.Distribution]:
    wheels: dict[str, metadata.Distribution] = {}
    for wheel in metadata.distributions():
        # A later copy on the search path is never imported.
        wheels.setdefault(canonicalize_name(wheel.metadata.get_all("Name", [""])[0]), wheel)
    return (wheel for name, wheel in wheels.items() if name.startswith(prefixes))


def damaged_files(prefixes: tuple[str, ...]) -> dict[Path, str]:
    """Says what is wrong with each file of the wheels whose names begin so.

    A file that several wheels ship may be any of theirs.
    """
    hashes: dict[Path, set[str]] = defaultdict(set)
    for wheel in _wheels(prefixes):
        for name, recorded, *_ in csv.reader((wheel.read_text("RECORD") or "").splitlines()):
            if recorded and _NEVER_LOADED.isdisjoint(Path(name).parts):
                hashes[Path(str(wheel.locate_file(name)))].add(recorded)
    damaged = {}
    for path, recorded_hashes in hashes.items():
        try:
            if not any(_matches(path, recorded) for recorded in recorded_hashes):
                damaged[path] = "differs from its wheel's record"
        except OSError as error:
            damaged[path] = f"cannot be read ({error.strerror})"
    return damaged
