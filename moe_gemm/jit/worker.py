"""The process in which a compiler runs. It needs no torch, and writes nothing to the cache."""

from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from moe_gemm.jit.naming import file_name


class Built(NamedTuple):
    """A compiled kernel: the object that is loaded, and two forms for reading."""

    code: bytes
    ptx: bytes
    cubin: bytes


def answer_specs(pipe: Connection, build: Callable[[Any, str], Built]) -> None:
    """Answers each spec and architecture with the object's name and what was built.

    The name is made here, since the source on disk may be newer than the parent's.
    """
    while True:
        spec, arch = pipe.recv()
        try:
            answer: object = file_name(spec, arch), build(spec, arch)
        except OSError as error:
            answer = error
        pipe.send(answer)
