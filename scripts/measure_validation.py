#!/usr/bin/env python3
"""Measure how often `ascend-llm validate` fails a sound device, and the smallest fault that it finds.

    measure_validation.py dump MODEL FOLDER
    measure_validation.py alarms MODEL FOLDER ASCEND_LLM_COMMAND --ranks 1 3
    measure_validation.py faults MODEL FOLDER ASCEND_LLM_COMMAND

`dump` writes a golden dump of each of 30 prompts into FOLDER, and the others read those. `dump` and `alarms` keep what
FOLDER already holds, so they can be interrupted; delete its .json files to validate again. `alarms` exits with 1 if a
run fails.
"""

import argparse
import json
import math
import mmap
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

PROMPTS = [
    "Well, is it raining again?",
    "a",
    "3.14159265",
    "今天天气怎么样？",
    "def add(a, b):\n    return a + b",
    "The capital of France is",
    "Hi",
    "12 + 35 = 47",
    "长城",
    "SELECT name FROM users WHERE id = 7;",
    "Once upon a time, in a village by the sea,",
    "?",
    "0000000000",
    "请写一首诗。",
    "for (int i = 0; i < n; i++) {",
    "Die Würde des Menschen",
    "\n\n",
    "2024-02-29",
    "我用 Python 写代码",
    'fn main() { println!("hi"); }',
    "WHY IS THE SKY BLUE",
    " the",
    "1, 1, 2, 3, 5, 8",
    "昇腾",
    '{"id": 42, "tags": []}',
    "no no no no no no no no",
    "🙂",
    "$1,299.99",
    "一二三四五",
    "<div class='row'></div>",
]
DECODE_STEPS = 2
# How much a weight is scaled down by.
FAULT_SIZES = [0.005, 0.01, 0.02, 0.03, 0.05, 0.1]

Verdict = dict[str, Any]


def dump_paths(folder: Path) -> list[Path]:
    return [folder / f"{number:02}.safetensors" for number in range(len(PROMPTS))]


def dump(model: Path, folder: Path) -> None:
    from transformers import AutoTokenizer

    from golden.dump import Dumper
    from golden.weights import Weights

    # These models fit in memory, so each matrix is read and converted once.
    weights: Any = Weights(model)
    weights.read, weights.read_expert = cache(weights.read), cache(weights.read_expert)
    dumper, tokenizer = Dumper(model, weights), AutoTokenizer.from_pretrained(model)
    for prompt, path in zip(PROMPTS, dump_paths(folder), strict=True):
        if not path.exists():
            dumper.dump(tokenizer.encode(prompt), DECODE_STEPS).write(path)
            print(path, flush=True)


def validate(command: Path, model: Path, golden: Path, *flags: str) -> Verdict:
    arguments = ["validate", "--device", "cpu", "--json", "--model", str(model), "--golden", str(golden), *flags]
    done = subprocess.run([command, *arguments], capture_output=True, text=True, check=False)
    if not done.stdout:
        sys.exit(f"{golden} got no verdict: {done.stderr}")
    return dict(json.loads(done.stdout))


def largest_ratios(verdicts: list[Verdict]) -> Iterator[float]:
    """In the order of the columns that `alarms` prints."""
    taps = [tap for verdict in verdicts for tap in verdict["taps"]]
    for run in ("isolated", "accumulated"):
        for key in ("ratio", "worst_token_ratio"):
            yield max((tap[run] or {}).get(key) or 0 for tap in taps)
    conditions = [run for tap in taps for run in tap["conditions"]]
    for is_probe in (True, False):
        runs = [run for run in conditions if (run["condition"] == "expert_probe") == is_probe]
        yield max((run["worst_token_ratio"] or 0 for run in runs), default=0)


def alarms(model: Path, folder: Path, command: Path, ranks: list[int]) -> None:
    print("| Ranks | False alarms | Isolated | Its worst token | Accumulated | Its worst token | Probes | Steps |")
    total = 0
    for count in ranks:
        verdicts = []
        for golden in dump_paths(folder):
            saved = golden.with_suffix(f".tp{count}.json")
            if not saved.exists():
                saved.write_text(json.dumps(validate(command, model, golden, "--tp", str(count))))
            verdicts.append(json.loads(saved.read_text()))
        failed = [verdict for verdict in verdicts if not verdict["passed"]]
        ratios = " | ".join(f"{ratio:.2f}" for ratio in largest_ratios(verdicts))
        print(f"| {count} | {len(failed)} of {len(verdicts)} | {ratios} |", flush=True)
        for verdict in failed:
            print(f"{verdict['golden']} fails at {verdict['first_failure']}", file=sys.stderr)
        total += len(failed)
    sys.exit(total > 0)


@contextmanager
def scaled(model: Path, name: str, scale: float) -> Iterator[None]:
    """Scales the bf16 matrix `name` in its file, or the last one if it is a stack of experts."""
    import torch

    index = model / "model.safetensors.index.json"
    path = model / (json.loads(index.read_text())["weight_map"][name] if index.exists() else "model.safetensors")
    with path.open("rb+") as file, mmap.mmap(file.fileno(), 0) as data:
        header_end = 8 + int.from_bytes(data[:8], "little")
        entry = json.loads(data[8:header_end])[name]
        end = header_end + entry["data_offsets"][1]
        matrix = slice(end - 2 * math.prod(entry["shape"][-2:]), end)
        sound = data[matrix]
        values = torch.frombuffer(bytearray(sound), dtype=torch.bfloat16)
        data[matrix] = (values.float() * scale).bfloat16().view(torch.uint8).numpy().tobytes()
        yield
        data[matrix] = sound


def faults(model: Path, folder: Path, command: Path, ranks: list[int]) -> None:
    """Scales a matrix of the middle layer ever more, until every prompt's dump finds that."""
    config = json.loads((model / "config.json").read_text())
    layer = config["num_hidden_layers"] // 2
    down_proj = "block_sparse_moe.output_linear" if config["model_type"] == "granitemoe" else "mlp.down_proj"
    print("| Scaled matrix | Ranks | The smallest change that every prompt finds |")
    with tempfile.TemporaryDirectory() as scratch:
        faulty = Path(shutil.copytree(model, Path(scratch) / "model"))

        def is_found(module: str, count: int, size: float) -> bool:
            flags = ["--layers", str(layer), "--tp", str(count)]
            with scaled(faulty, f"model.layers.{layer}.{module}.weight", 1 - size):
                return not any(validate(command, faulty, golden, *flags)["passed"] for golden in dump_paths(folder))

        for module, count in product(["self_attn.o_proj", down_proj], ranks):
            found = next((f"{size:.1%}" for size in FAULT_SIZES if is_found(module, count, size)), "none")
            print(f"| {module} | {count} | {found} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    actions = parser.add_subparsers(required=True)
    for action in (dump, alarms, faults):
        added = actions.add_parser(action.__name__)
        added.set_defaults(action=action)
        added.add_argument("model", help="a checkpoint folder or a Hugging Face hub id")
        added.add_argument("folder", type=Path)
        if action is not dump:
            added.add_argument("command", type=Path)
            added.add_argument("--ranks", type=int, nargs="+", default=[1])
    arguments = vars(parser.parse_args())
    action, model = arguments.pop("action"), arguments.pop("model")
    patterns = ["*.json", "merges.txt", "model*.safetensors"]
    action(Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=patterns)), **arguments)


if __name__ == "__main__":
    main()
