"""Runs clang-tidy once on each of the given files, on all cores.

Usage: AMAXIS_CLANG_TIDY=PROGRAM tidy.py BUILD_FOLDER FILE...

The build compiles some files several times: with nvcc, for the emulator and under sanitizers. This
takes one host compilation of each, so a .cu file is read as C++ under the emulator's headers. Files
that the build joins into one, to read torch's headers once, are checked as that one.
"""

import json
import os
import platform
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The emulator's build compiles src/x.cu through the one-line file as_cpp/src/x.cu.cpp.
WRAPPER_FOLDER = "/as_cpp/"
EMULATOR_HEADERS = "/tests/emulator/include"


def host_flags(build: Path) -> dict[Path, list[str]]:
    """Each source's flags for the host compiler, under the emulator's headers if it is built so."""
    flags: dict[Path, list[str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file: str = entry["file"]
        if file.endswith(".cu") or "-fsanitize" in entry["command"]:
            continue
        if WRAPPER_FOLDER in file:
            file = file.rpartition(WRAPPER_FOLDER)[2].removesuffix(".cpp")
        words = shlex.split(entry["command"])
        source = Path(file).resolve()
        if source not in flags or EMULATOR_HEADERS in entry["command"]:
            flags[source] = words[1 : words.index("-o")]
    return flags


def joined_sources(units: list[Path]) -> dict[Path, Path]:
    """The unity file that includes each source that is in one."""
    return {
        Path(name).resolve(): unit
        for unit in units
        if unit.parent.name == "Unity"
        for name in re.findall(r'#include "(.+)"', unit.read_text())
    }


def clang_flags(build_flags: list[str], compiler_headers: str) -> list[str]:
    # Warnings are the compiler's job. omp.h is the compiler's, less an attribute that clang lacks.
    flags = [*build_flags, "-xc++", "-w", "-idirafter", compiler_headers, "-D__malloc__(free)="]
    if any("HWY_" in flag for flag in build_flags):
        # One Highway target in place of all. On x86 the widest has the most code of its own.
        flags.append("-DHWY_COMPILE_ONLY_STATIC")
        if platform.machine() == "x86_64":
            flags.append("-march=skylake-avx512")
    return flags


def tidy(file: Path, flags: list[str]) -> bool:
    exempt = ["--checks=-bugprone-suspicious-include"] if file.parent.name == "Unity" else []
    command = [os.environ["AMAXIS_CLANG_TIDY"], "--quiet", *exempt, str(file), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    flags = host_flags(Path(sys.argv[1]))
    joined = joined_sources(list(flags))
    named = (Path(name).resolve() for name in sys.argv[2:])
    files = list(dict.fromkeys(joined.get(file, file) for file in named))
    left_out = [os.path.relpath(file) for file in files if file not in flags]
    if left_out:
        print("clang-tidy: not part of this build, so not checked:", *left_out, flush=True)

    headers = subprocess.check_output(["c++", "-print-file-name=include"], text=True).strip()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        runs = [
            pool.submit(tidy, file, clang_flags(flags[file], headers))
            for file in files
            if file in flags
        ]
    return 0 if all(run.result() for run in runs) else 1


if __name__ == "__main__":
    sys.exit(main())
