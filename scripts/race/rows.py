"""What is measured, and the ratio to llama.cpp that each measure aims at."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    title: str
    model: str
    target: float
    prompt_tokens: int
    # With none, the row measures the prefill.
    decode_steps: int = 0
    batch: int = 1
    # Reading memory at this share of its bandwidth meets the target too.
    bandwidth_target: float | None = None


ROWS = {
    "decode": Row("decode, batch 1", "moe", 1.1, prompt_tokens=16, decode_steps=128, bandwidth_target=0.9),
    "prefill": Row("prefill, 512 tokens", "moe", 1.5, prompt_tokens=512),
    "batch": Row("decode, batch 32", "moe", 1.5, prompt_tokens=16, decode_steps=16, batch=32),
    "long": Row("decode at 4,096 tokens", "moe", 1.25, prompt_tokens=4096, decode_steps=64),
    "smollm2-decode": Row("SmolLM2-135M, decode", "smollm2", 1.0, prompt_tokens=16, decode_steps=128),
    "smollm2-prefill": Row("SmolLM2-135M, prefill", "smollm2", 1.0, prompt_tokens=512),
}


def bytes_per_token(row: Row, config: dict[str, Any]) -> int | None:
    """The 16-bit weights and cache that a decode step must read. For a batch that depends on the routing."""
    if row.batch > 1 or not row.decode_steps:
        return None
    hidden, heads, kv_heads = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    attention = 2 * (heads + kv_heads) * head_dim * hidden
    cache = 2 * kv_heads * head_dim * (row.prompt_tokens + row.decode_steps // 2)
    if "num_experts" in config:
        mlp = (config["num_experts"] + 3 * config["num_experts_per_tok"] * config["moe_intermediate_size"]) * hidden
    else:
        mlp = 3 * config["intermediate_size"] * hidden
    return 2 * int(config["num_hidden_layers"] * (attention + cache + mlp) + config["vocab_size"] * hidden)
