"""Which kernels have passed their tests on a GPU. All others are checked before their first use."""

from moe_gemm.backends.base import Family

HAVE_RUN: dict[tuple[str, str], set[tuple[str, str]]] = {
    ("sm90", "sm_90"): {("nvidia-cutlass-dsl", "4.8.0")},
    ("warp_mma", "sm_90"): {("nvidia-cutlass-dsl", "4.8.0")},
    ("triton", "sm_90"): {("triton", "3.6.0")},
}
"""By family and architecture, each compiler's package and exact version."""


def has_run(family: Family, arch: str) -> bool:
    """Whether a family has run on an architecture, as the installed compiler builds it."""
    if family.toolchain is None:
        return True
    installed = family.toolchain.versions().items()
    return not HAVE_RUN.get((family.name, arch), set()).isdisjoint(installed)


def what_is_new(family: Family, arch: str) -> str:
    """Says why kernels that have not run need a check, as the end of a sentence about them."""
    known = sorted(version for _, version in HAVE_RUN.get((family.name, arch), ()))
    if not known or family.toolchain is None:
        return f"have never run on {arch}"
    return f"have run on {arch} only as built by {family.toolchain.title} {' or '.join(known)}"
