"""Lets one cell of a benchmark fail, or be wrong, at no cost to the others."""

import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from autotune import MismatchError
from autotune.support.command_line import BAD_INPUT
from autotune.support.memory import memory_shortage

WRONG_RESULT = 1
_CAUSE_WIDTH = 600
T = TypeVar("T")
R = TypeVar("R")


class UnavailableError(Exception):
    """A peer is not installed, or cannot run this layer."""


@dataclass(frozen=True)
class Failure:
    """Why a cell has no time."""

    cause: str
    is_wrong: bool = False

    @staticmethod
    def of(error: Exception) -> "Failure":
        """Describes an error in one line."""
        is_plain = isinstance(error, MismatchError | UnavailableError | ValueError)
        text = str(error) if is_plain else f"{type(error).__name__}: {error}"
        cause = memory_shortage(error) or textwrap.shorten(text, _CAUSE_WIDTH, placeholder=" ...")
        return Failure(cause, isinstance(error, MismatchError))

    def describe(self, cell: str) -> str:
        """Returns a line for the user."""
        return f"{'wrong result' if self.is_wrong else 'failed'}: {cell}: {self.cause}"


def exit_status(failures: Iterable[Failure]) -> int:
    """A wrong result matters more than a cell that could not run."""
    return min((WRONG_RESULT if f.is_wrong else BAD_INPUT for f in failures), default=0)


class Failures(dict[str, Failure]):
    """The first failure of each cell, by the cell's name."""

    @contextmanager
    def of(self, *names: str) -> Iterator[None]:
        """An error inside ends the block, and counts against these cells."""
        try:
            yield
        except Exception as error:  # A failed launch or a bad access can surface as any type.
            for name in names:
                self.setdefault(name, Failure.of(error))

    def survivors(self, items: Mapping[str, T]) -> dict[str, T]:
        """Returns the items of the cells that have not failed."""
        return {name: item for name, item in items.items() if name not in self}

    def attempt(self, items: Mapping[str, T], work: Callable[[str, T], R]) -> dict[str, R]:
        """Does some work for each cell that has not failed, and returns the results."""
        results = {}
        for name, item in self.survivors(items).items():
            with self.of(name):
                results[name] = work(name, item)
        return results

    def report(self) -> int:
        """Prints each failure to standard error, and returns the exit status."""
        for name, failure in self.items():
            print(failure.describe(name), file=sys.stderr)
        return exit_status(self.values())
