"""The lists by which a quantisation config picks out modules."""

import re
from collections.abc import Sequence
from fnmatch import translate
from itertools import combinations
from pathlib import Path

from moe_gemm.checkpoint.files import CheckpointError


class Targets:
    """Each is a `re:` pattern, a glob, or a run of a name's parts, such as `mlp.experts`.

    A target also stands for the modules within its own. A config may name every expert of every
    layer, so plain names are looked up and not searched.
    """

    def __init__(self, path: Path, targets: Sequence[str]) -> None:
        self._names: dict[str, int] = {}
        self._patterns: list[tuple[int, re.Pattern[str]]] = []
        for place, target in enumerate(targets):
            if target.startswith("re:"):
                try:
                    self._patterns.append((place, re.compile(target[3:])))
                except re.error as error:
                    raise CheckpointError(f"{path}: {target} is no pattern: {error}") from None
            elif "*" in target:
                either = f"{translate(target)}|{translate(f'{target}.*')}"
                self._patterns.append((place, re.compile(either)))
            else:
                self._names.setdefault(target, place)

    def first(self, modules: Sequence[str]) -> int | None:
        """The place of the first target that stands for any of these modules."""
        places = [place for place, each in self._patterns if any(map(each.match, modules))]
        for parts in (module.split(".") for module in modules):
            runs = (".".join(parts[i:j]) for i, j in combinations(range(len(parts) + 1), 2))
            places += [self._names[run] for run in runs if run in self._names]
        return min(places, default=None)
