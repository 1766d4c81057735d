"""Splits the text of a PTX module with one kernel into declarations and statements."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.ptxsim.faults import KernelError, Kind, require

_TOKEN = re.compile(r"\s*(?:([{}])|([$\w]+):(?!:)|([^;]+);)")
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^]]*\]|\{[^}]*\}|[^,\s]+")
_ADDRESS = re.compile(r"\[\s*([^\s,+\]]+)\s*(?:\+\s*(-?\w+))?\s*(?:,\s*\{([^}]*)\})?\s*\]")
_REGISTERS = re.compile(r"\.reg\s+\.(pred|[bsuf](?:8|16|32|64))\s+(.*)", re.DOTALL)
_LOCAL = re.compile(r"\.local\s+\.align\s+\d+\s+\.b8\s+(\w+)\[(\d+)\]")
_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.([bsuf])(\d+)\s+(\w+)(?:\[(\d+)\])?")
_MODULE_LINE = re.compile(
    r"\.version [\d.]+|\.target (?P<target>\w+)|\.address_size 64"
    r"|\.extern \.shared \.align \d+ \.b8 (?P<shared>\w+)\[\];"
)
_KERNEL_LINE = re.compile(r"\.reqntid (?P<threads>\d+), 1, 1|\.(minnctapersm|maxnreg) \d+")


class Address(NamedTuple):
    base: str
    offset: int
    coordinates: list[str]


Operand = str | list[str] | Address


@dataclass(eq=False)
class Scope:
    """A pair of braces. A register's size is in bytes, and 0 for a predicate."""

    parent: "Scope | None"
    registers: dict[str, int] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)

    def register(self, name: str) -> "tuple[Scope, int] | None":
        for declared in (name, name.rstrip("0123456789") + "<>"):
            if declared in self.registers:
                return self, self.registers[declared]
        return self.parent.register(name) if self.parent else None

    def label(self, name: str) -> int:
        if name in self.labels:
            return self.labels[name]
        if self.parent is None:
            raise KernelError(Kind.UNSUPPORTED, f"label {name}")
        return self.parent.label(name)


class Statement(NamedTuple):
    line: int
    text: str
    scope: Scope
    guard: str | None
    negated: bool
    opcode: str
    operands: list[Operand]


class Parameter(NamedTuple):
    name: str
    size: int


class Module(NamedTuple):
    target: str
    shared_symbol: str | None
    threads: int | None
    parameters: list[Parameter]
    statements: list[Statement]
    local: Parameter
    """The name and size of a thread's array in local memory."""


def parse(text: str) -> Module:
    text = re.sub(r"//.*", "", text)
    entry = re.search(r"\.visible \.entry \w+\(([^)]*)\)([^{]*)\{", text)
    if entry is None:
        raise KernelError(Kind.UNSUPPORTED, "a module with no kernel")
    found = _directives(text[: entry.start()], _MODULE_LINE) | _directives(entry[2], _KERNEL_LINE)
    local = _LOCAL.search(text)
    return Module(
        found["target"],
        found.get("shared"),
        int(found["threads"]) if "threads" in found else None,
        [_parameter(part.strip()) for part in entry[1].split(",") if part.strip()],
        _body(text, entry.end()),
        Parameter(local[1], int(local[2])) if local else Parameter("", 0),
    )


def _directives(text: str, pattern: re.Pattern[str]) -> dict[str, str]:
    found = {}
    for line in filter(None, (" ".join(line.split()) for line in text.splitlines())):
        match = pattern.fullmatch(line)
        if match is None:
            raise KernelError(Kind.UNSUPPORTED, f"directive `{line}`")
        found |= {name: value for name, value in match.groupdict().items() if value}
    return found


def _parameter(text: str) -> Parameter:
    match = _PARAMETER.fullmatch(text)
    if match is None:
        raise KernelError(Kind.UNSUPPORTED, f"parameter `{text}`")
    return Parameter(match[3], int(match[2]) // 8 * int(match[4] or 1))


def _body(text: str, position: int) -> list[Statement]:
    statements: list[Statement] = []
    scope: Scope | None = Scope(None)
    line, counted = 1, 0
    while scope is not None:
        token = _TOKEN.match(text, position)
        if token is None:
            raise KernelError(Kind.UNSUPPORTED, f"text after line {line}")
        position = token.end()
        brace, label, statement = token.groups()
        if brace:
            scope = Scope(scope) if brace == "{" else scope.parent
        elif label:
            scope.labels[label] = len(statements)
        elif declaration := _REGISTERS.fullmatch(statement):
            size = 0 if declaration[1] == "pred" else int(declaration[1][1:]) // 8
            for name in _names(declaration[2]):
                scope.registers[re.sub(r"<\d+>", "<>", name)] = size
        elif not (statement.startswith(".pragma") or _LOCAL.fullmatch(statement)):
            line, counted = line + text.count("\n", counted, token.start(3)), token.start(3)
            statements.append(_statement(" ".join(statement.split()), line, scope))
    require(not text[position:].strip("\0 \t\n"), Kind.UNSUPPORTED, "text after the kernel")
    return statements


def _statement(text: str, line: int, scope: Scope) -> Statement:
    negated, guard, opcode, rest = _STATEMENT.fullmatch(text).groups()
    operands = [_operand(part) for part in _OPERAND.findall(rest)]
    return Statement(line, text, scope, guard, bool(negated), opcode, operands)


def _operand(text: str) -> Operand:
    if text[0] == "{":
        return _names(text[1:-1])
    if text[0] != "[":
        return text
    match = _ADDRESS.fullmatch(text)
    if match is None:
        raise KernelError(Kind.UNSUPPORTED, f"address {text}")
    return Address(match[1], int(match[2] or "0", 0), _names(match[3]) if match[3] else [])


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
