#!/usr/bin/env python3
"""Times amaxis and its peers in turn on the same work, and prints the ratios beside their targets.

Peers from PyTorch, transformers, torchao and fla are timed if those can be imported. A missed
target is reported, but is not an error; a benchmark of amaxis that fails or hangs is one.
"""

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from comparisons import COMPARISONS, Comparison, Run

HERE = Path(__file__).resolve().parent

# Stops glibc from returning PyTorch's temporaries to the system, which is most of a cast's time.
MALLOC_TUNING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
OPTIONAL_PACKAGES = {"fla", "torchao", "transformers"}  # a word in the name of a peer that needs it

# One line of `amaxis bench --json`.
Record = dict[str, Any]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="benchmarks, or patterns like 'kda*' (default: all)"
    )
    parser.add_argument("--amaxis", type=Path, default=HERE.parent / "build/bin/amaxis")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument(
        "--cuda-kernels", choices=["mma", "hopper"], help="one family (default: both on 9.0)"
    )
    parser.add_argument("--hopper-limit", type=float, help="seconds for a turn of Hopper kernels")
    parser.add_argument("--torch-device", help="another device for the peers, for a rehearsal")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that all runs")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.threads < 1:
        parser.error("--rounds and --threads must be 1 or more")
    if not arguments.amaxis.is_file():
        parser.error(f"{arguments.amaxis} is missing: build it with scripts/test.sh")
    best = output_of([arguments.amaxis.resolve(), "devices"]).partition("\n")[0]
    if not best:
        parser.error(f"{arguments.amaxis} lists no device")
    if arguments.device == "auto":
        arguments.device = best.partition(" ")[0]
    if arguments.cuda_kernels is None and "compute capability 9.0" not in best:
        arguments.cuda_kernels = "mma"
    return arguments


def output_of(
    command: Sequence[object],
    text: str = "",
    env: dict[str, str] | None = None,
    limit: float | None = None,
) -> str:
    """What the command printed before it ended, failed or ran out of time."""
    words = [str(word) for word in command]
    try:
        return subprocess.check_output(words, input=text.encode(), env=env, timeout=limit).decode()
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        print(f"peers.py: error: {error}", file=sys.stderr)
        return (error.stdout or b"").decode()


def is_installed(peer: str | Run) -> bool:
    if isinstance(peer, Run):
        return True
    packages = {"torch"} | (OPTIONAL_PACKAGES & set(re.findall(r"\w+", peer)))
    return all(importlib.util.find_spec(package) for package in packages)


def choose_comparisons(device: str, patterns: list[str], family: str | None) -> list[Comparison]:
    known = sorted({row.ours.benchmark for row in COMPARISONS[device]})
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in known):
            sys.exit(f"peers.py: error: expected one of {', '.join(known)}, got '{pattern}'")
    rows = [
        row
        for row in COMPARISONS[device]
        if any(fnmatchcase(row.ours.benchmark, pattern) for pattern in patterns or known)
        and family in (None, "hopper" if row.ours.hopper else "mma")
    ]
    if not rows:
        sys.exit(f"peers.py: error: none of these benchmarks has {family} kernels")
    return rows


def time_amaxis(arguments: argparse.Namespace, runs: list[Run]) -> dict[Run, Record]:
    """Each family has a process of its own, so that a Hopper kernel's fault loses no other time."""
    records = {}
    for hopper in sorted({run.hopper for run in runs}):
        command = [arguments.amaxis.resolve(), "bench", "--json", "--device", arguments.device]
        command += ["--threads", arguments.threads, *(["--small"] if arguments.small else [])]
        if arguments.device == "cuda":
            command += ["--cuda-kernels", "hopper" if hopper else "mma"]
        command += [run.benchmark for run in runs if run.hopper == hopper]
        output = output_of(command, limit=arguments.hopper_limit if hopper else None)
        for record in map(json.loads, output.splitlines()):
            records[Run(record["name"], hopper)] = record
    return records


