"""Finds machine code that hands tensor memory back while a load from it may be in flight.

A load signals one of six scoreboards. All that is left of `tcgen05.wait::ld` in machine code is a
bit in some later instruction's wait mask, which holds the warp until the data has arrived.
"""

import re
from typing import NamedTuple

from tests.support.sass import nvdisasm

_LINE = re.compile(r"(\.L_\w+):|\*/\s+(@\S+ )?(\w[^;]*);\s+/\* \w+ \*/\s+/\* 0x(\w+) \*/")
_SIGNAL_SHIFT, _WAIT_SHIFT, NO_SCOREBOARD = 46, 52, 7
_HAND_OVERS = ("SYNCS.ARRIVE", "BAR.", "UCGABAR_ARV")


class Instruction(NamedTuple):
    """A label counts as an instruction that does nothing."""

    text: str
    signals: int = NO_SCOREBOARD
    wait_mask: int = 0
    is_guarded: bool = False


def read(cubin):
    return [
        Instruction(
            text, int(high, 16) >> _SIGNAL_SHIFT & 7, int(high, 16) >> _WAIT_SHIFT & 63, bool(guard)
        )
        if text
        else Instruction(label)
        for label, guard, text, high in _LINE.findall(nvdisasm("-c", "-hex", cubin))
    ]


def early_hand_overs(code):
    """Returns the arrivals that some path reaches from an `LDTM` with no wait for that load."""
    labels = {each.text: index for index, each in enumerate(code)}
    todo = [(i + 1, each.signals) for i, each in enumerate(code) if each.text.startswith("LDTM")]
    assert todo, "the kernel loads nothing from tensor memory"
    seen, found = set(), set()
    while todo:
        index, scoreboard = place = todo.pop()
        text, _, wait_mask, is_guarded = code[index]
        if place in seen or wait_mask >> scoreboard & 1:
            continue
        seen.add(place)
        if text.startswith(_HAND_OVERS):
            found.add(text)
        if jump := re.match(r"BRA.*\((\.L_\w+)\)", text):
            todo.append((labels[jump[1]], scoreboard))
        if is_guarded or not re.match(r"EXIT|BRA `", text):
            todo.append((index + 1, scoreboard))
    return found
