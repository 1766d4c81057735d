"""Compiled kernels: built by parallel worker processes, kept on disk, loaded once per process."""

import hashlib
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from moe_gemm.jit.spec import Kernel, KernelSpec, Toolchain

FORMAT = 1
"""A file is an object followed by its SHA-256. The format is part of the name's hash."""
_DIGEST_BYTES = hashlib.sha256().digest_size
_GEOMETRY = Path(__file__).parents[1] / "formats" / "geometry.py"
MAX_WORKERS = 32

log = logging.getLogger(__name__)
counts: Counter[str] = Counter()
"""How many kernels this process has `compiled` and `loaded`."""
_loaded: dict[tuple[KernelSpec, str], Kernel] = {}
_lock = threading.RLock()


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
    """A hash of all the source that a kernel may use, with its compile options and compiler."""
    return _fingerprint(spec.toolchain, spec.module)


def file_name(spec: KernelSpec, arch: str) -> str:
    """The name of a kernel's object."""
    return f"{spec.name}-{arch}-{fingerprint(spec)}.{spec.toolchain.suffix}"


def save_object(path: Path, code: bytes) -> None:
    """Writes a whole file or none, whoever else is writing the same one."""
    partial = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        partial.write_bytes(code + hashlib.sha256(code).digest())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _is_whole(path: Path) -> bool:
    # The loader may crash the process on a damaged object, so it never sees one.
    try:
        data = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_DIGEST_BYTES]).digest() == data[-_DIGEST_BYTES:]


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="moe-gemm-")


def _share_out(specs: list[KernelSpec], workers: int) -> list[list[KernelSpec]]:
    """The slowest first, each to the worker that has least."""
    shares: list[list[KernelSpec]] = [[] for _ in range(workers)]
    for spec in sorted(specs, key=lambda spec: -spec.compile_effort):
        min(shares, key=lambda share: sum(s.compile_effort for s in share)).append(spec)
    return shares


def child_environment() -> dict[str, str]:
    """For a `python -P` that finds the same packages as this process."""
    search_path = os.pathsep.join([str(Path(__file__).parents[2]), *map(os.path.abspath, sys.path)])
    return {**os.environ, "PYTHONPATH": search_path}


def _run_worker(toolchain: Toolchain, job: bytes, arch: str) -> None:
    # A fresh interpreter, not multiprocessing, which would run the caller's script again.
    # Unless it is told the architecture, the DSL starts the CUDA driver to look for a GPU.
    variables = {"CUTE_DSL_ARCH": f"{arch}a", "CUDA_VISIBLE_DEVICES": ""}
    # Triton's switches change the code, and are no part of the fingerprint. Its tools may be moved.
    inherited = {
        name: value
        for name, value in child_environment().items()
        if not name.startswith("TRITON_") or name.endswith("_PATH")
    }
    result = subprocess.run(
        [sys.executable, "-P", "-m", toolchain.worker],
        input=job,
        capture_output=True,
        env=inherited | variables,
        check=False,
    )
    if result.returncode:
        raise RuntimeError(
            f"the {toolchain.title} compiler failed for {arch} (exit status {result.returncode}):\n"
            + result.stderr.decode(errors="replace")[-4000:]
        )


def _compile_share(specs: list[KernelSpec], arch: str, folder: Path, ptx_dir: Path | None) -> None:
    for toolchain in dict.fromkeys(spec.toolchain for spec in specs):
        own = [spec for spec in specs if spec.toolchain is toolchain]
        _run_worker(toolchain, pickle.dumps((own, arch, folder, ptx_dir)), arch)


class KernelCache:
    """The kernels of one architecture, under one cache folder."""

    def __init__(self, cache_dir: Path, arch: str) -> None:
        self.folders = [cache_dir.absolute() / "kernels"]
        """All are read; the last is written."""
        self.arch = arch

    def find(self, spec: KernelSpec) -> Path | None:
        """The kernel's object, if there is a sound one."""
        paths = (folder / file_name(spec, self.arch) for folder in self.folders)
        return next(filter(_is_whole, paths), None)

    def missing(self, specs: Iterable[KernelSpec]) -> list[KernelSpec]:
        """Those that `load` would have to compile."""
        absent = (spec for spec in dict.fromkeys(specs) if (spec, self.arch) not in _loaded)
        return [spec for spec in absent if self.find(spec) is None]

    def compile(self, specs: list[KernelSpec], ptx_dir: Path | None = None) -> None:
        """Compiles all of them, on every core. Needs no GPU."""
        if not specs:
            return
        folder = self._writable_folder()
        cores = len(os.sched_getaffinity(0))
        workers = min(len(specs), cores, MAX_WORKERS)
        log.info("compiling %d kernels for %s in %d processes", len(specs), self.arch, workers)
        with ThreadPoolExecutor(workers) as pool:
            jobs = [
                pool.submit(_compile_share, share, self.arch, folder, ptx_dir)
                for share in _share_out(specs, workers)
            ]
            for job in jobs:
                job.result()
        counts["compiled"] += len(specs)

    def load(self, specs: Iterable[KernelSpec]) -> list[Kernel]:
        """The kernels, compiled first if need be."""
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

    def _writable_folder(self) -> Path:
        folder = self.folders[-1]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as probe:
                probe.write(b"\0")
        except OSError as error:
            warnings.warn(
                f"cannot write to {folder} ({error.strerror}), so kernels are compiled for "
                "this process only. Set MOE_GEMM_CACHE_DIR to a writable folder.",
                stacklevel=2,
            )
            self.folders.append(Path(_temporary_folder().name))
        return self.folders[-1]
