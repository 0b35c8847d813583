#!/usr/bin/env python3
"""Record transformers' results for a DeepSeek-V3 model that tests/suite/deepseek.rs can write without Python.

    make_seeded_deepseek.py OUT_DIR

No weight is stored: both sides compute them from one integer formula, and the list of tensors in `model.json`.
"""

import argparse
import json
import math
import shutil
import tempfile
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

from golden.dump import make_dump
from make_random_models import DEEPSEEK_YARN, Recipe, check_sensitivity, deepseek, distribution, save
from make_reference import SHORT_LENGTHS, random_prompts, write_reference

FORMAT_VERSION = 1
# A prompt of over 16 tokens is gathered and projected up, and the decode steps attend in latent space.
GOLDEN_PROMPT_TOKENS, GOLDEN_DECODE_STEPS, GOLDEN_LAYER = 17, 2, 1


def formula(name: str, shape: torch.Size) -> tuple[int, float, float]:
    """The seed, mean and step of a tensor. The last two are exact in bf16, so that no side's f32 arithmetic rounds."""
    mean, spread = distribution(name, shape)
    mean, step = torch.tensor([mean, spread * math.sqrt(12) / 256]).bfloat16().tolist()
    return zlib.crc32(name.encode()), mean, step


def seeded_tensor(name: str, shape: torch.Size) -> torch.Tensor:
    """Uniform over 256 steps around the mean."""
    (seed, mean, step), low_bits = formula(name, shape), 0xFFFFFFFF
    x = (torch.arange(shape.numel()) + seed) & low_bits
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & low_bits
    return (mean + step * ((x >> 24) - 127.5)).view(shape)


RECIPE = Recipe(
    deepseek(2, hidden_size=64, intermediate_size=128, vocab_size=128, q_lora_rank=64, rope_parameters=DEEPSEEK_YARN),
    transformers_4_config=True,
    fused_experts=True,
    draw=seeded_tensor,
)


def describe(folder: Path) -> dict[str, object]:
    tensors = [
        {"name": name, "shape": list(tensor.shape), "f32": tensor.dtype == torch.float32}
        | dict(zip(("seed", "mean", "step"), formula(name, tensor.shape), strict=True))
        for name, tensor in load_file(folder / "model.safetensors").items()
    ]
    return {"version": FORMAT_VERSION, "config": json.loads((folder / "config.json").read_text()), "tensors": tensors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out, vocab_size = parser.parse_args().out, RECIPE.config["vocab_size"]
    transformers.logging.disable_progress_bar()
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save(RECIPE, folder)
        write_reference(scratch, random_prompts(vocab_size, SHORT_LENGTHS), folder / "reference.json")
        print(check_sensitivity(RECIPE, folder))
        shutil.copy(folder / "reference.json", out)
        [prompt] = random_prompts(vocab_size, [GOLDEN_PROMPT_TOKENS])
        make_dump(folder, prompt, GOLDEN_DECODE_STEPS, [GOLDEN_LAYER]).write(out / "golden.safetensors")
        (out / "model.json").write_text(json.dumps(describe(folder), separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
