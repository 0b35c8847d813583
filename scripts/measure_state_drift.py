#!/usr/bin/env python3
"""Print how far a BF16 recurrent state takes a hybrid model from transformers over 4,000 tokens.

    measure_state_drift.py ASCEND_LLM_COMMAND

The model is a seeded random one with linear heads of 128, all of which forget at one rate. `ascend-llm score` runs the
same random ids one token a step, as decoding does, on the CPU device: under the profile `current`, whose state is F32,
and under `9.1`, whose state is BF16. A figure is the log-probabilities' mean error against transformers in f32.
"""

import argparse
import json
import math
import os
import sys
import tempfile
from pathlib import Path

import torch

from bench.contestants import RaceError, run
from fixtures.configs import hybrid
from fixtures.recipe import Recipe, hybrid_tensor, save
from fixtures.reference import load, random_prompts, score

TOKENS = 4000
WINDOWS = (slice(0, 500), slice(3000, TOKENS))
# The logarithm of a state's decay for each token, negated.
RATES = (0.1, 0.01, 0.001)
CONFIG = hybrid("qwen3_5_text", 2, 1, hidden_size=64, linear_key_head_dim=128, linear_value_head_dim=128)


def recipe(rate: float) -> Recipe:
    def draw(name: str, shape: torch.Size) -> torch.Tensor:
        # The softplus of this bias is 1, so the decay does not depend on the token.
        fixed = {"A_log": math.log(rate), "dt_bias": math.log(math.e - 1), "in_proj_a.weight": 0.0}
        value = fixed.get(name.partition(".linear_attn.")[2])
        return hybrid_tensor(name, shape) if value is None else torch.full(shape, value)

    return Recipe(CONFIG, draw=draw)


def our_logprobs(command: Path, model: Path, ids: list[int], profile: str) -> torch.Tensor:
    os.environ["ACL_CPU_PROFILE"] = profile
    flags = ["--device", "cpu", "--max-step-tokens", 1, "--prompt-ids", ",".join(map(str, ids)), "--json"]
    return torch.tensor(json.loads(run(command, "score", "--model", model, *flags))["logprobs"])


def measure(command: Path) -> None:
    [ids] = random_prompts(CONFIG["vocab_size"], [TOKENS])
    print("| g | Tokens | transformers in bf16 | F32 state | BF16 state |\n|--:|---|--:|--:|--:|")
    for rate in RATES:
        with tempfile.TemporaryDirectory() as folder:
            save(recipe(rate), Path(folder))
            exact, noisy = (score(load(folder, dtype), ids) for dtype in (torch.float32, torch.bfloat16))
            runs = [noisy, *(our_logprobs(command, Path(folder), ids, profile) for profile in ("current", "9.1"))]
        for window in WINDOWS:
            errors = " | ".join(f"{(logprobs - exact)[window].abs().mean():.4f}" for logprobs in runs)
            print(f"| {-rate} | {window.start + 1:,} to {window.stop:,} | {errors} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", type=Path, help="a build of ascend-llm")
    try:
        measure(parser.parse_args().command.resolve())
    except (RaceError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
