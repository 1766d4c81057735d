"""What each compiled kernel takes of an SM, as `moe-gemm compile --keep-ptx` prints it."""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from moe_gemm.jit.spec import KernelSpec

# Attributes of a cubin's `.nv.info` section, under the names that nvdisasm gives them.
_FRAME_SIZE, _REGCOUNT = 0x11, 0x2F
_SIZED_VALUE = 4


class Usage(NamedTuple):
    """Per thread. The kernels have no local arrays, so any stack holds spills."""

    registers: int
    stack_bytes: int


def _section(elf: bytes, name: bytes) -> bytes:
    table, entry_bytes, count, names_index = struct.unpack_from("<Q10xHHH", elf, 40)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * entry_bytes) for i in range(count)]
    names = headers[names_index][1]
    for name_at, start, size in headers:
        if elf.startswith(name + b"\0", names + name_at):
            return elf[start : start + size]
    raise ValueError(f"the cubin has no {name.decode()} section")


def read_usage(cubin: Path) -> Usage:
    """The largest over the file's functions."""
    info, at = _section(cubin.read_bytes(), b".nv.info"), 0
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
    width = max((len(spec.name) for spec in usages), default=0)
    titles = "registers", "spilled bytes", "shared bytes", "TMEM columns"
    yield "  ".join([f"{'kernel':<{width}}", *titles])
    for spec, usage in usages.items():
        counts = *usage, getattr(spec, "shared_bytes", "-"), getattr(spec, "tmem_columns", "-")
        cells = (f"{count:>{len(title)}}" for count, title in zip(counts, titles, strict=True))
        yield "  ".join([f"{spec.name:<{width}}", *cells])
    spills: dict[str, list[bool]] = {}
    for spec, usage in usages.items():
        spills.setdefault(spec.toolchain.title, []).append(usage.stack_bytes > 0)
    for compiler, verdicts in spills.items():
        yield f"{compiler} kernels that spill: {sum(verdicts) or 'none'} of {len(verdicts)}"
