"""Reads a compiled kernel's machine code, for a fault of ptxas 12.8 on Hopper.

That release may build the descriptor of a wgmma's operand from a uniform register which nothing has written, or which
holds something else. The kernel then reads the wrong shared memory.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

from triton import knobs


class Instruction(NamedTuple):
    name: str
    operands: str
    sources: list  # the instructions from which control can reach it


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    code, labels, jumps, falls = [], {}, [], False
    for label, guard, name, operands in re.findall(r"(\.L_x_\d+):|/\*\w+\*/\s+(@\S+)?\s*([A-Z][\w.]*)(.*);", text):
        if label:
            labels[label] = len(code)
            continue
        jumps += [(len(code), target) for target in re.findall(r"\.L_x_\d+", operands) if name[:3] in ("BRA", "CAL")]
        code.append(Instruction(name, operands.strip(), [len(code) - 1] * falls))
        falls = bool(guard or not re.match(r"EXIT|RET|BRA", name) or re.match(r"\s*[!~]?U?[PR]\w+, `", operands))
    for source, target in jumps:
        code[labels[target]].sources.append(source)
    return code


def _written(instruction):
    """The uniform registers. One that an instruction writes is its first operand, or follows a predicate there."""
    name, first = instruction.name, re.match(r"(?:U?P\w, )?UR(\d+)\b", instruction.operands)
    if not first or re.match(r"BRA|U?ISETP", name):
        return ()
    return range(int(first[1]), int(first[1]) + (4 if ".128" in name else 2 if re.search(r"\.64|WIDE", name) else 1))


def _writers(code, place, register):
    """The instructions whose value of the register may be the one at this place."""
    found, seen, open_places = [], set(), list(code[place].sources)
    while open_places:
        if (at := open_places.pop()) not in seen:
            seen.add(at)
            if register in _written(code[at]):
                found.append(code[at])
            else:
                open_places += code[at].sources
    return found


def bad_descriptors(cubin):
    """A descriptor's high word is made as zero plus a constant. These are the additions whose zero is none."""
    code, found = disassemble(cubin), []
    for place, (name, operands, _) in enumerate(code):
        if name == "UIADD3.X" and (zero := re.match(r"UR\d+, UR(\d+), (-0x[37]ff|0x4000)\w{4}", operands)):
            writers = _writers(code, place, int(zero[1]))
            if not writers or any(x.name != "UMOV" or not x.operands.endswith("URZ") for x in writers):
                found.append(code[place])
    return found
