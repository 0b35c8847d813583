#!/usr/bin/env python3
"""Write one full-size latent attention layer, and transformers' results for it, for tests/suite/latent_attention.rs.

    make_latent_layer.py OUT_DIR

`bf16/` and `int4/` are checkpoints of one layer, 420 MB together. Each `reference.safetensors` holds `input`, the
layer's input for one sequence, and its `output`, `latents` and `rotary_keys` as `NAME.f32` and `NAME.bf16`, from
DeepseekV3Attention run in that dtype. For `int4/` it runs the dequantised weights.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from make_random_models import Config, deepseek, random_tensor
from quantised.formats import CompressedInt4, Tensors

FORMAT_VERSION = 1
PATH = "model.layers.0.self_attn."
# Past the end of the first cache block.
TOKENS = 140
ATTENTION = {"hidden_size": 6144, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
CONFIG: Config = deepseek(64, num_hidden_layers=1, vocab_size=16, intermediate_size=128) | ATTENTION
INT4 = CompressedInt4(128)


def empty_model() -> Any:  # noqa: ANN401 (its attributes depend on the architecture)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**CONFIG), attn_implementation="sdpa")


def run(weights: Tensors, x: Tensor, dtype: torch.dtype) -> Tensors:
    """Attention is causal, so one pass gives each token's results however a test divides them into steps."""
    model = empty_model().model
    layer, cache = model.layers[0].self_attn, DynamicCache(config=model.config)
    own = {name.removeprefix(PATH): weight.to(dtype) for name, weight in weights.items() if name.startswith(PATH)}
    layer.load_state_dict(own, assign=True)
    x = x.to(dtype)[None]
    angles = type(model.rotary_emb)(model.config)(x, torch.arange(TOKENS)[None])
    mask = torch.full((1, 1, TOKENS, TOKENS), -torch.inf, dtype=dtype).triu(1)
    output, _ = layer.eval()(x, angles, mask, cache=cache)
    written: Any = cache.layers[0]
    return {"output": output[0], "latents": written.keys[0, 0], "rotary_keys": written.values[0, 0]}


def write(folder: Path, stored: Tensors, weights: Tensors, options: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(stored, folder / "model.safetensors")
    config = json.loads(empty_model().config.to_json_string()) | {"dtype": "bfloat16"} | options
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    x = torch.randn(TOKENS, CONFIG["hidden_size"], generator=torch.Generator().manual_seed(0)).bfloat16().float()
    results = {
        f"{name}.{precision}": result.float().contiguous()
        for precision, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16))
        for name, result in run(weights, x, dtype).items()
    }
    save_file(results | {"input": x}, folder / "reference.safetensors", {"version": str(FORMAT_VERSION)})


def quantise(weights: Tensors) -> tuple[Tensors, Tensors]:
    """What the files hold, and the weights that it stands for."""
    stored, dequantised = dict(weights), dict(weights)
    for name in (name for name in weights if "_proj" in name):
        # A few rows at a time stay in the processor's cache.
        parts, rows = zip(*(INT4.encode(rows.float()) for rows in stored.pop(name).split(32)), strict=True)
        stored |= {
            name + suffix: torch.cat([part["weight" + suffix] for part in parts]) for suffix in ("_packed", "_scale")
        }
        stored[f"{name}_shape"], dequantised[name] = torch.tensor(weights[name].shape), torch.cat(rows)
    return stored, dequantised


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    weights = {name: random_tensor(name, weight.shape).bfloat16() for name, weight in empty_model().named_parameters()}
    write(out / "bf16", weights, weights, {})
    write(out / "int4", *quantise(weights), {"quantization_config": INT4.config()})


if __name__ == "__main__":
    main()
