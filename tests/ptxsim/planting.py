"""Plants faults in PTX text. An edit that finds nothing to change fails its test."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pytest

from tests.ptxsim.faults import KernelError, Kind

Edit = Callable[[str], str]
READS_EARLY = {Kind.RACE, Kind.UNINITIALISED}
"""A read that overtakes its write may use garbage before the write can find the race."""
_WAIT = re.compile(r"mbarrier\.try_wait\S*\s+([%\w]+),[^;]*;")


@contextmanager
def finds(kinds: Kind | set[Kind]) -> Iterator[None]:
    with pytest.raises(KernelError) as caught:
        yield
    assert caught.value.kind in ({kinds} if isinstance(kinds, Kind) else kinds), str(caught.value)


def replace(pattern: str, replacement: str | Callable[[re.Match[str]], str]) -> Edit:
    def edit(ptx: str) -> str:
        edited, count = re.subn(pattern, replacement, ptx)
        assert count, f"the PTX has no {pattern}"
        return edited

    return edit


def remove(statement: str) -> Edit:
    """Every statement that starts with this text."""
    return replace(re.escape(statement).replace(r"\ ", r"\s+") + "[^;]*;", "")


def add_to_operand(opcode: str, index: int, amount: int, bits: int = 32) -> Edit:
    """Changes one operand, a register or an address, wherever the opcode is used."""

    def change(match: re.Match[str]) -> str:
        operands = re.findall(r"\[[^]]*\]|\{[^}]*\}|[^,\s]+", match[2])
        register = re.search(r"[%\w]+", operands[index])[0]
        operands[index] = operands[index].replace(register, "planted", 1)
        return (
            f"{{ .reg .b{bits} planted; add.s{bits} planted, {register}, {amount}; "
            f"{match[1]} {', '.join(operands)}; }}"
        )

    return replace(rf"((?:@\S+\s+)?{re.escape(opcode)}\S*)\s+([^;]*);", change)


def skip_wait_before(statement: str, back: int = 1) -> Edit:
    """Lets an mbarrier wait pass at once: the last before the first such statement, by default."""

    def edit(ptx: str) -> str:
        wait = list(_WAIT.finditer(ptx, 0, ptx.index(statement)))[-back]
        return f"{ptx[: wait.start()]}mov.pred {wait[1]}, -1;{ptx[wait.end() :]}"

    return edit
