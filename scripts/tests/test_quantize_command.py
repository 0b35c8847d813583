"""transformers, with the compressed-tensors library, reads what `ascend-llm quantize` writes."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import pytest
import torch
from transformers import AutoModelForCausalLM

from fixtures.configs import dense
from fixtures.random_models import RECIPES
from fixtures.recipe import Recipe, save
from fixtures.reference import random_prompts, score

COMMAND = os.environ.get("ASCEND_LLM_COMMAND", Path(__file__).parents[2] / "target/debug/ascend-llm")
MODELS = {name: RECIPES[name] for name in ("moe", "moe-fused-sparse-step", "moe-fp16-bias", "qwen3-f32-tied")} | {
    "width-that-is-not-whole-groups": Recipe(dense("llama", 2, 1, 64, intermediate_size=202))
}


def run(*words: object) -> str:
    return subprocess.run([COMMAND, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def transformers_score(folder: Path, dtype: torch.dtype, prompt: list[int]) -> torch.Tensor:
    loaded: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    model, report = loaded
    assert not any(report.values()), report
    return score(model, prompt)


@pytest.mark.parametrize("to", ["int8", "int4"])
@pytest.mark.parametrize("name", MODELS)
def test_transformers_agrees_with_our_score(name: str, to: str, tmp_path: Path) -> None:
    model, out = tmp_path / "float", tmp_path / to
    save(MODELS[name], model)
    run("quantize", "--model", model, "--to", to, "--out", out)
    [prompt] = random_prompts(MODELS[name].config["vocab_size"], [384])
    exact, bf16 = (transformers_score(out, dtype, prompt) for dtype in (torch.float32, torch.bfloat16))
    result = run("score", "--model", out, "--device", "cpu", "--prompt-ids", ",".join(map(str, prompt)), "--json")
    ours = torch.tensor(json.loads(result)["logprobs"])
    assert (ours - exact).abs().mean() <= 2 * (bf16 - exact).abs().mean()
