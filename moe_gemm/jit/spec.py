"""What the kernel cache needs to know of a kernel."""

from typing import ClassVar, Protocol


class KernelSpec(Protocol):
    """All that is fixed when a kernel is compiled. Shapes and token counts are not."""

    module: ClassVar[str]
    """Holds `launch(spec, *arguments, grid, stream)`."""

    @property
    def name(self) -> str:
        """Distinguishes the kernel from every other one, in file names."""

    @property
    def arguments(self) -> tuple[type, ...]:
        """The named tuples that a launch takes."""

    @property
    def compile_effort(self) -> float:
        """Relative to the simplest kernel, for sharing the work out evenly."""
