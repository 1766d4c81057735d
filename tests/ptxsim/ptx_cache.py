"""The PTX of our kernels, compiled on demand and kept under a hash of their source."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from moe_gemm.kernel_cache import KernelCache, fingerprint
from moe_gemm.kernels.specs import KernelSpec


def compile_ptx(specs: Iterable[KernelSpec], arch: str, cache_dir: Path) -> dict[KernelSpec, str]:
    folder = cache_dir / "ptx" / f"{arch}-{fingerprint()}"
    folder.mkdir(parents=True, exist_ok=True)
    paths = {spec: folder / f"{spec.name}.ptx" for spec in specs}
    missing = [spec for spec, path in paths.items() if not path.exists()]
    # By way of another folder, so that an interrupted compile leaves no partial file.
    with tempfile.TemporaryDirectory(dir=folder) as name:
        KernelCache(cache_dir, arch).compile(missing, Path(name))
        for spec in missing:
            (Path(name) / paths[spec].name).replace(paths[spec])
    return {spec: path.read_text() for spec, path in paths.items()}
