#!/usr/bin/env python3
"""Write a small seeded random MoE model in each quantised format.

    make_quantised_models.py OUT_DIR [--only NAME...]

Each folder's `reference.json` has transformers' results for the dequantised weights. In a W8A8 model the bf16 run,
which measures the noise, also quantises its activations. The f32 run never does.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from make_random_models import (
    DEEPSEEK_YARN,
    MIN_EFFECT_OVER_NOISE,
    Config,
    build,
    correction_biases,
    deepseek,
    moe,
    random_tensor,
)
from make_reference import SHORT_LENGTHS, random_prompts, score, write_results
from quantised import hooks
from quantised.formats import Awq, CompressedInt4, CompressedW8A8, Format, Fp8, Gptq, ModelSlim, Tensors, make_static


@dataclass(frozen=True)
class Recipe:
    format: Format
    options: Config = field(default_factory=dict)
    dtype: torch.dtype = torch.bfloat16
    # The norms that msModelSlim's smoothing shifts. It gives the others a bias of zeros.
    shifted_norms: tuple[str, ...] = ()
    base: Config = field(default_factory=lambda: moe(4, 2, norm_topk_prob=True))

    @property
    def config(self) -> Config:
        return self.base | {"hidden_size": 256, "moe_intermediate_size": 128} | self.options

    def quantises(self, name: str) -> bool:
        is_kept = isinstance(self.format, ModelSlim) and ".kv_b_proj." in name
        return name.endswith(("_proj.weight", "_proj_with_mqa.weight")) and not is_kept


DEEPSEEK = deepseek(4, q_lora_rank=128, rope_parameters=DEEPSEEK_YARN)


RECIPES = {
    "modelslim-w8a8": Recipe(ModelSlim(), shifted_norms=("input_layernorm",)),
    "modelslim-w8a8-fp16-all-norms": Recipe(ModelSlim(), dtype=torch.float16, shifted_norms=("norm",)),
    "compressed-w8a8": Recipe(CompressedW8A8(), {"mlp_only_layers": [0]}),
    "compressed-int4": Recipe(CompressedInt4(32), {"mlp_only_layers": [0]}),
    "compressed-int4-zero-points": Recipe(CompressedInt4(64, symmetric=False)),
    "gptq-int8": Recipe(Gptq(8, 128)),
    # For shard boundaries inside a scale group. Every token takes all experts: among so few, one choice flipped by
    # rounding doubles the mean error.
    "gptq-int4-width-768": Recipe(
        Gptq(4, 128), {"moe_intermediate_size": 768, "num_experts": 4, "num_experts_per_tok": 4}
    ),
    "gptq-int4-act-order-fp16": Recipe(Gptq(4, 32, symmetric=False, act_order=True), dtype=torch.float16),
    "gptq-int2": Recipe(Gptq(2, 32, symmetric=False)),
    "awq": Recipe(Awq(128), {"attention_bias": True}),
    "fp8": Recipe(Fp8(), {"moe_intermediate_size": 192}),
    # A head's 192 query rows straddle the blocks, and the 576 rows of the latent and its key end in half a block.
    "deepseek-fp8": Recipe(Fp8(), base=DEEPSEEK),
    "deepseek-compressed-int4": Recipe(CompressedInt4(32), base=DEEPSEEK),
    "deepseek-awq-direct-query": Recipe(Awq(64), {"q_lora_rank": None}, base=DEEPSEEK),
    "deepseek-modelslim-w8a8": Recipe(
        ModelSlim(), {"routed_scaling_factor": 1.0}, shifted_norms=("input_layernorm",), base=DEEPSEEK
    ),
}


def stored_tensors(model: PreTrainedModel) -> Iterator[tuple[str, Tensor]]:
    """Views of the model's parameters, under the names that released checkpoints give them."""
    for name, parameter in model.named_parameters():
        path, last = name.rsplit(".", 1)
        if parameter.ndim < 3:
            yield name, parameter
            continue
        parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        for expert, stacked in enumerate(parameter):
            for part, weight in zip(parts, stacked.chunk(len(parts)), strict=True):
                yield f"{path}.{expert}.{part}.weight", weight


@dataclass
class Quantised:
    """A model whose weights are the dequantised ones, and what its files hold."""

    model: PreTrainedModel
    modules: dict[str, Tensors] = field(default_factory=dict)
    floats: Tensors = field(default_factory=dict)
    # Those that transformers' model has no place for, by module.
    biases: Tensors = field(default_factory=dict)

    def add_bias(self, path: str, bias: Tensor) -> None:
        self.biases[path] = bias
        hooks.add_bias(self.model.get_submodule(path), bias)


def quantise(recipe: Recipe) -> Quantised:
    result = Quantised(build(recipe.config, recipe.dtype))
    for name, tensor in stored_tensors(result.model):
        if recipe.quantises(name):
            result.modules[name.removesuffix(".weight")], dequantised = recipe.format.encode(tensor)
            tensor.copy_(dequantised)
        else:
            result.floats[name] = tensor.to(recipe.dtype)
    result.floats |= correction_biases(result.model)
    if isinstance(recipe.format, ModelSlim):
        smooth_and_calibrate(result, recipe)
    return result


