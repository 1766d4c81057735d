"""An object's file name, which changes with all that shapes its code. It needs no torch."""

import hashlib
import inspect
from functools import cache
from pathlib import Path

from moe_gemm.jit.spec import KernelSpec

FORMAT = 1
"""A file is an object followed by its SHA-256. The format is part of the name's hash."""
_PACKAGE = Path(__file__).parents[1]
_HOST_FREE_FILES = (_PACKAGE / "formats" / "geometry.py", _PACKAGE / "jit" / "spec.py")
"""All that kernels import from outside a `kernels` folder."""


def source_files(kind: type[KernelSpec]) -> list[Path]:
    """All the source that the kernels of a spec's class may use: its family's, and the shared."""
    own = next(folder for folder in Path(inspect.getfile(kind)).parents if folder.name == "kernels")
    folders = dict.fromkeys([own, kind.toolchain.shared_source])
    return [*_HOST_FREE_FILES, *(path for each in folders for path in sorted(each.rglob("*.py")))]


@cache
def _fingerprint(kind: type[KernelSpec]) -> str:
    digest = hashlib.sha256(repr((FORMAT, kind.toolchain.versions())).encode())
    for path in source_files(kind):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def fingerprint(spec: KernelSpec) -> str:
    """Hashes all the source that a kernel may use, with its compile options and compiler."""
    return _fingerprint(type(spec))


def file_name(spec: KernelSpec, arch: str) -> str:
    """Returns the name of a kernel's object."""
    return f"{spec.name}-{arch}-{fingerprint(spec)}.{spec.toolchain.suffix}"
