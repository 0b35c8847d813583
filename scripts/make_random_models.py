#!/usr/bin/env python3
"""Write small seeded random checkpoints that between them turn every supported config option on and off.

    make_random_models.py OUT_DIR [--only NAME...]

Each gets a folder, with transformers' results in `reference.json` and `golden.safetensors`. The script fails unless
every option, norm and bias moves those results by far more than the accuracy tests allow, so an engine that ignores one
cannot pass.
"""

import argparse
import copy
import json
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from golden.dump import make_dump
from golden.model import CORRECTION_BIAS
from make_reference import LONG_LENGTH, SHORT_LENGTHS, Ids, random_prompts, score, write_reference

Config = dict[str, Any]
# Gives the values of a tensor from its name and shape.
Draw = Callable[[str, torch.Size], torch.Tensor]

# The accuracy tests allow twice the bf16 noise.
MIN_EFFECT_OVER_NOISE = 5.0
GOLDEN_PROMPT_TOKENS, GOLDEN_DECODE_STEPS = 24, 3


# Standard deviation of a matrix's outputs for inputs of unit size, where it is not 1. Larger gains make the model
# chaotic: one expert choice flipped by rounding then spreads to later tokens, and the noise hides real faults.
GAINS = {"q_proj": 1.25, "q_b_proj": 1.5, "k_proj": 1.25, "o_proj": 0.8, "lm_head": 2.0}
LATENT_RANK = 512


def distribution(name: str, shape: torch.Size) -> tuple[float, float]:
    """A tensor's mean and standard deviation."""
    module = name.removesuffix(".weight").rsplit(".", 1)[-1]
    if module.endswith("norm"):
        mean = 1.2 if module in ("q_norm", "k_norm") else 1.0
        return mean, mean / 4
    spreads = {"bias": 0.5, CORRECTION_BIAS: 0.15, "embed_tokens": 1.0}
    return 0.0, spreads.get(module, GAINS.get(module, 1.0) / math.sqrt(shape[-1]))


def random_tensor(name: str, shape: torch.Size) -> torch.Tensor:
    """Seeded by name, so that models which differ in one option share all their other weights."""
    mean, spread = distribution(name, shape)
    return mean + spread * torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))


def faint_tensor(name: str, shape: torch.Size) -> torch.Tensor:
    """Makes the residual stream and the latents so small that their norms tell an epsilon of 1e-5 from 1e-6."""
    tensor = random_tensor(name, shape)
    if name.removesuffix(".weight").endswith(("embed_tokens", "o_proj", "down_proj")):
        tensor /= 256
    elif "kv_a_proj" in name:
        tensor[:LATENT_RANK] /= 256
    return tensor


@dataclass(frozen=True)
class Recipe:
    config: Config
    dtype: torch.dtype = torch.bfloat16
    transformers_4_config: bool = False
    fused_experts: bool = False
    sharded: bool = False
    long_prompt: bool = False
    draw: Draw = random_tensor

    def build(self, **changes: object) -> PreTrainedModel:
        return build(self.config | changes, self.dtype, self.draw)


