"""The bytes that a decode step must read from memory."""

import json
import math
from pathlib import Path

from safetensors import safe_open

from bench.rows import Row

BYTES_PER_ELEMENT = {"BF16": 2, "F16": 2, "F32": 4, "I8": 1, "I32": 4, "I64": 8}
ROUTED = (".experts.", ".input_linear.", ".output_linear.")


def bytes_per_token(row: Row, folder: Path) -> int | None:
    """Weights and the KV cache. A prefill is not bound by them, and for a batch they depend on the routing."""
    if row.batch > 1 or not row.decode_steps:
        return None
    config = json.loads((folder / "config.json").read_text())
    experts = config.get("num_experts") or config.get("num_local_experts")
    total = 0.0
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as file:
            for name in file.keys():  # noqa: SIM118 (it is no mapping)
                tensor = file.get_slice(name)
                if name.endswith(".g_idx") or ("embed_tokens" in name and not config["tie_word_embeddings"]):
                    continue
                share = config["num_experts_per_tok"] / experts if any(part in name for part in ROUTED) else 1
                total += math.prod(tensor.get_shape()) * BYTES_PER_ELEMENT[tensor.get_dtype()] * share

    layers = config["layer_types"].count("full_attention") if "layer_types" in config else config["num_hidden_layers"]
    head_dim = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    keys = layers * config["num_key_value_heads"] * head_dim * (row.prompt_tokens + row.decode_steps // 2)
    return int(total + 2 * keys * BYTES_PER_ELEMENT["BF16"])
