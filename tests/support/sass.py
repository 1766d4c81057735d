"""Reads a kernel's machine code for the faults that ptxas does not report."""

import re
import subprocess
from functools import cache
from importlib import metadata

WGMMAS = ("HGMMA", "QGMMA")


@cache
def _program():
    files = metadata.files("nvidia-cuda-nvdisasm")
    return next(file.locate() for file in files if file.name == "nvdisasm")


def nvdisasm(*arguments):
    return subprocess.run(
        [_program(), *arguments], capture_output=True, text=True, check=True
    ).stdout


def disassemble(cubin):
    text = nvdisasm("-c", cubin)
    return [re.sub(r"/\*.*?\*/|@!?U?P\w+ ", "", line).strip() for line in text.splitlines()]


def main_loops(lines):
    """The innermost loops that hold wgmmas."""
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    spans = []
    for index, line in enumerate(lines):
        target = re.search(r"BRA.*\((\.L_\w+)\)", line)
        start = labels[target[1]] if target else index
        is_innermost = not any(start <= last and first <= index for first, last in spans)
        if is_innermost and any(line.startswith(WGMMAS) for line in lines[start:index]):
            spans.append((start, index))
    return [lines[first:last] for first, last in spans]


def loops_around(lines, opcode):
    """The instructions of each loop that holds the opcode, the shortest first."""
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    # The slow paths of waits come after the last exit. Their jumps back are not loops.
    end = max(index for index, line in enumerate(lines) if line.startswith("EXIT"))
    jumps = ((re.search(r"BRA.*\((\.L_\w+)\)", line), i) for i, line in enumerate(lines[:end]))
    spans = (lines[labels[target[1]] : index + 1] for target, index in jumps if target)
    loops = ([line for line in span if line.endswith(";")] for span in spans)
    return sorted((loop for loop in loops if any(x.startswith(opcode) for x in loop)), key=len)


def written_registers(line):
    match = re.match(r"(\S+) (?:P\w+, )?R(\d+)\b", line)
    if not match:
        return set()
    count = 4 if ".128" in match[1] else 2 if re.search(r"\.64|WIDE|CS2R", match[1]) else 1
    return set(range(int(match[2]), int(match[2]) + count))


def overwrites_in_flight(loop):
    """Instructions that write an A fragment which a wgmma may still be reading."""
    faults, batches, current = [], [], set()
    for line in loop * 2:
        if line.startswith(WGMMAS):
            first = int(re.findall(r"\bR(\d+)", line)[1])
            current |= set(range(first, first + 4))
            if "gsb0" in line:
                batches, current = [*batches, current], set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, (\w+)", line):
            batches = batches[max(len(batches) - int(wait[1], 16), 0) :]
        elif written_registers(line) & current.union(*batches):
            faults.append(line)
    return faults


def faults(cubin, widths):
    """Spills, serialised wgmmas and overwritten operands."""
    lines = disassemble(cubin)
    found = [f"spill: {line}" for line in lines if line.startswith(("STL", "LDL"))][:1]
    loops = main_loops(lines)
    if len(loops) != widths:
        found.append(f"{len(loops)} main loops for {widths} widths")
    for loop in loops:
        # An FP8 loop waits for all after each run of two or more, and a 16-bit loop never does.
        if 2 * loop.count("WARPGROUP.DEPBAR.LE gsb0, 0x0 ;") > sum("QGMMA" in x for x in loop):
            found.append("serialised wgmmas")
        found += [f"in flight: {line}" for line in overwrites_in_flight(loop)[:1]]
    return found
