"""A compiled kernel as the cache stores it."""

import json
from typing import NamedTuple, Self


class Binary(NamedTuple):
    """Machine code, and what its launch needs.

    Attributes:
        entry: The function's name.
        threads: Per CTA.
        shared_bytes: Dynamic shared memory per CTA.
        parameters: How many the function has. Triton appends pointers to scratch of its own.
        cubin: The code.
    """

    entry: str
    threads: int
    shared_bytes: int
    parameters: int
    cubin: bytes

    def to_bytes(self) -> bytes:
        """A line of JSON, and then the code."""
        return json.dumps(self[:-1]).encode() + b"\n" + self.cubin

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """The reverse of `to_bytes`."""
        header, _, cubin = data.partition(b"\n")
        return cls._make([*json.loads(header), cubin])
