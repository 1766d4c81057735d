"""What an op tells the tuner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, Generic, Protocol, TypeVar

import torch

from autotune.keys import LEADING_FIELDS, Device, Field, Key, bucket, is_ambiguous
from autotune.tables.table_format import OWN_COLUMNS, Row


class Tactic(Protocol):
    """One way to run an op. A table stores its `backend` and its `str()`."""

    @property
    def backend(self) -> str:
        """Whose kernel it is."""


T = TypeVar("T", bound=Tactic)


class MismatchError(Exception):
    """A candidate's output is not the reference's."""


@dataclass(frozen=True, kw_only=True)
class Timed:
    """Work for a timer.

    Attributes:
        run: The work that is timed. On a GPU it is captured in a CUDA graph.
        reset: Called before every `run`, outside the timer.
        capturable: False if `run` syncs with the host. It is then timed with no graph.
    """

    run: Callable[[], object]
    reset: Callable[[], object] = lambda: None
    capturable: bool = True


@dataclass(frozen=True, kw_only=True)
class Trial(Timed):
    """A tactic bound to inputs of its own, which is checked before it is timed.

    Attributes:
        check: Runs the tactic into poisoned buffers and returns its error against the reference,
            or raises `MismatchError`.
        draws: If the time depends on the data, the same work on each of several inputs. These are
            timed in place of `run`, and the tactic is judged by their mean.
        flops: The operations of one `run`, for the table.
        bytes_moved: The bytes that one `run` moves, for the table.
        routing: Says how data-dependent inputs were made, for the table.
    """

    check: Callable[[], float]
    draws: Sequence[Callable[[], object]] = ()
    flops: float = 0.0
    bytes_moved: float = 0.0
    routing: str = ""


class Runner(ABC, Generic[T]):
    """An op at one token bucket on one kind of device.

    Eligibility and the default may depend on the device, the bucket and `identity()`, and on
    nothing else. The exact token count is not kept, so that they cannot depend on it by mistake.
    """

    op: str
    build: str
    """The kernels' revision. Change it when their speed changes: older rows are then stale."""
    identity_defaults: Mapping[str, Field] = MappingProxyType({})
    """For each field that was added later, this gives the value that older rows stand for."""

    def __init__(self, device: Device, tokens: int) -> None:
        self.device = device
        self.tokens = bucket(tokens)

    @abstractmethod
    def identity(self) -> Mapping[str, Field]:
        """Returns all that decides which candidates are eligible, or how fast they run."""

    @abstractmethod
    def candidates(self) -> Sequence[T]:
        """Returns every tactic, eligible or not, the most promising first."""

    @abstractmethod
    def trial(self, tactic: T) -> Trial:
        """Sets a tactic up for checking and timing. Called only while tuning."""

    def rejection(self, tactic: T) -> str | None:
        """Returns why a candidate is not eligible, or None."""
        return None

    def default(self) -> T:
        """Returns what runs on a miss."""
        if not self.eligible:
            reasons = "; ".join(f"{t}: {self.rejection(t)}" for t in self.candidates())
            raise ValueError(f"no tactic of {self.op} is eligible ({reasons})")
        return self.eligible[0]

    def search(self) -> Sequence[T]:
        """Returns the eligible candidates that are worth timing."""
        return self.eligible

    def parts(self, tactic: T) -> Sequence["Runner[Any]"]:
        """Returns the runners whose choices complete a tactic, which a call looks up too."""
        return ()

    @cached_property
    def eligible(self) -> Sequence[T]:
        """The candidates that have no rejection."""
        return [tactic for tactic in self.candidates() if self.rejection(tactic) is None]

    @cached_property
    def key(self) -> Key:
        """The runner's key. It is made only here, for reading and for writing."""
        identity = dict(self.identity())
        for name, value in identity.items():
            if name in OWN_COLUMNS or not (name.isidentifier() and name == name.lower()):
                raise ValueError(
                    f"{self.op}'s identity field {name!r} must be a lower-case identifier "
                    "that is not one of the table's own columns"
                )
            if not isinstance(value, Field) or is_ambiguous(str(value)):
                raise ValueError(
                    f"{self.op}'s identity field {name!r} must be an int, a bool or text that "
                    f"cannot be read as a number, got {value!r}"
                )
        for name, value in self.identity_defaults.items():
            if identity.get(name) == value:
                del identity[name]
        leading = self.op, self.device.arch, self.device.name, self.device.sm_count
        fields: dict[str, Field] = dict(zip(LEADING_FIELDS, leading, strict=True))
        return Key({**fields, **identity, "tokens": self.tokens})


def eligible_tactic(runner: Runner[T], row: Row) -> T:
    """Returns a row's tactic. Raises `LookupError`, with the reason, if it cannot run."""
    for tactic in runner.eligible:
        if (tactic.backend, str(tactic)) == row.tactic:
            return tactic
    named = [t for t in runner.candidates() if (t.backend, str(t)) == row.tactic]
    raise LookupError(runner.rejection(named[0]) if named else "this build has no such tactic")


def check_close(
    actual: torch.Tensor, expected: torch.Tensor, *, overall: float, per_row: float
) -> float:
    """Returns the relative L2 error, or raises `MismatchError` if it or a row's is too large.

    A row that nearly cancels is judged as if it had a thousandth of the usual row's size.
    """
    wrong = torch.linalg.vector_norm(actual - expected, dim=-1).double().flatten()
    sizes = torch.linalg.vector_norm(expected, dim=-1).double().flatten()
    least = float(sizes.square().mean().sqrt()) / 1000
    row_errors = torch.where(wrong == 0, 0.0, wrong / sizes.clamp(min=least)).nan_to_num(
        nan=torch.inf
    )
    error = float(wrong.norm() / sizes.norm()) if wrong.any() else 0.0
    if not error <= overall:
        raise MismatchError(f"relative error {error:.3g}, above {overall}")
    if (row_errors > per_row).any():
        row = int(row_errors.argmax())
        raise MismatchError(f"row {row} has relative error {row_errors[row]:.3g}, above {per_row}")
    return error
