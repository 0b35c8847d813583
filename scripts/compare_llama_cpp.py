#!/usr/bin/env python3
"""Race the CPU device against llama.cpp on the same weights and threads, and print the ratios.

    make_model.py MODEL_DIR
    compare_llama_cpp.py LLAMA_CPP_DIR --model MODEL_DIR

The two run in turn, a run that other programs disturbed is repeated, and each side's best counts. llama.cpp gets
flash attention where that is faster. Build its llama-bench, llama-batched-bench and llama-quantize for this CPU
(GGML_NATIVE=ON).
"""

import argparse
import json
import os
import re
import sys
from dataclasses import asdict
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors.numpy import load_file

from bench.contestants import Contestants, Model, RaceError, run
from bench.gguf_file import write_gguf
from bench.report import Machine, Result, chart, table
from bench.rows import ROWS, SMOLLM2, Row, bytes_per_token

REPOSITORY = Path(__file__).resolve().parent.parent


def build(*target: str) -> Path:
    """Builds one program of this repository in release mode."""
    manifest = REPOSITORY / "Cargo.toml"
    messages = run("cargo", "build", "--release", "--manifest-path", manifest, "--message-format=json", *target)
    return Path([path for line in messages.splitlines() if (path := json.loads(line).get("executable"))][-1])


def measure_machine(kernel_bench: Path, threads: int) -> Machine:
    header = run(kernel_bench, threads, "no kernel has this name")
    found = re.search(r"threads, (.+): memory ([\d.]+) GB/s(?:, FMA peak (\d+))?", header)
    if not found:
        raise RaceError(f"{kernel_bench} printed no bandwidth: {header!r}")
    return Machine(threads, found[1], float(found[2]), float(found[3]) if found[3] else None)


def find_model(name: str, args: argparse.Namespace) -> Model:
    if name == "moe":
        if not args.model or not (args.model / "model.gguf").is_file():
            raise RaceError("these rows need --model DIR, a folder that scripts/make_model.py has written")
        return Model(args.model, args.model / "model.gguf")
    folder = args.smollm2 or Path(snapshot_download(SMOLLM2, allow_patterns=["config.json", "model.safetensors"]))
    if not args.smollm2_gguf.is_file():
        config = json.loads((folder / "config.json").read_text())
        write_gguf(config, load_file(folder / "model.safetensors"), args.smollm2_gguf)
    return Model(folder, args.smollm2_gguf)


def race(row: Row, model: Model, contestants: Contestants, kernel_bench: Path, runs: int) -> Result:
    ours, theirs, machines = [], [], []
    for number in range(1, runs + 1):
        machines.append(measure_machine(kernel_bench, contestants.threads))
        ours.append(contestants.ours(row, model))
        theirs.append(contestants.theirs(row, model))
        print(f"{row.title}, run {number}: {ours[-1]:.1f} against {theirs[-1]:.1f} tokens/s", file=sys.stderr)
    read = bytes_per_token(row, json.loads((model.folder / "config.json").read_text()))
    return Result(ours, theirs, read, max(machines, key=lambda machine: machine.gigabytes_per_second))


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's build folder, or the folder of its programs")
    parser.add_argument("--model", type=Path, help="the folder that make_model.py wrote")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="default: all")
    parser.add_argument("--threads", type=positive, default=os.cpu_count())
    parser.add_argument("--runs", type=positive, default=3, help="of each side, in turn (default: 3)")
    parser.add_argument("--smollm2", type=Path, help=f"a copy of {SMOLLM2} (default: download it)")
    gguf = REPOSITORY / "target" / "smollm2-bf16.gguf"
    parser.add_argument("--smollm2-gguf", type=Path, default=gguf, help="its bf16 GGUF, which is written if missing")
    parser.add_argument("--ascend-llm", type=Path, help="the command (default: build it)")
    parser.add_argument("--kernel-bench", type=Path, help="acl-cpu's example of that name (default: build it)")
    parser.add_argument("--results", type=Path, help="a JSON file to save the rows in; its other rows are kept")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the ratios in")
    return parser.parse_args()


def compare(args: argparse.Namespace) -> None:
    llama_cpp = args.llama_cpp / "bin" if (args.llama_cpp / "bin").is_dir() else args.llama_cpp
    if not (llama_cpp / "llama-bench").is_file():
        raise RaceError(f"{llama_cpp} has no llama-bench; give the folder that llama.cpp was built in")
    models = {name: find_model(name, args) for name in {ROWS[row].model for row in args.rows}}
    ascend_llm = args.ascend_llm or build("--bin", "ascend-llm")
    kernel_bench = args.kernel_bench or build("-p", "ascend-acl-cpu", "--example", "kernel_bench")
    contestants = Contestants(ascend_llm.resolve(), llama_cpp.resolve(), args.threads)

    saved = json.loads(args.results.read_text()) if args.results and args.results.exists() else {}
    results = {name: Result(**{**row, "machine": Machine(**row["machine"])}) for name, row in saved.items()}
    for name in args.rows:
        results[name] = race(ROWS[name], models[ROWS[name].model], contestants, kernel_bench.resolve(), args.runs)
        if args.results:
            args.results.write_text(json.dumps({key: asdict(result) for key, result in results.items()}, indent=1))
    rows = [(row, results[name]) for name, row in ROWS.items() if name in results]
    print(table(rows))
    if args.chart:
        args.chart.write_text(chart(rows))


if __name__ == "__main__":
    try:
        compare(parse_arguments())
    except (RaceError, OSError) as error:
        sys.exit(f"error: {error}")
