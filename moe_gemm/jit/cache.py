"""Compiled kernels: built by parallel worker processes, kept on disk, loaded once per process."""

import hashlib
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from autotune.support.files import read_trusted, write_trusted, write_whole
from moe_gemm.jit.claims import Claims
from moe_gemm.jit.compilers import compile_all
from moe_gemm.jit.naming import file_name
from moe_gemm.jit.spec import Kernel, KernelSpec
from moe_gemm.jit.worker import Built

_DIGEST_BYTES = hashlib.sha256().digest_size

counts: Counter[str] = Counter()
"""How many kernels this process has `compiled` and `loaded`."""
_loaded: dict[tuple[KernelSpec, str], Kernel] = {}
_lock = threading.RLock()


def _is_whole(data: bytes) -> bool:
    # The loader may crash the process on a damaged object, so it never sees one.
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="moe-gemm-")


class KernelCache:
    """The kernels of one architecture, under one cache folder."""

    def __init__(self, cache_dir: Path, arch: str) -> None:
        self.folders = [cache_dir.absolute() / "kernels"]
        """The cache's folder, and then this process's own if the cache could not be written."""
        self.arch = arch

    def find(self, spec: KernelSpec) -> Path | None:
        """Returns the kernel's object, if there is a sound one that no stranger can replace."""
        for folder, read in zip(self.folders, (read_trusted, Path.read_bytes), strict=False):
            with suppress(OSError):
                if _is_whole(read(path := folder / file_name(spec, self.arch))):
                    return path
        return None

    def missing(self, specs: Iterable[KernelSpec]) -> list[KernelSpec]:
        """Returns the kernels that `load` would have to compile."""
        absent = (spec for spec in dict.fromkeys(specs) if (spec, self.arch) not in _loaded)
        return [spec for spec in absent if self.find(spec) is None]

    def compile(
        self, specs: list[KernelSpec], ptx_dir: Path | None = None, *, must_keep: bool = False
    ) -> None:
        """Compiles kernels on every core, but for those that another process saves meanwhile.

        If the cache cannot take them, they last as long as the process, with a warning.
        With `must_keep`, that is an `OSError` instead.
        """

        def keep(spec: KernelSpec, name: str, built: Built) -> None:
            self._save(name, built.code, must_keep)
            counts["compiled"] += 1
            if ptx_dir is not None:
                write_whole(ptx_dir / f"{spec.name}.ptx", built.ptx)
                write_whole(ptx_dir / f"{spec.name}.cubin", built.cubin)

        def is_done(spec: KernelSpec) -> bool:
            return ptx_dir is None and self.find(spec) is not None

        if specs:
            with Claims(lambda s: self.folders[-1] / file_name(s, self.arch), is_done) as claims:
                compile_all(specs, self.arch, keep, claims)

    def load(self, specs: Iterable[KernelSpec]) -> list[Kernel]:
        """Returns the kernels, and compiles them first if need be."""
        specs = list(specs)
        with _lock:
            self.compile(self.missing(specs))
            for spec in specs:
                if (spec, self.arch) not in _loaded:
                    _loaded[spec, self.arch] = self._open(spec)
        return [_loaded[spec, self.arch] for spec in specs]

    def _open(self, spec: KernelSpec) -> Kernel:
        path = self.find(spec)
        if path is None:
            raise RuntimeError(
                f"{spec.name} was compiled but is not in {self.folders[-1]}; "
                "was moe_gemm or a compiler changed while this process ran?"
            )
        counts["loaded"] += 1
        return spec.toolchain.load(spec, path, path.read_bytes()[:-_DIGEST_BYTES])

    def _save(self, name: str, code: bytes, must_keep: bool) -> None:
        folder, write = self.folders[-1], write_trusted if len(self.folders) == 1 else write_whole
        try:
            write(folder / name, code + hashlib.sha256(code).digest())
        except OSError as error:
            fault = f"cannot write to {folder} ({error.strerror})"
            advice = "Set MOE_GEMM_CACHE_DIR to a writable folder with room."
            if must_keep or len(self.folders) > 1:
                raise OSError(error.errno, f"{fault}. {advice}") from error
            warnings.warn(
                f"{fault}, so kernels are compiled for this process only. {advice}", stacklevel=2
            )
            self.folders.append(Path(_temporary_folder().name))
            self._save(name, code, must_keep)
