"""Turns statements into functions of a warp. An opcode must match a known form in full."""

import re
import struct
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tests.ptxsim.faults import KernelError, Kind, require
from tests.ptxsim.formats import UNSIGNED, size_of
from tests.ptxsim.lanes import ALL, PLANES, WARP
from tests.ptxsim.memory import PARAMETER_STRIDE, POISON
from tests.ptxsim.parser import Address, Module, Operand, Statement

if TYPE_CHECKING:
    from tests.ptxsim.warp import Signal, Warp

Action = Callable[["Warp"], "Signal | None"]
Builder = Callable[..., Action]
SHARED_BASE = "%shared_base"
_SPECIAL = re.compile(
    r"%(n?tid|n?ctaid|n?clusterid|cluster_n?ctaid)\.[xyz]|%(laneid|cluster_n?ctarank|shared_base)"
)
_FORMS: list[tuple[re.Pattern[str], Builder]] = []


def form(pattern: str) -> Callable[[Builder], Builder]:
    """Registers a builder, which takes a `Decoder` and the pattern's groups."""

    def register(builder: Builder) -> Builder:
        _FORMS.append((re.compile(pattern), builder))
        return builder

    return register


@cache
def _find_form(opcode: str) -> tuple[Builder, tuple[str | None, ...]]:
    for pattern, builder in _FORMS:
        if match := pattern.fullmatch(opcode):
            return builder, match.groups()
    raise KernelError(Kind.UNSUPPORTED, f"the instruction form {opcode}")


class Pointer(NamedTuple):
    register: int
    offset: int


class Instruction(NamedTuple):
    action: Action
    guard: int | None
    converges: bool
    """Whether it waits for all of the warp's live lanes."""
    reads: tuple[int, ...]
    """Leaves out what may be read while it is still in flight."""
    moves_to: tuple[int, ...]
    """The targets of a `mov`, which costs no instruction in the machine code."""
    statement: Statement


class Program:
    """A kernel's instructions, and a register file in which constants have places too."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self.parameters = {p.name: index for index, p in enumerate(module.parameters)}
        self.values: list[np.ndarray] = []
        self.taints: list[int] = []
        self.places: dict[object, int] = {}
        self.specials: list[tuple[str, int]] = []
        self.code = [Decoder(self, statement).decode() for statement in module.statements]

    def place(self, key: object, size: int, constant: int | None = None) -> int:
        if key not in self.places:
            self.places[key] = len(self.values)
            self.values.append(_filled(size, constant))
            self.taints.append(ALL * PLANES[size] if constant is None else 0)
        return self.places[key]


@cache
def _filled(size: int, constant: int | None) -> np.ndarray:
    value = int.from_bytes(bytes([POISON]) * size) if constant is None else constant
    return np.full(WARP, value % (1 << 8 * size) if size else bool(value), UNSIGNED[size])


class Decoder:
    """One statement's operands, as places in the register file."""

    def __init__(self, program: Program, statement: Statement) -> None:
        self.program, self.statement = program, statement
        self.converges = False
        self.members: int | None = None
        self.reads: list[int] = []
        self.moves_to: list[int] = []

    def decode(self) -> Instruction:
        statement = self.statement
        try:
            builder, groups = _find_form(statement.opcode)
            action = builder(self, *groups)
            guard = self.source(statement.guard, "pred") if statement.guard else None
        except KernelError as error:
            error.where = f"line {statement.line}: {statement.text}"
            raise
        if self.members is not None:
            action = partial(_with_all_members, self.members, action)
        reads, moves_to = tuple(self.reads), tuple(self.moves_to)
        return Instruction(action, guard, self.converges, reads, moves_to, statement)

    def operands(self, *counts: int) -> list[Operand]:
        operands = self.statement.operands
        require(len(operands) in counts, Kind.UNSUPPORTED, f"{len(operands)} operands")
        return operands

    def size(self, register: int) -> int:
        return self.program.values[register].itemsize

    def target(self, name: Operand) -> int:
        if name == "_":
            return self.program.place(name, 8)
        found = self.statement.scope.register(name) if isinstance(name, str) else None
        if found is None:
            raise KernelError(Kind.UNSUPPORTED, f"the operand {name}")
        return self.program.place((found[0], name), found[1])

    def source(self, name: Operand, ptx_type: str) -> int:
        program, size = self.program, size_of(ptx_type)
        require(isinstance(name, str), Kind.UNSUPPORTED, f"the operand {name}")
        name = SHARED_BASE if name == program.module.shared_symbol else name
        name = "0" if name == program.module.local.name else name
        if name[0] in "-0123456789" or name in program.parameters:
            value = self._constant(name, ptx_type)
            return program.place((value, size), size, value)
        if _SPECIAL.fullmatch(name):
            if (name, size) not in program.places:
                program.specials.append((name, program.place((name, size), size, 0)))
            return program.places[name, size]
        self.reads.append(self.target(name))
        return self.reads[-1]

    def literal(self, name: Operand) -> int:
        if not isinstance(name, str) or not re.fullmatch(
            r"-?(0|[1-9]\d*|0[xX][\da-fA-F]+)U?", name
        ):
            raise KernelError(Kind.UNSUPPORTED, f"{name} in place of an integer")
        return int(name.rstrip("U"), 0)

    def pointer(self, operand: Operand) -> Pointer:
        require(isinstance(operand, Address), Kind.UNSUPPORTED, f"the address {operand}")
        return Pointer(self.source(operand.base, "u64"), operand.offset)

    def whole_warp(self, member_mask: Operand = "-1") -> None:
        """Makes the instruction wait for every live lane."""
        self.converges = True
        if member_mask != "-1":
            self.members = self.source(member_mask, "b32")

    def _constant(self, name: str, ptx_type: str) -> int:
        if name in self.program.parameters:
            return self.program.parameters[name] * PARAMETER_STRIDE
        if name[:2] in ("0f", "0F"):
            return int(name[2:], 16)
        if ptx_type == "f32" and re.fullmatch(r"-?\d+(\.\d*)?", name):
            return int.from_bytes(struct.pack("<f", float(name)), "little")
        return self.literal(name)


def _with_all_members(members: int, action: Action, warp: "Warp") -> "Signal | None":
    everyone = warp.uniform(members, "a member mask") & warp.live == warp.live
    require(everyone, Kind.UNSUPPORTED, "a member mask that leaves lanes out")
    return action(warp)


def vector(operand: Operand) -> list[str]:
    return operand if isinstance(operand, list) else [operand]
