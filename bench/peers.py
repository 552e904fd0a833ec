#!/usr/bin/env python3
"""Times amaxis and PyTorch in turn on the same work, and prints the ratios beside their targets.

Needs PyTorch. Peers from transformers, torchao and fla are timed if those can be imported. A
missed target is reported, but is not an error.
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
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent

# Stops glibc from returning PyTorch's temporaries to the system, which is most of a cast's time.
MALLOC_TUNING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}

# One line of `amaxis bench --json`.
Record = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    benchmark: str  # of `amaxis bench`
    peer: str  # in torch_peers.PEERS
    target: float | None = None  # the least ratio of the peer's time to amaxis's


OPTIONAL_PACKAGES = ["fla", "torchao", "transformers"]  # a word in the name of a peer that needs it
CASTS = ["quantize_current", "quantize_delayed"]
COMPARISONS = {
    "cpu": [
        Comparison("quantize_current", "current cast", 5),
        Comparison("quantize_delayed", "delayed cast", 7),
        Comparison("scaled_mm", "_scaled_mm", 2.5),
        Comparison("scaled_mm", "BF16 matmul", 0.9),
        Comparison("linear", "emulated FP8 linear", 1.25),
        Comparison("attention", "SDPA", 1.6),
        Comparison("paged_decode", "copy of as many bytes", 0.7),
        Comparison("paged_prefill", "SDPA", 1.3),
        Comparison("gated_delta", "transformers' chunked rule, weak gates", 4),
        Comparison("gated_delta_strong", "transformers' chunked rule, strong gates", 4),
        Comparison("kda", "transformers' chunked rule, weak gates", 2.7),
        Comparison("kda_strong", "transformers' chunked rule, strong gates", 2.7),
        Comparison("train_step", "transformers' Llama", 1.5),
    ],
    "cuda": [
        *(Comparison(cast, "copy of as many bytes", 0.9) for cast in CASTS),
        *(Comparison(f"{cast}_transposed", "copy of as many bytes", 0.9) for cast in CASTS),
        Comparison("quantize_current", "torchao cast"),
        Comparison("scaled_mm", "_scaled_mm", 1.0),
        Comparison("scaled_mm", "BF16 matmul"),
        Comparison("linear", "FP8 linear's floor", 0.95),
        Comparison("linear", "BF16 linear"),
        Comparison("linear", "torchao linear"),
        Comparison("attention_forward", "flash SDPA forward", 1.0),
        Comparison("attention", "flash SDPA", 1.0),
        Comparison("attention", "cuDNN SDPA"),
        Comparison("attention_deterministic", "flash SDPA"),
        Comparison("paged_decode", "copy of as many bytes", 0.9),
        Comparison("paged_mla_decode", "copy of as many bytes", 0.9),
        Comparison("paged_prefill", "flash SDPA"),
        Comparison("gated_delta", "fla gated delta, weak gates", 1.8),
        Comparison("gated_delta_strong", "fla gated delta, strong gates", 1.8),
        Comparison("kda", "fla KDA, weak gates", 1.5),
        Comparison("kda_strong", "fla KDA, strong gates", 1.5),
    ],
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="benchmarks (default: all that have a peer)")
    parser.add_argument("--amaxis", type=Path, default=HERE.parent / "build/bin/amaxis")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--torch-device", help="another device for the peers, for a rehearsal")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to see that all runs")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.threads < 1:
        parser.error("--rounds and --threads must be 1 or more")
    if not arguments.amaxis.is_file():
        parser.error(f"{arguments.amaxis} is missing: build it with scripts/test.sh")
    if importlib.util.find_spec("torch") is None:
        parser.error(f"{sys.executable} has no PyTorch: pip install torch")
    return arguments


def output_of(command: Sequence[object], text: str = "", env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    result = subprocess.run(words, input=text, env=env, stdout=subprocess.PIPE, text=True)
    if result.returncode != 0:
        sys.exit(f"peers.py: error: {' '.join(words)} ended with status {result.returncode}")
    return result.stdout


def choose_comparisons(device: str, names: list[str]) -> list[Comparison]:
    known = sorted({row.benchmark for row in COMPARISONS[device]})
    for name in names:
        if name not in known:
            sys.exit(f"peers.py: error: expected one of {', '.join(known)}, got '{name}'")
    absent = [package for package in OPTIONAL_PACKAGES if importlib.util.find_spec(package) is None]
    chosen = []
    for row in COMPARISONS[device]:
        if row.benchmark not in (names or known):
            continue
        if set(absent) & set(re.findall(r"\w+", row.peer)):
            print(f"left out, as it is not installed: {row.peer}", file=sys.stderr)
        else:
            chosen.append(row)
    return chosen


def time_amaxis(arguments: argparse.Namespace, rows: list[Comparison]) -> dict[str, Record]:
    command = [arguments.amaxis.resolve(), "bench", "--json", "--device", arguments.device]
    command += ["--threads", arguments.threads, *(["--small"] if arguments.small else [])]
    command += dict.fromkeys(row.benchmark for row in rows)
    records = map(json.loads, output_of(command).splitlines())
    return {record["name"]: record for record in records}


def time_peers(
    arguments: argparse.Namespace, jobs: list[Record], settings: dict[str, str]
) -> list[float | None]:
    """Each job's milliseconds, from a fresh process: glibc reads its settings only at the start."""
    request = {
        "device": arguments.torch_device or arguments.device,
        "threads": arguments.threads,
        "small": arguments.small,
        "jobs": jobs,
    }
    env = {key: value for key, value in os.environ.items() if key not in MALLOC_TUNING} | settings
    output = output_of([sys.executable, HERE / "torch_peers.py"], json.dumps(request), env)
    times: list[float | None] = json.loads(output.splitlines()[-1])
    return times


def format_row(row: Comparison, ours: float, theirs: float | None, small: bool) -> str:
    start = f"{row.benchmark:<29}{ours:>10.3f}  {row.peer:<22}"
    if theirs is None:
        return f"{start}{'did not run':>19}"
    line = f"{start}{theirs:>10.3f}{theirs / ours:>8.2f}x"
    if row.target is None:
        return line
    verdict = "met" if theirs / ours >= row.target else "missed"
    return f"{line}{row.target:>7.2f}x  {'(not at this size)' if small else verdict}"


def main() -> None:
    arguments = parse_arguments()
    if arguments.device == "auto":
        arguments.device = output_of([arguments.amaxis.resolve(), "devices"]).split()[0]
    rows = choose_comparisons(arguments.device, arguments.names)
    variants = [{}, MALLOC_TUNING] if arguments.device == "cpu" else [{}]

    ours: dict[Comparison, list[float]] = defaultdict(list)
    theirs: dict[tuple[Comparison, int], list[float]] = defaultdict(list)
    for _ in range(arguments.rounds):
        records = time_amaxis(arguments, rows)
        for row in rows:
            ours[row].append(records[row.benchmark]["median_ms"])
        jobs = [records[row.benchmark] | {"peer": row.peer} for row in rows]
        for variant, settings in enumerate(variants):
            for row, ms in zip(rows, time_peers(arguments, jobs, settings), strict=True):
                if ms is not None:
                    theirs[row, variant].append(ms)

    print(f"{'benchmark':<29}{'amaxis ms':>10}  {'peer':<22}{'peer ms':>10}{'ratio':>9}  target")
    for row in rows:
        medians = [statistics.median(times) for key, times in theirs.items() if key[0] == row]
        best = min(medians, default=None)
        print(format_row(row, statistics.median(ours[row]), best, arguments.small))


if __name__ == "__main__":
    main()
