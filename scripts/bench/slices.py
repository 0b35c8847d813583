"""Slices of large models with random weights.

Every matrix has its real shape. A slice keeps the same share of the layers and of the vocabulary, so a decode
step's mix of work is the real model's.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from bench.gguf_file import Weights

Config = dict[str, Any]

HIDDEN = 2048


class Noise:
    """Hands out bf16 matrices cut at random offsets from one pool, which is far faster than drawing each."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.pool = self.rng.standard_normal(1 << 26, dtype=np.float32)

    def matrix(self, rows: int, cols: int, std: float = 0.02) -> np.ndarray:
        start = self.rng.integers(len(self.pool) - rows * cols)
        return (self.pool[start : start + rows * cols] * std).astype(ml_dtypes.bfloat16).reshape(rows, cols)

    def output(self, cols: int) -> np.ndarray:
        """Small output projections keep tokens distinct, so routing spreads over all experts."""
        return self.matrix(HIDDEN, cols, 0.005)


def filled(width: int, value: float) -> np.ndarray:
    return np.full(width, value, ml_dtypes.bfloat16)


def attention(noise: Noise, config: Config, unit_norm: float) -> Weights:
    dim = config["head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    return {
        "self_attn.q_norm.weight": filled(dim, unit_norm),
        "self_attn.k_norm.weight": filled(dim, unit_norm),
        "self_attn.q_proj.weight": noise.matrix(queries * (2 if config.get("attn_output_gate") else 1), HIDDEN),
        "self_attn.k_proj.weight": noise.matrix(keys, HIDDEN),
        "self_attn.v_proj.weight": noise.matrix(keys, HIDDEN),
        "self_attn.o_proj.weight": noise.output(queries),
    }


def delta_net(noise: Noise, config: Config) -> Weights:
    heads, taps = config["linear_num_value_heads"], config["linear_conv_kernel_dim"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    return {
        "linear_attn.in_proj_qkv.weight": noise.matrix(channels, HIDDEN),
        "linear_attn.in_proj_z.weight": noise.matrix(values, HIDDEN),
        "linear_attn.in_proj_b.weight": noise.matrix(heads, HIDDEN),
        "linear_attn.in_proj_a.weight": noise.matrix(heads, HIDDEN),
        "linear_attn.conv1d.weight": noise.matrix(channels, taps, 0.5).reshape(channels, 1, taps),
        "linear_attn.A_log": filled(heads, -2),
        "linear_attn.dt_bias": filled(heads, 0),
        "linear_attn.norm.weight": filled(config["linear_value_head_dim"], 1),
        "linear_attn.out_proj.weight": noise.output(values),
    }


def mlp(noise: Noise, path: str, width: int) -> Weights:
    return {
        f"{path}.gate_proj.weight": noise.matrix(width, HIDDEN),
        f"{path}.up_proj.weight": noise.matrix(width, HIDDEN),
        f"{path}.down_proj.weight": noise.matrix(HIDDEN, width),
    }


def experts(noise: Noise, config: Config) -> Weights:
    weights = {"mlp.gate.weight": noise.matrix(config["num_experts"], HIDDEN)}
    for expert in range(config["num_experts"]):
        weights |= mlp(noise, f"mlp.experts.{expert}", config["moe_intermediate_size"])
    if width := config.get("shared_expert_intermediate_size"):
        weights |= mlp(noise, "mlp.shared_expert", width) | {"mlp.shared_expert_gate.weight": noise.matrix(1, HIDDEN)}
    return weights


@dataclass(frozen=True)
class Slice:
    config: Config
    # The stored weight of a norm that scales nothing.
    unit_norm: float

    def shards(self) -> Iterator[Weights]:
        """One for each layer, and one for the rest."""
        noise, config = Noise(), self.config
        for layer, kind in enumerate(config.get("layer_types", ["full_attention"] * config["num_hidden_layers"])):
            norms = {f"{place}_layernorm.weight": self.norm() for place in ("input", "post_attention")}
            mixer = attention(noise, config, self.unit_norm) if kind == "full_attention" else delta_net(noise, config)
            weights = norms | mixer | experts(noise, config)
            yield {f"model.layers.{layer}.{name}": tensor for name, tensor in weights.items()}
        yield {
            "model.embed_tokens.weight": noise.matrix(config["vocab_size"], HIDDEN, 1.0),
            "model.norm.weight": self.norm(),
            "lm_head.weight": noise.matrix(config["vocab_size"], HIDDEN, 0.05),
        }

    def norm(self) -> np.ndarray:
        return filled(HIDDEN, self.unit_norm)

    def write(self, out: Path, convert: Callable[[Weights], Weights] = lambda shard: shard) -> None:
        """A Hugging Face checkpoint without a tokenizer. Its config comes last, and so marks it as whole."""
        out.mkdir(parents=True, exist_ok=True)
        (out / "config.json").unlink(missing_ok=True)
        weight_map, size = {}, 0
        for number, shard in enumerate(map(convert, self.shards()), 1):
            name = f"model-{number:05}-of-{self.config['num_hidden_layers'] + 1:05}.safetensors"
            save_file(shard, out / name, metadata={"format": "pt"})
            weight_map.update(dict.fromkeys(shard, name))
            size += sum(tensor.nbytes for tensor in shard.values())
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (out / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
        (out / "config.json").write_text(json.dumps(self.config, indent=1))


COMMON = {
    "torch_dtype": "bfloat16",
    "attention_bias": False,
    "hidden_act": "silu",
    "hidden_size": HIDDEN,
    "max_position_embeddings": 40960,
    "mlp_only_layers": [],
    "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}


def qwen3(layers: int = 4) -> Slice:
    """With 4 layers, a twelfth of Qwen3-30B-A3B."""
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "decoder_sparse_step": 1,
        "head_dim": 128,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_experts": 128,
        "num_hidden_layers": layers,
        "num_key_value_heads": 4,
        "rope_scaling": None,
        "rope_theta": 1e6,
        "vocab_size": 12672,
    }
    return Slice(config | COMMON, unit_norm=1)


def qwen3_5() -> Slice:
    """A tenth of Qwen3.5-35B-A3B's text model."""
    config = {
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "model_type": "qwen3_5_moe_text",
        "attn_output_gate": True,
        "head_dim": 256,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "moe_intermediate_size": 512,
        "num_attention_heads": 16,
        "num_experts": 256,
        "num_hidden_layers": 4,
        "num_key_value_heads": 2,
        "rope_parameters": {
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e7,
            "rope_type": "default",
        },
        "shared_expert_intermediate_size": 512,
        "vocab_size": 24832,
    }
    return Slice(config | COMMON, unit_norm=0)