def dense(model_type: str, heads: int, kv_heads: int, head_dim: int = 128, **options: object) -> Config:
    return {
        "model_type": model_type,
        "vocab_size": 512,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "max_position_embeddings": 4096,
        "rope_parameters": rope("default", 1e6),
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | options


def moe(heads: int, kv_heads: int, **options: object) -> Config:
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    return dense("qwen3_moe", heads, kv_heads) | experts | options


def deepseek(heads: int, **options: object) -> Config:
    latent = {"q_lora_rank": 96, "kv_lora_rank": LATENT_RANK, "qk_rope_head_dim": 64}
    head = {"qk_nope_head_dim": 128, "v_head_dim": 128}
    experts = {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "n_shared_experts": 1}
    routing = {"n_group": 4, "topk_group": 2, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
    layers = {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
    return dense("deepseek_v3", heads, heads, 64) | latent | head | experts | routing | layers | options


def rope(kind: str, theta: float, **options: float) -> Config:
    return {"rope_type": kind, "rope_theta": theta} | options


YARN = rope("yarn", 5e4, factor=4.0, original_max_position_embeddings=1024)
LLAMA3 = rope(
    "llama3", 5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=256
)
LINEAR = rope("linear", 2e3, factor=2.0)
# The released models have both at 1, which would hide a mix-up of the two.
DEEPSEEK_YARN = YARN | {"factor": 8.0, "original_max_position_embeddings": 512, "mscale": 0.4, "mscale_all_dim": 1.0}

RECIPES = {
    "moe": Recipe(
        moe(8, 2, norm_topk_prob=True, moe_intermediate_size=128, vocab_size=509), transformers_4_config=True
    ),
    "moe-fused-sparse-step": Recipe(
        moe(2, 1, num_experts=16, num_experts_per_tok=3, num_hidden_layers=4, decoder_sparse_step=2),
        fused_experts=True,
        sharded=True,
    ),
    "moe-yarn-dense-layer": Recipe(
        moe(2, 1, norm_topk_prob=True, num_hidden_layers=3, mlp_only_layers=[1], rope_parameters=YARN),
        transformers_4_config=True,
        sharded=True,
        long_prompt=True,
    ),
    "moe-fp16-bias": Recipe(moe(4, 2, attention_bias=True, tie_word_embeddings=True), torch.float16),
    "qwen3-f32-tied": Recipe(
        dense("qwen3", 4, 1, tie_word_embeddings=True, rms_norm_eps=0.03), torch.float32, transformers_4_config=True
    ),
    "qwen3-yarn-bias": Recipe(dense("qwen3", 2, 2, attention_bias=True, rope_parameters=YARN)),
    "llama-64-llama3": Recipe(
        dense("llama", 6, 2, 64, hidden_size=384, vocab_size=1003, tie_word_embeddings=True, rope_parameters=LLAMA3),
        transformers_4_config=True,
    ),
    "llama-64-mlp-bias": Recipe(dense("llama", 2, 1, 64, mlp_bias=True), long_prompt=True),
    "llama-128-fp16-linear-bias": Recipe(
        dense("llama", 2, 2, attention_bias=True, rope_parameters=LINEAR), torch.float16, sharded=True
    ),
    "deepseek": Recipe(
        deepseek(4, num_hidden_layers=3, rope_parameters=DEEPSEEK_YARN, num_nextn_predict_layers=1),
        transformers_4_config=True,
        long_prompt=True,
    ),
    "deepseek-moonlight": Recipe(
        deepseek(2, q_lora_rank=None, n_shared_experts=2, rms_norm_eps=1e-5)
        | {
            "n_routed_experts": 8,
            "num_experts_per_tok": 3,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 1.0,
        },
        transformers_4_config=True,
        sharded=True,
        draw=faint_tensor,
    ),
    "deepseek-wide-fp16-bias": Recipe(
        deepseek(8, qk_nope_head_dim=192, v_head_dim=256, rope_interleave=False, attention_bias=True)
        | {"first_k_dense_replace": 0, "routed_scaling_factor": 1.5},
        torch.float16,
        fused_experts=True,
    ),
}

# What an engine that ignored the option would use.
OPTIONS_OFF: Config = {
    "attention_bias": False,
    "decoder_sparse_step": 1,
    "mlp_bias": False,
    "mlp_only_layers": [],
    "rms_norm_eps": 1e-6,
    "rope_interleave": True,
    "routed_scaling_factor": 1.0,
    "tie_word_embeddings": False,
}


@torch.no_grad()
def build(config: Config, stored_as: torch.dtype, draw: Draw = random_tensor) -> PreTrainedModel:
    """An f32 model whose weights `stored_as` holds exactly."""
    model: PreTrainedModel = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(config)))
    # A tied matrix is written twice, and keeps the head's scale.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        parameter.copy_(draw(name, parameter.shape).to(stored_as))
    for name, bias in correction_biases(model).items():
        bias.copy_(draw(name, bias.shape))
    model.eval()
    return model


def correction_biases(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """They are no parameters, and f32 in every checkpoint."""
    return {name: buffer for name, buffer in model.named_buffers() if name.endswith(CORRECTION_BIAS)}


def respell_as_deepseek_does(config: Config) -> None:
    config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    for key in ("head_dim", "qk_head_dim", "rope_interleave", "num_mtp_layers"):
        config.pop(key, None)
    if scaling := config["rope_scaling"]:
        scaling["type"] = scaling.pop("rope_type")


def add_token_predictor(path: Path, layers: int) -> None:
    """DeepSeek stores its multi-token predictor as one more layer, which generation does not use."""
    tensors, last, extra = load_file(path), f"model.layers.{layers - 1}.", f"model.layers.{layers}."
    like = {name.removeprefix(last): tensor for name, tensor in tensors.items() if name.startswith(last)}
    like |= dict.fromkeys(("enorm.weight", "hnorm.weight", "shared_head.norm.weight"), tensors["model.norm.weight"])
    like |= dict.fromkeys(("embed_tokens.weight", "shared_head.head.weight"), tensors["lm_head.weight"])
    hidden = len(tensors["model.norm.weight"])
    like["eh_proj.weight"] = torch.empty(hidden, 2 * hidden, dtype=tensors["lm_head.weight"].dtype)
    tensors |= {extra + name: torch.full_like(tensor, math.nan) for name, tensor in like.items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})


def respell_for_transformers_4(path: Path) -> None:
    config = json.loads(path.read_text())
    scaling = config.pop("rope_parameters")
    config["rope_theta"] = scaling.pop("rope_theta")
    config["rope_scaling"] = None if scaling["rope_type"] == "default" else scaling
    config["torch_dtype"] = config.pop("dtype")
    if "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
    if config["model_type"] == "llama" and config["head_dim"] * config["num_attention_heads"] == config["hidden_size"]:
        del config["head_dim"]
    if config["model_type"] == "deepseek_v3":
        respell_as_deepseek_does(config)
    del config["transformers_version"]
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def save(recipe: Recipe, folder: Path) -> None:
    model: Any = recipe.build()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(recipe.dtype)
    model.save_pretrained(
        folder, max_shard_size="500KB" if recipe.sharded else "1GB", save_original_format=not recipe.fused_experts
    )
    if recipe.config.get("num_nextn_predict_layers"):
        add_token_predictor(folder / "model.safetensors", recipe.config["num_hidden_layers"])
    if recipe.transformers_4_config:
        respell_for_transformers_4(folder / "config.json")


def config_changes(config: Config) -> Iterator[tuple[str, Config]]:
    for option, off in OPTIONS_OFF.items():
        if config.get(option, off) != off:
            yield option, {option: off}
    if "num_experts_per_tok" in config:
        yield "norm_topk_prob", {"norm_topk_prob": not config.get("norm_topk_prob")}
        yield "num_experts_per_tok", {"num_experts_per_tok": config["num_experts_per_tok"] - 1}
    if config.get("n_group", 1) > 1:
        yield "expert groups", {"n_group": 1, "topk_group": 1}
    scaling = config["rope_parameters"]
    for option in sorted({"mscale", "mscale_all_dim"}.intersection(scaling)):
        yield option, {"rope_parameters": scaling | {option: 0.0}}
    yield "rope_theta", {"rope_parameters": scaling | {"rope_theta": 1e4}}
    if scaling["rope_type"] != "default":
        yield "rope scaling", {"rope_parameters": rope("default", scaling["rope_theta"])}
    if scaling["rope_type"] == "yarn":
        yield "yarn's attention factor", {"rope_parameters": scaling | {"attention_factor": 1.0}}
        unscaled = {"factor": 1.0, "attention_factor": 0.1 * math.log(scaling["factor"]) + 1}
        context = scaling["original_max_position_embeddings"]
        if "mscale" not in scaling:
            yield "yarn's frequencies", {"rope_parameters": scaling | unscaled, "max_position_embeddings": context}


def weight_changes(model: PreTrainedModel) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """Each kind of norm weight flattened to its mean, each kind of bias zeroed, and the routers' experts renumbered."""
    changes: dict[str, dict[str, torch.Tensor]] = {}
    for name, parameter in [*model.named_parameters(), *correction_biases(model).items()]:
        kind = ".".join(name.split(".")[-2:])
        if kind.endswith("norm.weight"):
            changes.setdefault(kind, {})[name] = torch.full_like(parameter, parameter.mean().item())
        elif kind.endswith("bias"):
            changes.setdefault(kind, {})[name] = torch.zeros_like(parameter)
        elif kind == "gate.weight":
            changes.setdefault("routing", {})[name] = parameter.roll(1, 0)
        elif ".shared_experts.down_proj" in name:
            changes.setdefault("shared experts", {})[name] = torch.zeros_like(parameter)
    yield from changes.items()


@torch.no_grad()
def mistakes(recipe: Recipe, prompt: Ids) -> Iterator[tuple[str, torch.Tensor]]:
    """The prompt's log-probabilities, or the last of them, with one thing wrong at a time."""
    for name, change in config_changes(recipe.config):
        yield name, score(recipe.build(**change), prompt)
    model = recipe.build()
    if "kv_lora_rank" in recipe.config and "rms_norm_eps" in recipe.config:
        changed = recipe.build()
        for layer in changed.get_submodule("model.layers").children():
            layer.get_submodule("self_attn.kv_a_layernorm").variance_epsilon = recipe.config["rms_norm_eps"]
        yield "the latent norm's own epsilon", score(changed, prompt)
    ones = torch.ones(1, len(prompt), dtype=torch.long)
    yield "positions", score(model, prompt, position_ids=ones, attention_mask=ones)
    yield "distant context", score(model, prompt[16:])[-32:]
    for name, weights in weight_changes(model):
        changed = copy.deepcopy(model)
        changed.load_state_dict(weights, strict=False)
        yield name, score(changed, prompt)


def check_sensitivity(recipe: Recipe, folder: Path) -> str:
    cases = json.loads((folder / "reference.json").read_text())["cases"]
    exact, bf16 = (torch.tensor([x for case in cases for x in case["logprobs"][run]]) for run in ("f32", "bf16"))
    noise = (bf16 - exact).abs().mean().item()
    case = cases[len(SHORT_LENGTHS) - 1]
    prompt, expected = case["prompt_ids"], torch.tensor(case["logprobs"]["f32"])

    unchanged = (score(recipe.build(), prompt) - expected).abs().max()
    assert unchanged < 1e-3, f"{folder.name}: the saved files are not the model that was built"
    effects = {
        name: (wrong - expected[-len(wrong) :]).abs().mean().item() / noise for name, wrong in mistakes(recipe, prompt)
    }
    weak = {name: round(effect, 1) for name, effect in effects.items() if not effect >= MIN_EFFECT_OVER_NOISE}
    assert not weak, f"{folder.name}: too close to the bf16 noise of {noise:.4f}, as multiples of it: {weak}"
    weakest = min(effects, key=effects.__getitem__)
    return f"bf16 noise {noise:.4f}; weakest of {len(effects)} effects: {weakest}, {effects[weakest]:.1f} times that"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", choices=RECIPES, nargs="+", default=RECIPES, metavar="NAME")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    # `load` reports what does not match, without the token predictor's tensors.
    transformers.logging.set_verbosity_error()
    for name in args.only:
        recipe, folder = RECIPES[name], args.out / name
        save(recipe, folder)
        lengths = [*SHORT_LENGTHS, LONG_LENGTH] if recipe.long_prompt else SHORT_LENGTHS
        write_reference(str(folder), random_prompts(recipe.config["vocab_size"], lengths), folder / "reference.json")
        [prompt] = random_prompts(recipe.config["vocab_size"], [GOLDEN_PROMPT_TOKENS])
        make_dump(folder, prompt, GOLDEN_DECODE_STEPS).write(folder / "golden.safetensors")
        print(f"{name}: {check_sensitivity(recipe, folder)}", flush=True)


if __name__ == "__main__":
    main()
