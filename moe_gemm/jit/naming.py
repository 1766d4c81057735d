"""An object's file name, which changes with all that shapes its code. It needs no torch."""

import hashlib
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from moe_gemm.jit.spec import KernelSpec, Toolchain

FORMAT = 1
"""A file is an object followed by its SHA-256. The format is part of the name's hash."""
_GEOMETRY = Path(__file__).parents[1] / "formats" / "geometry.py"


@cache
def _fingerprint(toolchain: Toolchain, module: str) -> str:
    found = find_spec(module)
    assert found is not None and found.origin is not None
    folders = dict.fromkeys([Path(found.origin).parent, toolchain.shared_source])
    digest = hashlib.sha256(repr((FORMAT, toolchain.versions())).encode())
    for path in (_GEOMETRY, *(path for folder in folders for path in sorted(folder.rglob("*.py")))):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def fingerprint(spec: KernelSpec) -> str:
    """Hashes all the source that a kernel may use, with its compile options and compiler."""
    return _fingerprint(spec.toolchain, spec.module)


def file_name(spec: KernelSpec, arch: str) -> str:
    """Returns the name of a kernel's object."""
    return f"{spec.name}-{arch}-{fingerprint(spec)}.{spec.toolchain.suffix}"