def smooth_and_calibrate(result: Quantised, recipe: Recipe) -> None:
    """As in Huawei's Qwen3 recipe, every norm gets a bias and attention becomes static."""
    for path, norm in result.model.named_modules():
        if path.endswith("norm"):
            bias = random_tensor(f"{path}.bias", norm.get_parameter("weight").shape)
            result.floats[f"{path}.bias"] = (bias * path.endswith(recipe.shifted_norms)).to(recipe.dtype)
            result.add_bias(path, result.floats[f"{path}.bias"].float())
    [calibration_ids] = random_prompts(recipe.config["vocab_size"], [256])
    for path, inputs in hooks.record_inputs(result.model, calibration_ids).items():
        layer, _, projection = path.partition(".self_attn.")
        if projection and path in result.modules:
            weight = result.model.get_parameter(f"{path}.weight")
            # Cancelling only half of the shift exposes an engine that drops both it and this bias.
            shift = result.biases[f"{layer}.input_layernorm"] / 2
            wanted = torch.zeros(len(weight)) if projection in ("o_proj", "q_b_proj") else -weight @ shift
            result.modules[path], bias = make_static(result.modules[path], inputs, wanted, recipe.dtype)
            result.add_bias(path, bias)


def save(result: Quantised, recipe: Recipe, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tensors, kinds = dict(result.floats), dict.fromkeys(result.floats, "FLOAT")
    for path, module in result.modules.items():
        for name, tensor in module.items():
            tensors[f"{path}.{name}"] = tensor.contiguous()
            kinds[f"{path}.{name}"] = "W8A8" if "deq_scale" in module else "W8A8_DYNAMIC"
    config = json.loads(result.model.config.to_json_string()) | {"dtype": str(recipe.dtype).removeprefix("torch.")}
    if isinstance(recipe.format, ModelSlim):
        description = {"version": "1.0.0", "model_quant_type": "W8A8"} | kinds
        (folder / "quant_model_description.json").write_text(json.dumps(description, indent=2))
        save_file(tensors, folder / "quant_model_weights.safetensors")
    else:
        config["quantization_config"] = recipe.format.config()
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def noise_model(result: Quantised, recipe: Recipe) -> PreTrainedModel:
    """The model in bf16, with its activations quantised where the format says so."""
    model = build(recipe.config, recipe.dtype)
    for parameter, dequantised in zip(model.parameters(), result.model.parameters(), strict=True):
        parameter.data = dequantised.bfloat16()
    has_int8_inputs = isinstance(recipe.format, ModelSlim | CompressedW8A8)
    for path, module in model.named_modules():
        if path in result.biases:
            hooks.add_bias(module, result.biases[path])
        if has_int8_inputs and path.endswith(".experts"):
            hooks.quantise_expert_inputs(module)
        elif has_int8_inputs and (tensors := result.modules.get(path)):
            hooks.quantise_input(module, tensors.get("input_scale"), tensors.get("input_offset", 0.0))
    return model


def check_sensitivity(result: Quantised, recipe: Recipe, folder: Path) -> str:
    """Fails if the noise is so large that an engine could drop the experts or the added biases, and pass."""
    cases = json.loads((folder / "reference.json").read_text())["cases"]
    exact, bf16 = (torch.tensor([x for case in cases for x in case["logprobs"][run]]) for run in ("f32", "bf16"))
    noise = (bf16 - exact).abs().mean().item()
    prompt, expected = cases[-1]["prompt_ids"], torch.tensor(cases[-1]["logprobs"]["f32"])

    def effect(dropped: list[Tensor]) -> float:
        kept = [tensor.clone() for tensor in dropped]
        for tensor in dropped:
            tensor.zero_()
        wrong = score(result.model, prompt)
        for tensor, values in zip(dropped, kept, strict=True):
            tensor.copy_(values)
        return (wrong - expected).abs().mean().item() / noise

    effects = {"experts": effect([weight for name, weight in result.model.named_parameters() if ".experts." in name])}
    for kind in ("norm", "_proj") if recipe.shifted_norms else ():
        effects[f"{kind} biases"] = effect([bias for path, bias in result.biases.items() if path.endswith(kind)])
    weakest = min(effects, key=effects.__getitem__)
    summary = f"noise {noise:.4f}; weakest effect: {weakest}, {effects[weakest]:.1f} times that"
    assert effects[weakest] >= MIN_EFFECT_OVER_NOISE, f"{folder.name}: {summary}"
    return summary


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", choices=RECIPES, nargs="+", default=RECIPES, metavar="NAME")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for name in args.only:
        recipe = RECIPES[name]
        torch.manual_seed(0)
        folder, result = args.out / name, quantise(recipe)
        save(result, recipe, folder)
        models = {"f32": result.model, "bf16": noise_model(result, recipe)}
        write_results(models, random_prompts(recipe.config["vocab_size"], SHORT_LENGTHS), folder / "reference.json")
        print(f"{name}: {check_sensitivity(result, recipe, folder)}", flush=True)


if __name__ == "__main__":
    main()
