"""A bf16 checkpoint as a GGUF file without a tokenizer, which is enough for llama.cpp's benchmarks."""

import json
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from gguf import MODEL_ARCH
from safetensors.numpy import load_file

Weights = dict[str, np.ndarray]

ARCHITECTURES = {
    "granitemoe": MODEL_ARCH.GRANITE_MOE,
    "llama": MODEL_ARCH.LLAMA,
    "qwen3_5_moe_text": MODEL_ARCH.QWEN35MOE,
    "qwen3_moe": MODEL_ARCH.QWEN3MOE,
}
# Matrices that llama.cpp wants in f32, as it does every vector.
IN_F32 = ("mlp.gate.weight", "router.layer.weight", "conv1d.weight")


def add_config(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    rope = config.get("rope_parameters", config)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    optional = [
        ("intermediate_size", writer.add_feed_forward_length),
        ("head_dim", writer.add_key_length),
        ("head_dim", writer.add_value_length),
        ("moe_intermediate_size", writer.add_expert_feed_forward_length),
        ("shared_expert_intermediate_size", writer.add_expert_shared_feed_forward_length),
        ("num_experts", writer.add_expert_count),
        ("num_local_experts", writer.add_expert_count),
        ("num_experts_per_tok", writer.add_expert_used_count),
        ("attention_multiplier", writer.add_attention_scale),
        ("embedding_multiplier", writer.add_embedding_scale),
        ("residual_multiplier", writer.add_residual_scale),
        ("logits_scaling", writer.add_logit_scale),
        ("linear_conv_kernel_dim", writer.add_ssm_conv_kernel),
        ("linear_key_head_dim", writer.add_ssm_state_size),
        ("linear_num_key_heads", writer.add_ssm_group_count),
        ("linear_num_value_heads", writer.add_ssm_time_step_rank),
    ]
    for key, add in optional:
        if key in config:
            add(config[key])
    if "linear_num_value_heads" in config:
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
        writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
        writer.add_rope_dimension_sections([*rope["mrope_section"], 0])


def interleave_halves(weights: Weights, config: dict[str, Any]) -> None:
    """Llama's RoPE pairs a head's two halves in transformers, and its neighbouring rows in llama.cpp."""
    for name, weight in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            weights[name] = weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def stack_experts(weights: Weights, config: dict[str, Any]) -> None:
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.mlp.experts"
        for part in ("gate_proj", "up_proj", "down_proj"):
            names = [f"{prefix}.{expert}.{part}.weight" for expert in range(config["num_experts"])]
            weights[f"{prefix}.{part}.weight"] = np.stack([weights.pop(name) for name in names])


def split_granite_experts(weights: Weights, config: dict[str, Any]) -> None:
    for layer in range(config["num_hidden_layers"]):
        halves = np.split(weights.pop(f"model.layers.{layer}.block_sparse_moe.input_linear.weight"), 2, axis=1)
        for part, half in zip(("gate_proj", "up_proj"), halves, strict=True):
            weights[f"model.layers.{layer}.mlp.experts.{part}.weight"] = np.ascontiguousarray(half)


def convert_hybrid(weights: Weights) -> None:
    """llama.cpp also has another order of value heads. That changes no work, so random ones are left as they are."""
    for name, weight in list(weights.items()):
        if name.endswith("norm.weight") and ".linear_attn." not in name:
            weights[name] = weight.astype(np.float32) + 1
        elif name.endswith(".A_log"):
            weights[name] = -np.exp(weight.astype(np.float32))
        elif name.endswith(".dt_bias"):
            weights[name.replace(".dt_bias", ".dt_proj.bias")] = weights.pop(name)
        elif name.endswith(("conv1d.weight", "shared_expert_gate.weight")):
            weights[name] = weight.squeeze()


def write_gguf(checkpoint: Path, path: Path) -> None:
    config = json.loads((checkpoint / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    # Changed in place, so that the model is never held twice.
    weights: Weights = {}
    for shard in sorted(checkpoint.glob("*.safetensors")):
        weights |= load_file(shard)
    if architecture in (MODEL_ARCH.LLAMA, MODEL_ARCH.GRANITE_MOE):
        interleave_halves(weights, config)
    if architecture == MODEL_ARCH.GRANITE_MOE:
        split_granite_experts(weights, config)
    if architecture == MODEL_ARCH.QWEN35MOE:
        convert_hybrid(weights)
    if "num_experts" in config:
        stack_experts(weights, config)

    partial = path.with_name(path.name + ".partial")
    writer = gguf.GGUFWriter(partial, gguf.MODEL_ARCH_NAMES[architecture])
    add_config(writer, config)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, weight in weights.items():
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert target is not None, f"GGUF has no name for {name}"
        if weight.ndim == 1 or name.endswith(IN_F32):
            writer.add_tensor(target, weight.astype(np.float32))
        else:
            bits = weight.astype(ml_dtypes.bfloat16, copy=False).view(np.uint8)
            writer.add_tensor(target, bits, raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(path)