def time_torch(
    arguments: argparse.Namespace, jobs: dict[Comparison, Record], settings: dict[str, str]
) -> dict[Comparison, float]:
    """Milliseconds, from a fresh process: glibc reads its settings only at the start."""
    if not jobs:
        return {}
    request = {
        "device": arguments.torch_device or arguments.device,
        "threads": arguments.threads,
        "small": arguments.small,
        "jobs": list(jobs.values()),
    }
    env = {key: value for key, value in os.environ.items() if key not in MALLOC_TUNING} | settings
    output = output_of([sys.executable, HERE / "torch_peers.py"], json.dumps(request), env)
    last_line = output.rstrip().rpartition("\n")[2]
    if not last_line.startswith("["):
        sys.exit("peers.py: error: PyTorch gave no times")
    return {row: ms for row, ms in zip(jobs, json.loads(last_line), strict=True) if ms is not None}


def time_rounds(
    arguments: argparse.Namespace, rows: list[Comparison]
) -> dict[Comparison, tuple[float | None, float | None]]:
    """The median milliseconds of amaxis and of the peer in each row, for those that ran."""
    sides = (side for row in rows for side in (row.ours, row.peer))
    runs = list(dict.fromkeys(side for side in sides if isinstance(side, Run)))
    variants = [{}, MALLOC_TUNING] if arguments.device == "cpu" else [{}]
    ours: dict[Run, list[float]] = defaultdict(list)
    theirs: dict[tuple[Comparison, int], list[float]] = defaultdict(list)
    for _ in range(arguments.rounds):
        records = time_amaxis(arguments, runs)
        runs = list(records)  # what failed once is not waited for again
        for run, record in records.items():
            ours[run].append(record["median_ms"])
        jobs = {
            row: records[row.ours] | {"peer": row.peer}
            for row in rows
            if isinstance(row.peer, str) and row.ours in records and is_installed(row.peer)
        }
        for variant, settings in enumerate(variants):
            for row, ms in time_torch(arguments, jobs, settings).items():
                theirs[row, variant].append(ms)

    def our_ms(run: Run) -> float | None:
        return statistics.median(ours[run]) if run in runs else None

    def peer_ms(row: Comparison) -> float | None:
        if isinstance(row.peer, Run):
            return our_ms(row.peer)
        medians = (statistics.median(times) for key, times in theirs.items() if key[0] == row)
        return min(medians, default=None)

    return {row: (our_ms(row.ours), peer_ms(row)) for row in rows}


def has_failed(row: Comparison, ours: float | None, theirs: float | None) -> bool:
    return ours is None or (theirs is None and isinstance(row.peer, Run))


def format_row(row: Comparison, ours: float | None, theirs: float | None, small: bool) -> str:
    peer = f"amaxis {row.peer}" if isinstance(row.peer, Run) else row.peer
    start = f"{row.ours!s:<32}{'' if ours is None else f'{ours:.3f}':>10}  {peer:<41}"
    if has_failed(row, ours, theirs):
        return f"{start}{'amaxis failed':>19}"
    if ours is None or theirs is None:
        return f"{start}{'did not run' if is_installed(row.peer) else 'not installed':>19}"
    line = f"{start}{theirs:>10.3f}{theirs / ours:>8.2f}x"
    if row.target is None:
        return line
    verdict = "met" if theirs / ours >= row.target else "missed"
    return f"{line}{row.target:>7.2f}x  {'(not at this size)' if small else verdict}"


def main() -> int:
    arguments = parse_arguments()
    rows = choose_comparisons(arguments.device, arguments.names, arguments.cuda_kernels)
    times = time_rounds(arguments, rows)
    print(f"{'benchmark':<32}{'amaxis ms':>10}  {'peer':<41}{'peer ms':>10}{'ratio':>9}  target")
    for row in rows:
        print(format_row(row, *times[row], arguments.small))
    return 1 if any(has_failed(row, *times[row]) for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
