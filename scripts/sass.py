"""Reads the machine code of an object file that nvcc built.

Run on object files of attention, it prints the length of each kernel's inner loop.
"""

import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

# An address, perhaps a predicate, the opcode with its modifiers, and the operands.
INSTRUCTION = re.compile(
    r"^\s*/\*([0-9a-f]+)\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)([^;]*)", re.MULTILINE
)
RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)")


@dataclass(frozen=True)
class Kernel:
    name: str
    target: str  # such as sm_90a
    registers: int
    stack_bytes: int
    opcodes: Counter[str]
    inner_loop: Counter[str]  # see find_inner_loop

    def count(self, pattern: str) -> int:
        """How many instructions begin with this regular expression, in whole words."""
        start = re.compile(rf"(?:{pattern})(\.|$)")
        return sum(count for opcode, count in self.opcodes.items() if start.match(opcode))


def find_inner_loop(function: str) -> Counter[str]:
    """The opcodes of the shortest loop with both tensor-core products and exponentials, if any."""
    code = [(int(at, 16), opcode, rest) for at, opcode, rest in INSTRUCTION.findall(function)]
    loops = []
    for end, branch, operands in code:
        if not branch.startswith("BRA"):
            continue
        start = int(operands.split()[-1], 16)
        loop = Counter(opcode for at, opcode, _ in code if start <= at <= end)
        if "MUFU.EX2" in loop and any(opcode.startswith(("HMMA", "HGMMA")) for opcode in loop):
            loops.append(loop)
    return min(loops, key=Counter.total, default=Counter())


def parse_listing(listing: str) -> list[Kernel]:
    """The kernels in the output of `cuobjdump -res-usage -sass`, once for each target."""
    kernels = []
    for section in listing.split("Fatbin elf code:")[1:]:
        resources = {name: (int(a), int(b)) for name, a, b in RESOURCES.findall(section)}
        for function in section.split("Function : ")[1:]:
            name = function.split(maxsplit=1)[0]
            target = re.findall(r"arch = (\w+)", section)[0]
            opcodes = Counter(opcode for _, opcode, _ in INSTRUCTION.findall(function))
            loop = find_inner_loop(function) if "MUFU.EX2" in opcodes else Counter()
            kernels.append(Kernel(name, target, *resources[name], opcodes, loop))
    return kernels


def short_name(demangled: str) -> str:
    """Without namespaces."""
    return re.sub(r"(\w+|\(anonymous namespace\))::", "", demangled)


def read_kernels(object_file: Path) -> list[Kernel]:
    command = ["cuobjdump", "-res-usage", "-sass", str(object_file)]
    kernels = parse_listing(subprocess.check_output(command, text=True))
    mangled = "".join(f"{kernel.name}\n" for kernel in kernels)
    names = subprocess.check_output(["c++filt", "--no-params"], input=mangled, text=True)
    return [
        replace(kernel, name=short_name(name))
        for kernel, name in zip(kernels, names.splitlines(), strict=True)
    ]


if __name__ == "__main__":
    for path in sys.argv[1:]:
        for found in read_kernels(Path(path)):
            if found.inner_loop:
                print(f"{found.inner_loop.total():5} {found.target} {found.name}")
