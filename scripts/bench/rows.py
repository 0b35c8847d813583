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
    # What --quantize is given.
    quantize: str | None = None


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama.cpp's counterpart of each of our types.
GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
# With int4's scales. The few of int8 are left out.
BYTES_PER_WEIGHT = {None: 2, "int8": 1, "int4": 0.5 + 2 / 32}


ROWS = {
    "decode": Row("decode, batch 1", "moe", 1.1, prompt_tokens=16, decode_steps=128, bandwidth_target=0.9),
    "prefill": Row("prefill, 512 tokens", "moe", 1.5, prompt_tokens=512),
    "batch": Row("decode, batch 32", "moe", 1.5, prompt_tokens=16, decode_steps=16, batch=32),
    "long": Row("decode at 4,096 tokens", "moe", 1.25, prompt_tokens=4096, decode_steps=64),
    "int8": Row("decode, int8 and Q8_0", "moe", 1.0, prompt_tokens=16, decode_steps=128, quantize="int8"),
    "int4": Row("decode, int4 and Q4_0", "moe", 1.0, prompt_tokens=16, decode_steps=128, quantize="int4"),
    "smollm2-decode": Row("SmolLM2-135M, decode", "smollm2", 1.0, prompt_tokens=16, decode_steps=128),
    "smollm2-prefill": Row("SmolLM2-135M, prefill", "smollm2", 1.0, prompt_tokens=512),
}


def bytes_per_token(row: Row, config: dict[str, Any]) -> int | None:
    """The weights and cache that a decode step must read. For a batch that depends on the routing."""
    if row.batch > 1 or not row.decode_steps:
        return None
    hidden, heads, kv_heads = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    attention = 2 * (heads + kv_heads) * head_dim * hidden
    cache = 2 * kv_heads * head_dim * (row.prompt_tokens + row.decode_steps // 2)
    router = config.get("num_experts", 0) * hidden
    width = config["num_experts_per_tok"] * config["moe_intermediate_size"] if router else config["intermediate_size"]
    layer = (attention + 3 * width * hidden) * BYTES_PER_WEIGHT[row.quantize] + 2 * (router + cache)
    has_int8_head = row.quantize and not config.get("tie_word_embeddings")
    return int(config["num_hidden_layers"] * layer + config["vocab_size"] * hidden * (1 if has_int8_head else 2))
