#!/usr/bin/env python3
"""Measure what a draft head yields, and what a useless one costs.

    measure_speculation.py yield ASCEND_LLM_COMMAND MODEL HEAD REQUESTS.jsonl
    measure_speculation.py cost ASCEND_LLM_COMMAND MODEL

`yield` prints the tokens a step of greedy requests, which run one at a time with drafts of three. `cost` writes a head
with random weights and the proportions of the published ones, and prints the decode speed with it over that without.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any


def objects(*command: object) -> list[Any]:
    output = subprocess.run([*map(str, command)], stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.split("\n") if line]


def measure_yield(command: Path, model: str, head: str, requests: Path) -> None:
    flags = ("--draft-model", head, "--speculate", 3, "--deterministic", "--max-batch", 1, "--temperature", 0)
    answers = objects(command, "generate", "--model", model, "--input", requests, *flags)
    tokens = sum(len(answer["token_ids"]) for answer in answers)
    # A right guess saves a step unless it ends its request, which is taken to be so for every request.
    steps = tokens - sum(max(answer["accepted_tokens"] - 1, 0) for answer in answers)
    print(f"{tokens} tokens in at most {steps} steps, prompts included: at least {tokens / steps:.2f} tokens a step")


def write_random_head(model: str, out: Path) -> None:
    # Imported late, since `yield` needs no torch.
    import torch

    from golden.model import locate, read_config
    from heads.eagle3 import Eagle3, Eagle3Config
    from heads.training import HEAD_DIM, describe, save_head

    target = read_config(locate(model, ["*.json"]))
    config = describe(target, max(target.hidden_size // HEAD_DIM, 1))
    config["intermediate_size"] = 6 * target.hidden_size
    torch.manual_seed(0)
    save_head(Eagle3(Eagle3Config.parse(config, target.num_hidden_layers)), config, out)


def measure_cost(command: Path, model: str, new_tokens: int, rounds: int) -> None:
    def speed(*flags: object) -> float:
        lengths = ("--prompt-tokens", 64, "--new-tokens", new_tokens)
        return float(
            objects(command, "bench", "--model", model, "--json", *lengths, *flags)[0]["decode_tokens_per_second"]
        )

    with tempfile.TemporaryDirectory() as head:
        write_random_head(model, Path(head))
        ratios = [speed("--draft-model", head) / speed() for _ in range(rounds)]
    each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
    print(f"with a random head, decoding runs at {statistics.median(ratios):.2f} of its speed (the median of {each})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    of_yield, of_cost = commands.add_parser("yield"), commands.add_parser("cost")
    for command, measure in ((of_yield, measure_yield), (of_cost, measure_cost)):
        command.add_argument("command", type=Path)
        command.add_argument("model")
        command.set_defaults(measure=measure)
    of_yield.add_argument("head")
    of_yield.add_argument("requests", type=Path)
    of_cost.add_argument("--new-tokens", type=int, default=512)
    of_cost.add_argument("--rounds", type=int, default=5)
    arguments = vars(parser.parse_args())
    arguments.pop("measure")(**arguments)


if __name__ == "__main__":
    main()
