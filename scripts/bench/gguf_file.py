"""A bf16 checkpoint as a GGUF file without a tokenizer, which is enough for llama.cpp's benchmarks."""

from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np

Weights = dict[str, np.ndarray]

ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE}


def interleave_halves(weight: np.ndarray, heads: int) -> np.ndarray:
    """Llama's RoPE pairs a head's two halves in transformers, and its neighbouring rows in llama.cpp."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def add_config(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    if "head_dim" in config:
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
    if "num_experts" in config:
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)


def stack_experts(weights: Weights, config: dict[str, Any]) -> None:
    """In place, so that the model is never held twice."""
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.mlp.experts"
        for part in ("gate_proj", "up_proj", "down_proj"):
            names = [f"{prefix}.{expert}.{part}.weight" for expert in range(config["num_experts"])]
            weights[f"{prefix}.{part}.weight"] = np.stack([weights.pop(name) for name in names])


def write_gguf(config: dict[str, Any], weights: Weights, path: Path) -> None:
    if "num_experts" in config:
        stack_experts(weights, config)

    architecture = ARCHITECTURES[config["model_type"]]
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    writer = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[architecture])
    add_config(writer, config)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, weight in weights.items():
        target = names.get_name(name, try_suffixes=(".weight",))
        assert target is not None, f"GGUF has no name for {name}"
        if architecture == gguf.MODEL_ARCH.LLAMA and name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            weight = interleave_halves(weight, heads)
        if weight.ndim == 1 or name.endswith("mlp.gate.weight"):
            writer.add_tensor(target, weight.astype(np.float32))
        else:
            bits = weight.astype(ml_dtypes.bfloat16, copy=False).view(np.uint8)
            writer.add_tensor(target, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)
