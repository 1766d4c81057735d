"""What a tuning result is filed under."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch

Field = str | int | bool
LEADING_FIELDS = ("op", "arch", "device", "sm_count")
GROUPED_DIGITS = re.compile(r"\d{1,3}([,. '\u2019]\d{3})+")
"""Such as 7,168 or 7.168, whose meaning depends on the spreadsheet's language."""
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.00?")


@dataclass(frozen=True)
class Device:
    """A kind of device. Results are shared between cards of a kind, and never across kinds."""

    arch: str
    name: str
    sm_count: int

    @staticmethod
    def of(device: torch.device) -> "Device":
        """Describes a torch device."""
        if device.type != "cuda":
            return Device(device.type, device.type, 0)
        card = torch.cuda.get_device_properties(device)
        return Device(f"sm_{card.major}{card.minor}", card.name, card.multi_processor_count)


def bucket(tokens: int) -> int:
    """Rounds a token count up to a power of two, the size at which it is tuned."""
    return 1 << max(tokens - 1, 0).bit_length()


def field_text(value: Field) -> str:
    """The one spelling of a value, whether it comes from a runner or from a file."""
    text = " ".join(str(value).split())
    if text.lower() in ("true", "false"):
        return text.lower()
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


class Key:
    """Named fields. Their order does not matter, and a blank field is an absent one."""

    __slots__ = ("_items", "fields")

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = {name: text for name, value in fields.items() if (text := field_text(value))}
        self._items = frozenset(self.fields.items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self._items == other._items

    def __hash__(self) -> int:
        return hash(self._items)

    def __str__(self) -> str:
        return ", ".join(f"{name}={text}" for name, text in self.fields.items())

    def __repr__(self) -> str:
        return f"Key({self.fields})"

    def without_device(self) -> "Key":
        """What the same call's keys on all devices have in common."""
        return Key({n: text for n, text in self.fields.items() if n not in LEADING_FIELDS[1:]})
