"""What the commands need to know of a family of ops: how to get a runner back from its key."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from autotune.keys import Key, field_text
from autotune.runner import Runner
from autotune.support.progress import counted, say
from autotune.tables.shapes import read_shapes, recorded_files
from autotune.timing import Timer
from autotune.tuner import Choice, Tuner


class ObsoleteKeyError(ValueError):
    """An earlier version's calls had this key, so a sound file may hold it, but no call has now."""


class Catalog(ABC):
    """Rebuilds runners. It is pickled for the workers, so its class must be importable."""

    timer: Timer | None = None
    """A timer to use in place of graph replay on a GPU, and of the wall clock on a CPU."""

    @abstractmethod
    def rebuild(self, key: Key, tuner: Tuner) -> Runner[Any]:
        """Returns the key's runner. Raises `ValueError`, naming the field, if there is none.

        It must need no GPU and allocate nothing: trials make their own inputs, on the current
        device. A runner that has `parts` asks `tuner` to choose for them.
        """

    def prepare(self, runners: Sequence[Runner[Any]]) -> None:  # noqa: B027
        """Does slow work for the trials, such as compiling. It runs first, with no time limit."""

    def replay(self, path: Path) -> bool:
        """Takes a recorded file if it holds inputs for trials, not shapes, and says if it did."""
        return False

    def versions(self) -> Mapping[str, str]:
        """Returns the versions that times depend on, beside torch's, for a row's provenance."""
        return {}


def rebuild_exactly(catalog: Catalog, key: Key, tuner: Tuner, *, as_shape: bool) -> Runner[Any]:
    """Raises `ValueError` if no call has this key.

    A shape may give any token count and spell out a field's default. A row with either never hits.
    """
    if key.integer("tokens") < 1:
        raise ValueError("tokens is 0, and an empty call runs nothing")
    runner = catalog.rebuild(key, tuner)
    for name in key.differences(runner.key):
        given, wanted = key.fields.get(name, ""), runner.key.fields.get(name, "")
        is_default = given == field_text(runner.identity_defaults.get(name, ""))
        if as_shape and (name == "tokens" or is_default):
            continue
        expected = f"has {wanted!r}" if wanted else "leaves it blank"
        raise ValueError(f"{name} is {given!r}, and the key of such a call {expected}")
    runner.default()
    return runner


def recorded_runners(
    catalog: Catalog, paths: Iterable[Path], tuner: Tuner
) -> dict[Key, Runner[Any]]:
    """Returns a runner for each shape in some files and folders. A bad shape raises."""
    files = [path for path in recorded_files(paths) if not catalog.replay(path)]
    runners, obsolete = {}, set()
    for path in files:
        for key, line in read_shapes(path).items():
            if key not in runners:
                try:
                    runner = rebuild_exactly(catalog, key, tuner, as_shape=True)
                except ObsoleteKeyError:
                    obsolete.add(key)
                except ValueError as error:
                    raise ValueError(f"{path}, line {line}: {error}") from error
                else:
                    runners[runner.key] = runner
    if obsolete:
        say(f"Left out: {counted(len(obsolete), 'shape')} that only an earlier version looks up")
    return runners


def lookups(tuner: Tuner, runner: Runner[Any]) -> Iterator[tuple[Runner[Any], Choice[Any]]]:
    """Yields all that a call looks up: the runner, and then the parts of its choice."""
    choice = tuner.lookup(runner)
    yield runner, choice
    for part in runner.parts(choice.tactic):
        yield from lookups(tuner, part)
