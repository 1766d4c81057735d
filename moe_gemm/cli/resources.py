"""What each compiled kernel takes of an SM, as `moe-gemm compile --keep-ptx` prints it."""

import io
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile
from tabulate import tabulate

from moe_gemm.jit.spec import KernelSpec

# Attributes of a cubin's `.nv.info` section, under the names that nvdisasm gives them.
_FRAME_SIZE, _REGCOUNT = 0x11, 0x2F
_SIZED_VALUE = 4


class Usage(NamedTuple):
    """Per thread. The kernels have no local arrays, so any stack holds spills."""

    registers: int
    stack_bytes: int


def read_usage(cubin: Path) -> Usage:
    """The largest over the file's functions."""
    section = ELFFile(io.BytesIO(cubin.read_bytes())).get_section_by_name(".nv.info")
    info, at = section.data() if section else b"", 0
    found: dict[int, list[int]] = {_REGCOUNT: [], _FRAME_SIZE: []}
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        if attribute in found:
            found[attribute] += struct.unpack_from("<8xI", info, at)
        at += 4 + (size if form == _SIZED_VALUE else 0)
    if not all(found.values()):
        raise ValueError(f"{cubin} does not state its registers and stack")
    return Usage(*map(max, found.values()))


def report(specs: Iterable[KernelSpec], folder: Path) -> Iterator[str]:
    """The lines of a table of those kernels whose cubin is in the folder.

    A dash is a size that the spec does not fix, as Triton chooses its own.
    """
    cubins = {spec: folder / f"{spec.name}.cubin" for spec in sorted(specs, key=lambda s: s.name)}
    usages = {spec: read_usage(path) for spec, path in cubins.items() if path.exists()}
    rows = [
        (
            spec.name,
            *usage,
            *(getattr(spec, size, None) for size in ("shared_bytes", "tmem_columns")),
        )
        for spec, usage in usages.items()
    ]
    titles = "kernel", "registers", "spilled bytes", "shared bytes", "TMEM columns"
    yield from tabulate(rows, titles, tablefmt="plain", missingval="-").splitlines()
    spills: dict[str, list[bool]] = {}
    for spec, usage in usages.items():
        spills.setdefault(spec.toolchain.title, []).append(usage.stack_bytes > 0)
    for compiler, verdicts in spills.items():
        yield f"{compiler} kernels that spill: {sum(verdicts) or 'none'} of {len(verdicts)}"
