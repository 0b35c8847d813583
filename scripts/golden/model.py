"""transformers' own model, holding each module's weights only while that module runs."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from golden import DumpError
from golden.taps import linear_layers, mlp_of
from golden.weights import Weights, fp8_block

HYBRIDS = ("qwen3_next", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5", "qwen3_5_text")
ARCHITECTURES = ("qwen3_moe", "qwen3", "llama", "deepseek_v3", "granitemoe", *HYBRIDS)
EMBEDDING = "model.embed_tokens.weight"
CORRECTION_BIAS = "e_score_correction_bias"


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def locate(model: str, patterns: list[str]) -> Path:
    """The folder `model`, or else the hub's snapshot of that id with the files that match `patterns`."""
    if Path(model).is_dir():
        return Path(model)
    if Path(model).exists() or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise DumpError(f"{model} is not a folder; give the folder that holds config.json, or a hub id")
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # The hub client's errors have no common base.
        raise DumpError(f"{model} is not a folder, and the hub did not supply it: {first_line(error)}") from error


def text_model(raw: dict[str, Any]) -> dict[str, Any]:
    """The config of the text model in one that also sees images."""
    text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else raw
    is_tied = bool(raw.get("tie_word_embeddings") or text.get("tie_word_embeddings"))
    own = {key: value for key, value in text.items() if key != "quantization_config"}
    return own | {"model_type": f"{raw['model_type']}_text", "tie_word_embeddings": is_tied}


def read_config(folder: Path) -> Any:  # noqa: ANN401 (its attributes depend on the architecture)
    path = folder / "config.json"
    try:
        raw = dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise DumpError(f"cannot read {path} ({error}); give a Hugging Face checkpoint") from error
    if raw.get("model_type") == "kimi_k2":
        raw["model_type"] = "deepseek_v3"
    if raw.get("model_type") not in ARCHITECTURES:
        raise DumpError(f"{path} has model_type {raw.get('model_type')!r}; use one of {', '.join(ARCHITECTURES)}")
    if raw.pop("quantization_config", None) and not fp8_block(folder):
        raise DumpError(f"{folder} is quantised; use the model's bf16, fp16 or FP8 checkpoint")
    if raw["model_type"] in ("qwen3_5", "qwen3_5_moe"):
        raw = text_model(raw)
    try:
        # Without `auto_map`, which names code that comes with the checkpoint.
        return CONFIG_MAPPING[raw["model_type"]].from_dict({key: raw[key] for key in raw if key != "auto_map"})
    except Exception as error:  # Each of transformers' checks raises its own type.
        raise DumpError(f"transformers refuses {path}: {' '.join(str(error).split())}") from error


@dataclass(frozen=True)
class LazyExperts:
    """Stands in for a stack of expert matrices, which transformers indexes by the experts that were chosen."""

    weights: Weights
    name: str
    dtype: torch.dtype

    def __getitem__(self, expert: torch.Tensor) -> torch.Tensor:
        return self.weights.read_expert(self.name, int(expert), self.dtype)


def load_while_running(module: nn.Module, sources: dict[str, str], weights: Weights) -> None:
    """`sources` maps the module's own parameters to their names in the checkpoint."""
    # DeepSeek's router is f32 in a model of any dtype.
    dtypes = {attribute: getattr(module, attribute).dtype for attribute in sources}

    def load(*_: object) -> None:
        for attribute, name in sources.items():
            setattr(module, attribute, nn.Parameter(weights.read(name, dtypes[attribute]), requires_grad=False))

    def unload(*_: object) -> None:
        for attribute in sources:
            setattr(module, attribute, None)

    module.register_forward_pre_hook(load)
    module.register_forward_hook(unload)


def stream_weights(model: Any, weights: Weights, dtype: torch.dtype, stored_name: Callable[[str], str]) -> None:  # noqa: ANN401
    """Has each module of `model`, which holds no weights, read its own while it runs."""
    for path, module in model.named_modules():
        sources = {}
        for attribute, parameter in list(module.named_parameters(recurse=False)):
            name = stored_name(f"{path}.{attribute}")
            if path.endswith(".experts"):
                weights.check_experts(name, list(parameter.shape))
                delattr(module, attribute)
                setattr(module, attribute, LazyExperts(weights, name, dtype))
            elif path.endswith(".conv1d"):
                # Its parent reads the weight and never runs the module.
                weights.check(name, list(parameter.shape))
                setattr(module, attribute, nn.Parameter(weights.read(name, dtype), requires_grad=False))
            else:
                weights.check(name, list(parameter.shape))
                sources[attribute] = name
        if sources:
            load_while_running(module, sources, weights)
        if hasattr(module, CORRECTION_BIAS):
            name = stored_name(f"{path}.{CORRECTION_BIAS}")
            weights.check(name, [module.num_experts])
            setattr(module, CORRECTION_BIAS, weights.read(name, torch.float32))


def streaming_model(folder: Path, weights: Weights, dtype: torch.dtype) -> Any:  # noqa: ANN401 (as for the config)
    """The model of `folder` in `dtype`. Every tensor's presence and shape is checked now, and no matrix is read."""
    config = read_config(folder)
    with torch.device("meta"):
        # The eager experts are the ones that take a matrix at a time.
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation="sdpa", experts_implementation="eager"
        )
    # Its frequencies are computed, not stored.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)

    def stored_name(parameter: str) -> str:
        return weights.stored_name(
            EMBEDDING if parameter == "lm_head.weight" and config.tie_word_embeddings else parameter
        )

    stream_weights(model, weights, dtype, stored_name)
    return model.eval()


def describe(model: Any) -> dict[str, Any]:  # noqa: ANN401
    """The dump's `model` metadata."""
    config, layers = model.config, model.model.layers
    dimensions = {
        "architecture": config.model_type.removesuffix("_text"),
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": getattr(config, "intermediate_size", 0),
        "num_layers": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
    }
    if hasattr(config, "kv_lora_rank"):
        latent = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
        dimensions |= {"num_kv_heads": 1, "head_dim": config.qk_rope_head_dim}
        dimensions |= {key: getattr(config, key) for key in latent}
    else:
        head_dim = config.head_dim if config.model_type in HYBRIDS else layers[0].self_attn.head_dim
        dimensions |= {"num_kv_heads": config.num_key_value_heads, "head_dim": head_dim}
    if linear := linear_layers(model):
        sizes = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
        dimensions |= {key: getattr(config, key) for key in sizes} | {"linear_layers": linear}
    if sparse := [index for index, layer in enumerate(layers) if hasattr(mlp_of(layer), "experts")]:
        experts = mlp_of(layers[sparse[0]]).experts
        dimensions |= {
            "num_experts": experts.num_experts,
            "top_k": config.num_experts_per_tok,
            "expert_width": experts.intermediate_dim,
            "sparse_layers": sparse,
        }
    return dimensions


def describe_grouped_routing(model: Any, layers: Collection[int]) -> dict[str, Any]:  # noqa: ANN401
    """The dump's `grouped_routing` metadata, or nothing for a model that routes by softmax."""
    if not hasattr(model.config, "n_group"):
        return {}
    routers = {f"model.layers.{index}.mlp": getattr(model.model.layers[index].mlp, "gate", None) for index in layers}
    biases = {block: getattr(router, CORRECTION_BIAS).tolist() for block, router in routers.items() if router}
    return {"groups": model.config.n_group, "top_groups": model.config.topk_group, "biases": biases}
