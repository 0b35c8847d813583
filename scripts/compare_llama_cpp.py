#!/usr/bin/env python3
"""Race the CPU device against llama.cpp on the same weights and threads, and print the ratios.

    make_model.py MODEL_DIR
    compare_llama_cpp.py LLAMA_CPP_DIR --model MODEL_DIR

The two run in turn, a run that other programs disturbed is repeated, and the median of the runs' ratios counts.
llama.cpp gets flash attention where that is faster. Build its llama-bench, llama-batched-bench and llama-quantize for
this CPU (GGML_NATIVE=ON). To race on AVX2 where there is AVX-512, build them for AVX2 and set ACL_CPU_SIMD=avx2.

Other models are downloaded or written into MODEL_DIR when a row first needs them. With all rows it grows to 35 GB.
"""

import argparse
import json
import os
import re
import sys
from dataclasses import asdict
from pathlib import Path

from bench.contestants import Contestants, RaceError, run
from bench.models import Model, find_model
from bench.report import Result, Run, chart, table
from bench.rows import ROWS, Row
from bench.traffic import bytes_per_token

REPOSITORY = Path(__file__).resolve().parent.parent


def build(*target: str) -> Path:
    """Builds one program of this repository in release mode."""
    manifest = REPOSITORY / "Cargo.toml"
    messages = run("cargo", "build", "--release", "--manifest-path", manifest, "--message-format=json", *target)
    return Path([path for line in messages.splitlines() if (path := json.loads(line).get("executable"))][-1])


def measure_machine(kernel_bench: Path, threads: int) -> tuple[str, float]:
    """The instruction set that the CPU device takes, and the memory's bandwidth in GB/s."""
    header = run(kernel_bench, threads, "limits")
    found = re.search(r"threads, (.+): memory ([\d.]+) GB/s", header)
    if not found:
        raise RaceError(f"{kernel_bench} printed no bandwidth: {header!r}")
    return found[1], float(found[2])


def race(row: Row, model: Model, contestants: Contestants, kernel_bench: Path, count: int) -> Result:
    runs, threads, checkpoint = [], contestants.threads, contestants.checkpoint(row, model)
    for number in range(1, count + 1):
        theirs = contestants.theirs(row, model)
        instruction_set, before = measure_machine(kernel_bench, threads)
        ours = contestants.ours(row, model)
        runs.append(Run(ours, theirs, max(before, measure_machine(kernel_bench, threads)[1])))
        print(f"{row.title}, run {number}: {ours:.1f} against {max(theirs.values()):.1f} tokens/s", file=sys.stderr)
    return Result(runs, bytes_per_token(row, checkpoint), threads, instruction_set)


def read_results(path: Path) -> dict[str, Result]:
    try:
        saved = json.loads(path.read_text())
        return {name: Result(**row | {"runs": [Run(**run) for run in row["runs"]]}) for name, row in saved.items()}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise RaceError(f"{path} holds no results of this script ({error}); give another file") from error


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's build folder, or the folder of its programs")
    parser.add_argument("--model", type=Path, required=True, help="the folder that make_model.py wrote")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    parser.add_argument("--threads", type=positive, default=os.cpu_count())
    parser.add_argument("--runs", type=positive, default=5, help="of each side, in turn (default: 5)")
    parser.add_argument("--ascend-llm", type=Path, help="the command (default: build it)")
    parser.add_argument("--kernel-bench", type=Path, help="acl-cpu's example of that name (default: build it)")
    parser.add_argument("--results", type=Path, help="a JSON file to save the rows in; its other rows are kept")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    return parser.parse_args()


def compare(args: argparse.Namespace) -> None:
    llama_cpp = args.llama_cpp / "bin" if (args.llama_cpp / "bin").is_dir() else args.llama_cpp
    for program in ("llama-bench", "llama-batched-bench", "llama-quantize"):
        if not (llama_cpp / program).is_file():
            raise RaceError(f"{llama_cpp} has no {program}; build it, and give the folder that llama.cpp was built in")
    if not (args.model / "config.json").is_file():
        raise RaceError(f"{args.model} has no config.json; give a folder that scripts/make_model.py has written")
    ascend_llm = args.ascend_llm or build("--bin", "ascend-llm")
    kernel_bench = args.kernel_bench or build("-p", "ascend-acl-cpu", "--example", "kernel_bench")
    contestants = Contestants(ascend_llm.resolve(), llama_cpp.resolve(), args.threads)

    results = read_results(args.results) if args.results and args.results.exists() else {}
    setup = (args.threads, measure_machine(kernel_bench.resolve(), args.threads)[0])
    if any((result.threads, result.instruction_set) != setup for result in results.values()):
        raise RaceError(f"{args.results} has rows of other threads or another instruction set; give another file")
    for name in args.rows:
        model = find_model(ROWS[name].model, args.model)
        results[name] = race(ROWS[name], model, contestants, kernel_bench.resolve(), args.runs)
        if args.results:
            partial = args.results.with_suffix(".partial")
            partial.write_text(json.dumps({key: asdict(result) for key, result in results.items()}, indent=1))
            partial.replace(args.results)
    rows = [(row, results[name]) for name, row in ROWS.items() if name in results]
    print(table(rows))
    if args.chart:
        args.chart.write_text(chart(rows))


if __name__ == "__main__":
    try:
        compare(parse_arguments())
    except (RaceError, OSError) as error:
        sys.exit(f"error: {error}")
