"""Reads the machine code of an object file that nvcc built."""

import re
import subprocess
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

# An address, perhaps a predicate, and the opcode with its modifiers.
INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", re.MULTILINE)
RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)")


@dataclass(frozen=True)
class Kernel:
    name: str
    target: str  # such as sm_90a
    registers: int
    stack_bytes: int
    opcodes: Counter[str]

    def count(self, pattern: str) -> int:
        """How many instructions begin with this regular expression, in whole words."""
        start = re.compile(rf"(?:{pattern})(\.|$)")
        return sum(count for opcode, count in self.opcodes.items() if start.match(opcode))


def parse_listing(listing: str) -> list[Kernel]:
    """The kernels in the output of `cuobjdump -res-usage -sass`, once for each target."""
    kernels = []
    for section in listing.split("Fatbin elf code:")[1:]:
        resources = {name: (int(a), int(b)) for name, a, b in RESOURCES.findall(section)}
        for function in section.split("Function : ")[1:]:
            name = function.split(maxsplit=1)[0]
            target = re.findall(r"arch = (\w+)", section)[0]
            opcodes = Counter(INSTRUCTION.findall(function))
            kernels.append(Kernel(name, target, *resources[name], opcodes))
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
