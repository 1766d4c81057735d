"""The PTX and cubins of our kernels, compiled on demand and kept under a hash of their source."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from moe_gemm.jit.cache import KernelCache
from moe_gemm.jit.naming import fingerprint
from moe_gemm.jit.spec import KernelSpec


def compile_files(
    specs: Iterable[KernelSpec], arch: str, cache_dir: Path
) -> dict[KernelSpec, Path]:
    """Each kernel's cubin. Its PTX lies beside it."""
    folder = cache_dir / "ptx" / arch
    folder.mkdir(parents=True, exist_ok=True)
    paths = {spec: folder / f"{spec.name}-{fingerprint(spec)}.cubin" for spec in specs}
    if all(path.exists() for path in paths.values()):
        return paths
    # By way of another folder, so that an interrupted compile leaves no partial file.
    with FileLock(folder / "lock"), tempfile.TemporaryDirectory(dir=folder) as name:
        missing = [spec for spec, path in paths.items() if not path.exists()]
        KernelCache(cache_dir, arch).compile(missing, Path(name))
        for spec in missing:
            for path in (paths[spec].with_suffix(".ptx"), paths[spec]):
                (Path(name) / f"{spec.name}{path.suffix}").replace(path)
    return paths


def compile_ptx(specs: Iterable[KernelSpec], arch: str, cache_dir: Path) -> dict[KernelSpec, str]:
    paths = compile_files(specs, arch, cache_dir)
    return {spec: path.with_suffix(".ptx").read_text() for spec, path in paths.items()}
