"""What a tuning result is filed under."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from decimal import Decimal

import torch

Field = str | int | bool
DEVICE_FIELDS = ("arch", "device", "sm_count")
LEADING_FIELDS = ("op", *DEVICE_FIELDS)
MAX_DIGITS = 18
"""A whole number of so many digits fits 64 bits, and its products fit a float."""
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,. '\u2019]\d{3})+")
_SPACED_DIGITS = re.compile(r"\d{1,3}([ '\u2019]\d{3})+")
"""Unlike a comma or a point, these marks mean thousands in every language."""
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.(?:00?|0{4,})")
_SCIENTIFIC = re.compile(r"-?\d(?:\.(\d+))?[eE]\+?(\d\d?)")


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

    def describe(self) -> str:
        """Names the device for a message."""
        return f"{self.name} ({self.arch}, {self.sm_count} SMs)" if self.sm_count else self.name


def bucket(tokens: int) -> int:
    """Rounds a token count up to a power of two, the size at which it is tuned."""
    return 1 << max(tokens - 1, 0).bit_length()


def buckets_up_to(tokens: int) -> list[int]:
    """Returns the buckets of all calls of up to so many tokens, in rising order."""
    return [1 << power for power in range(bucket(tokens).bit_length())]


def is_ambiguous(text: str) -> bool:
    """Returns whether the text is a number of doubtful value, such as 7.168 or 7.17E+03."""
    if scientific := _SCIENTIFIC.fullmatch(text):
        # A spreadsheet rounds to two decimals or more. Fewer are somebody's exact spelling.
        return 2 <= len(scientific[1] or "") < int(scientific[2])
    return _GROUPED_DIGITS.fullmatch(text) is not None


def field_text(value: Field) -> str:
    """Returns the one spelling of a value, whether it comes from a runner or from a file."""
    text = " ".join(str(value).split())
    if text.lower() in ("true", "false"):
        return text.lower()
    if _SPACED_DIGITS.fullmatch(text):
        return re.sub(r"\D", "", text)
    if _SCIENTIFIC.fullmatch(text) and not is_ambiguous(text):
        value = int(number := Decimal(text))
        return str(value) if value == number else text
    whole = _WHOLE_NUMBER.fullmatch(text)
    return whole[1] if whole else text


def whole_number(text: str) -> str:
    """Parses a cell that must be a count."""
    text = field_text(text)
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"is {text!r}; write a whole number in full, with no separators")
    if len(text) > MAX_DIGITS:
        raise ValueError(f"has {len(text)} digits, and may have {MAX_DIGITS} at most")
    return text


def field_label(name: str, text: str) -> str:
    """Returns a field's share of `Key.label`. No field's text can hold the separators."""
    return f"{name}\x1f{text}\x1e" if text else ""


class Key:
    """Named fields. Their order does not matter, and a blank field is an absent one.

    The methods that read a field raise `ValueError` if it is absent or of another type.
    """

    __slots__ = ("fields", "label")

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = {name: text for name, value in fields.items() if (text := field_text(value))}
        self.label = "".join(field_label(*item) for item in sorted(self.fields.items()))
        """Equal keys have equal labels, so a table is indexed with no need to make its keys."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Key) and self.label == other.label

    def __hash__(self) -> int:
        return hash(self.label)

    def __str__(self) -> str:
        return ", ".join(f"{name}={text}" for name, text in self.fields.items())

    def __repr__(self) -> str:
        return f"Key({self.fields})"

    @property
    def device(self) -> Device:
        """The kind of device."""
        return Device(self.text("arch"), self.text("device"), self.integer("sm_count"))

    def text(self, name: str, allowed: Collection[str] = ()) -> str:
        """Reads a field as it is spelt, which must be one of `allowed` if there are any."""
        if name not in self.fields:
            raise ValueError(f"{name} is blank")
        if allowed and self.fields[name] not in allowed:
            raise ValueError(f"{name} is {self.fields[name]!r}, not one of {', '.join(allowed)}")
        return self.fields[name]

    def integer(self, name: str) -> int:
        """Reads an int field."""
        if not re.fullmatch(r"-?[0-9]+", text := self.text(name)):
            raise ValueError(f"{name} is {text!r}, not a whole number")
        if (digits := len(text.removeprefix("-"))) > MAX_DIGITS:
            raise ValueError(f"{name} has {digits} digits, and may have {MAX_DIGITS} at most")
        return int(text)

    def flag(self, name: str) -> bool:
        """Reads a bool field."""
        return self.text(name, ("true", "false")) == "true"

    def differences(self, other: "Key") -> list[str]:
        """Returns the names of the fields that differ."""
        names = {**self.fields, **other.fields}
        return [name for name in names if self.fields.get(name) != other.fields.get(name)]

    def without_device(self) -> "Key":
        """Returns what the same call's keys on all devices have in common."""
        return Key({n: text for n, text in self.fields.items() if n not in DEVICE_FIELDS})
