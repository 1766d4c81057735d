"""What the kernel cache needs to know of a kernel, and of its compiler. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar, Protocol

Kernel = Callable[..., None]
"""A loaded kernel. Calling it launches it."""


class Toolchain(ABC):
    """A compiler, and the loader of what it builds."""

    title: ClassVar[str]
    suffix: ClassVar[str]
    """The file extension of its objects."""
    worker: ClassVar[str]
    """The `module:function` that a compiler's process runs. It calls `worker.answer_specs`."""
    shared_source: ClassVar[Path]
    """The folder of device code that all its kernels may use."""

    @abstractmethod
    def versions(self) -> Mapping[str, str]:
        """Returns the version of all that shapes the machine code, apart from our source."""

    @abstractmethod
    def load(self, spec: "KernelSpec", path: Path, code: bytes) -> Kernel:
        """Loads an object, given both as its file and as its bytes."""


class KernelSpec(Protocol):
    """All that is fixed when a kernel is compiled. Shapes and token counts are not.

    Its class is defined under a `kernels` folder, all of which counts as the kernel's source.
    """

    toolchain: ClassVar[Toolchain]

    @property
    def module(self) -> str:
        """The module that holds the kernel."""

    @property
    def name(self) -> str:
        """Distinguishes the kernel from every other one, in file names."""

    @property
    def arguments(self) -> tuple[type, ...]:
        """The named tuples that a launch takes."""

    @property
    def compile_effort(self) -> float:
        """The compile time relative to the simplest kernel's. The slowest are started first."""
