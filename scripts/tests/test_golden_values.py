"""What a dump holds, against transformers' model loaded whole and against each tap's definition."""

import json
import struct
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from fixtures import seeded_deepseek, seeded_hybrids
from fixtures.random_models import RECIPES
from fixtures.recipe import save
from golden.dump import Dump, make_dump
from golden.model import streaming_model
from golden.runs import rounding_of_terms
from golden.taps import is_gated, mlp_of, observed, router_of
from golden.weights import Weights

PROMPT = [17, 301, 5, 88, 402, 9, 250, 33, 120, 64, 499, 7, 211]


def close(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def floors(dump: Dump) -> dict[str, dict[str, float]]:
    return {tap.pop("name"): tap for tap in json.loads(dump.metadata["taps"])}


def without_probes(dump: Dump) -> dict[str, Tensor]:
    return {name: x for name, x in dump.tensors.items() if ".probe_" not in name and not name.endswith(".state")}


def load_whole(folder: Path, dtype: torch.dtype) -> Any:  # noqa: ANN401
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager").requires_grad_(
        False
    )


@pytest.fixture(scope="module")
def dump(checkpoint: Path) -> Dump:
    return make_dump(checkpoint, PROMPT, 3)


@pytest.fixture(scope="module")
def tiny_dump(tiny: Path) -> Dump:
    return make_dump(tiny, PROMPT, 3)


def test_cached_steps_equal_one_pass_of_the_whole_model(checkpoint: Path, dump: Dump) -> None:
    ids = dump.tensors["token_ids"].long()
    output = load_whole(checkpoint, torch.float32)(ids[None], output_hidden_states=True)
    close(dump.tensors["lm_head"], output.logits[0])
    inner = [f"model.layers.{index}" for index in range(len(output.hidden_states) - 2)]
    for name, hidden in zip(["model.embed_tokens", *inner, "model.norm"], output.hidden_states, strict=True):
        close(dump.tensors[name], hidden[0])
    assert ids.tolist() == PROMPT + output.logits[0, len(PROMPT) - 1 : -1].argmax(-1).tolist()
    assert json.loads(dump.metadata["steps"]) == [len(PROMPT), 1, 1, 1]


def test_the_hooked_bf16_model_is_transformers_own_to_the_bit(checkpoint: Path) -> None:
    model, ids = streaming_model(checkpoint, Weights(checkpoint), torch.bfloat16), torch.tensor([PROMPT])
    with observed(model, lambda _, x: x):
        assert torch.equal(model(ids).logits, load_whole(checkpoint, torch.bfloat16)(ids).logits)


def check_attention(layer: Any, tap: dict[str, Tensor], cos: Tensor, sin: Tensor) -> None:  # noqa: ANN401
    gated = is_gated(layer)
    if gated:
        tap["q_proj"] = torch.stack([tap["query"], tap["output_gate"]], 2).flatten(1, 2)
    for name in ("q_proj", "k_proj", "v_proj"):
        close(tap[name], getattr(layer, name)(tap["input_layernorm"]).unflatten(1, (-1, layer.head_dim)))
    q, k = tap["query" if gated else "q_proj"], tap["k_proj"]
    if hasattr(layer, "q_norm"):
        q, k = layer.q_norm(q), layer.k_norm(k)
        close(tap["q_norm"], q)
        close(tap["k_norm"], k)
    width = cos.shape[-1]
    rotated = apply_rotary_pos_emb(q[..., :width], k[..., :width], cos, sin)
    q, k = (torch.cat([start, x[..., width:]], -1) for start, x in zip(rotated, (q, k), strict=True))
    close(tap["q_rope"], q)
    close(tap["k_rope"], k)
    q, k, v = (value.transpose(0, 1) for value in (q, k, tap["v_proj"]))
    heads = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, scale=layer.scaling)
    close(tap["attention"], heads.transpose(0, 1))
    if gated:
        close(tap["gated"], tap["attention"] * tap["output_gate"].sigmoid())


def check_latent_attention(layer: Any, tap: dict[str, Tensor], cos: Tensor, sin: Tensor) -> None:  # noqa: ANN401
    x, plain = tap["input_layernorm"], layer.qk_nope_head_dim
    if layer.q_lora_rank:
        close(tap["q_a_proj"], layer.q_a_proj(x))
        close(tap["q_a_layernorm"], layer.q_a_layernorm(tap["q_a_proj"]))
    q = layer.q_b_proj(tap["q_a_layernorm"]) if layer.q_lora_rank else layer.q_proj(x)
    q_plain, q = q.unflatten(1, (layer.num_heads, -1)).split([plain, 64], -1)
    latent, k = layer.kv_a_proj_with_mqa(x).split([512, 64], -1)
    close(tap["q_plain"], q_plain)
    close(tap["kv_latent"], latent)
    close(tap["kv_a_layernorm"], layer.kv_a_layernorm(latent))
    halves = [*range(0, 64, 2), *range(1, 64, 2)] if layer.config.rope_interleave else list(range(64))
    q, k = apply_rotary_pos_emb(q[..., halves], k[:, None, halves], cos, sin)
    close(tap["q_rope"], q)
    close(tap["k_rope"], k)
    k_plain, v = layer.kv_b_proj(tap["kv_a_layernorm"]).unflatten(1, (layer.num_heads, -1)).tensor_split([plain], -1)
    q, k = torch.cat([q_plain, q], -1), torch.cat([k_plain, k.expand_as(q)], -1)
    q, k, v = (value.transpose(0, 1) for value in (q, k, v))
    close(tap["attention"], scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scaling).transpose(0, 1))


def check_dense(mlp: Any, tap: dict[str, Tensor], path: str) -> None:  # noqa: ANN401
    gate, up = mlp.gate_proj(tap["post_attention_layernorm"]), mlp.up_proj(tap["post_attention_layernorm"])
    close(tap[f"{path}.gate_up_proj"], torch.cat([gate, up], -1))
    close(tap[f"{path}.swiglu"], silu(gate) * up)


def test_each_tap_follows_from_those_before(checkpoint: Path, dump: Dump) -> None:
    model, path = load_whole(checkpoint, torch.float32).model, "model.layers.1"
    layer, x = model.layers[1], dump.tensors["model.layers.0"]
    mlp, multiplier = mlp_of(layer), getattr(model.config, "residual_multiplier", 1.0)
    tap = {name.removeprefix(f"{path}.").removeprefix("self_attn."): value for name, value in dump.tensors.items()}
    close(tap["input_layernorm"], layer.input_layernorm(x))
    cos, sin = model.rotary_emb(x, torch.arange(len(x))[None])
    is_deepseek = model.config.model_type == "deepseek_v3"
    (check_latent_attention if is_deepseek else check_attention)(layer.self_attn, tap, cos[0], sin[0])
    close(tap["o_proj"], layer.self_attn.o_proj(tap.get("gated", tap["attention"]).flatten(1)))
    close(tap["attention_residual"], x + multiplier * tap["o_proj"])
    x = layer.post_attention_layernorm(tap["attention_residual"])
    close(tap["post_attention_layernorm"], x)
    if hasattr(mlp, "experts"):
        logits, weights, ids = router_of(mlp)(x)
        scores = logits.sigmoid() + mlp.gate.e_score_correction_bias if is_deepseek else logits
        best_first = scores.gather(1, ids).argsort(descending=True)
        close(tap["mlp.gate"], logits)
        close(tap["mlp.expert_ids"], ids.gather(1, best_first).int())
        close(tap["mlp.expert_weights"], weights.gather(1, best_first))
    else:
        check_dense(mlp, tap, "mlp")
    if is_deepseek:
        check_dense(mlp.shared_experts, tap, "mlp.shared_experts")
    close(tap["mlp"], mlp(x[None])[0])
    close(tap[path], tap["attention_residual"] + multiplier * tap["mlp"])


@pytest.mark.parametrize("name", seeded_hybrids.RECIPES)
def test_the_committed_hybrids_are_what_the_script_makes(name: str, tiny: Path, tmp_path: Path) -> None:
    save(seeded_hybrids.RECIPES[name], tmp_path)
    listing = tiny.parent / "seeded-hybrids" / name / "model.json"
    assert seeded_hybrids.SEEDED.describe(tmp_path) == json.loads(listing.read_text())


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5"])
def test_linear_attentions_taps_and_states_follow_its_formula(name: str, tmp_path: Path) -> None:
    save(seeded_hybrids.RECIPES[name], tmp_path)
    layer = load_whole(tmp_path, torch.float32).model.layers[0].linear_attn
    tensors = make_dump(tmp_path, PROMPT, 3, [0]).tensors
    tap = {name.removeprefix("model.layers.0.linear_attn."): value for name, value in tensors.items()}

    raw, convolved = (
        torch.cat([tap[x.format(kind)].flatten(1) for kind in "qkv"], 1) for x in ("in_proj_{}", "{}_conv")
    )
    close(convolved, silu(layer.conv1d(raw.T[None])[0, :, : len(raw)].T))
    for kind in "qk":
        close(tap[f"{kind}_norm"], torch.nn.functional.normalize(tap[f"{kind}_conv"], dim=-1))
    close(tap["beta"], tap["in_proj_b"].sigmoid())
    close(tap["log_decay"], -layer.A_log.exp() * torch.nn.functional.softplus(tap["in_proj_a"] + layer.dt_bias))
    q, k = (tap[f"{kind}_norm"].repeat_interleave(layer.num_v_heads // layer.num_k_heads, 1) for kind in "qk")
    states = [torch.zeros(layer.num_v_heads, layer.head_v_dim, layer.head_k_dim)]
    for token, value in enumerate(tap["v_conv"]):
        state = states[-1] * tap["log_decay"][token].exp()[:, None, None]
        correction = tap["beta"][token, :, None] * (value - torch.einsum("hvk,hk->hv", state, k[token]))
        states.append(state + correction[..., None] * k[token, :, None])
    close(tap["attention"], torch.einsum("thvk,thk->thv", torch.stack(states[1:]), q) * layer.head_k_dim**-0.5)
    close(tap["state"], torch.stack([states[len(PROMPT)], states[-1]]))
    close(tap["norm"], layer.norm(tap["attention"], tap["in_proj_z"]))
    close(tap["out_proj"], layer(tensors["model.layers.0.input_layernorm"][None])[0])


def test_each_probe_row_is_one_experts_output(checkpoint: Path, dump: Dump) -> None:
    model, probes = load_whole(checkpoint, torch.float32).model, json.loads(dump.metadata["probes"])
    sparse = json.loads(dump.metadata["model"]).get("sparse_layers", [])
    assert list(probes) == [f"model.layers.{index}.mlp" for index in sparse]
    for index, (block, floor) in zip(sparse, probes.items(), strict=True):
        mlp = mlp_of(model.layers[index])
        rows, weights, output = (dump.tensors[f"{block}.probe_{part}"] for part in ("input", "weights", "output"))
        gate, up = torch.einsum("eoi,ei->eo", mlp.experts.gate_up_proj, rows).chunk(2, -1)
        routed = weights[:, None] * torch.einsum("eoi,ei->eo", mlp.experts.down_proj, silu(gate) * up)
        shared = mlp.shared_experts(rows) if hasattr(mlp, "shared_experts") else 0
        if hasattr(mlp, "shared_expert"):
            shared = mlp.shared_expert(rows) * mlp.shared_expert_gate(rows).sigmoid()
        close(output, routed + shared)
        # A tenth of any expert is well over the limit of 4.5 floors.
        assert 0 < 9 * floor < (0.1 * routed.norm(dim=1) / output.norm(dim=1)).min()


def test_floors_are_the_size_of_rounding(checkpoint: Path, dump: Dump) -> None:
    """A flipped expert, or an isolated run that lets errors through, would be far outside these bounds."""
    fp16 = "fp16" in checkpoint.name
    assert dump.metadata["noise_dtype"] == ("fp16" if fp16 else "bf16")
    epsilon = torch.finfo(torch.float16 if fp16 else torch.bfloat16).eps
    assert set(floors(dump)) == set(without_probes(dump)) - {"token_ids"}
    for name, floor in floors(dump).items():
        if name.endswith("expert_weights") and "grouped_routing" in dump.metadata:
            # This router works in f32.
            assert floor["isolated"] < 1e-6 < floor["accumulated"] < 6 * epsilon, name
        elif not name.endswith(("embed_tokens", "expert_ids")):
            assert epsilon / 10 < floor["isolated"] < epsilon, name
            assert epsilon / 10 < floor["accumulated"] < 6 * epsilon, name
        assert floor["isolated"] <= floor["isolated_worst_token"], name
        assert floor["accumulated"] <= floor["accumulated_worst_token"], name


def test_an_isolated_floor_is_the_error_of_one_module(tiny: Path, tiny_dump: Dump) -> None:
    exact = tiny_dump.tensors["lm_head"]
    error = load_whole(tiny, torch.bfloat16).lm_head(tiny_dump.tensors["model.norm"].bfloat16()).float() - exact
    floor = floors(tiny_dump)["lm_head"]
    per_token = error.norm(dim=1) / exact.norm(dim=1)
    whole = max(float(error.norm() / exact.norm()), float(per_token.square().mean().sqrt()))
    assert floor["isolated"] == pytest.approx(whole, rel=0.01)
    assert floor["isolated_worst_token"] == pytest.approx(float(per_token.max()), rel=0.01)


def test_one_huge_token_does_not_set_the_floor(tiny: Path, tmp_path: Path) -> None:
    """Its embedding is exact in bf16 and swamps whatever is added to it, so its error is next to none."""
    model = load_whole(tiny, torch.bfloat16)
    model.model.embed_tokens.weight[PROMPT[0]] *= 2**20
    model.save_pretrained(tmp_path)
    assert floors(make_dump(tmp_path, PROMPT, 3))["model.layers.0"]["isolated"] > 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_floor_of_a_sum_that_cancels_is_what_rounding_in_other_units_gives(dtype: torch.dtype) -> None:
    before, after = torch.randn(2, 4, 4096, generator=torch.Generator().manual_seed(0))
    before = before * 100
    rounded = sum((term / 0.22).to(dtype).float() * 0.22 for term in (before, after - before))
    expected = (rounded - after).square().sum(1).tolist()
    assert rounding_of_terms(before, after, dtype).tolist() == pytest.approx(expected, rel=0.15)


def test_near_ties_between_experts_do_not_raise_the_floors(tiny: Path, tmp_path: Path) -> None:
    model = load_whole(tiny, torch.float32)
    for layer in model.model.layers:
        router = layer.mlp.gate.weight
        router.copy_(router[0] * (1 + 1e-5 * torch.arange(len(router))[:, None]))
    model.save_pretrained(tmp_path)
    floor = floors(make_dump(tmp_path, PROMPT, 3))["model.layers.3.mlp"]
    assert max(floor.values()) < 0.05


def test_ties_between_groups_and_biased_scores_do_not_raise_the_floors(tmp_path: Path) -> None:
    """Every expert has the same score for layer 0's one input, but a weight of its own."""
    save(RECIPES["deepseek-wide-fp16-bias"], tmp_path)
    prompt, path = [7] * 16, tmp_path / "model.safetensors"
    logits, tensors = make_dump(tmp_path, prompt, 0).tensors["model.layers.0.mlp.gate"], load_file(path)
    bias = 1 - logits[0].sigmoid()
    save_file(tensors | {"model.layers.0.mlp.gate.e_score_correction_bias": bias}, path)
    dump = make_dump(tmp_path, prompt, 0, [0])
    assert max(floors(dump)["model.layers.0.mlp"].values()) < 0.01
    routing = {"groups": 4, "top_groups": 2, "biases": {"model.layers.0.mlp": bias.tolist()}}
    assert json.loads(dump.metadata["grouped_routing"]) == routing


def test_the_committed_deepseek_files_are_what_the_script_makes(tiny: Path, tmp_path: Path) -> None:
    folder = tiny.parent / "seeded-deepseek"
    save(seeded_deepseek.RECIPE, tmp_path)
    assert seeded_deepseek.SEEDED.describe(tmp_path) == json.loads((folder / "model.json").read_text())
    committed = load_file(folder / "golden.safetensors")
    fresh = make_dump(tmp_path, committed["token_ids"].tolist()[:-2], 2, [1])
    # That file is kept in version 1.
    torch.testing.assert_close(committed, without_probes(fresh), rtol=1e-4, atol=1e-4)


def test_one_token_gets_the_floors_of_a_longer_run(tiny: Path) -> None:
    dump = make_dump(tiny, [5], 0)
    assert {len(x) for x in without_probes(dump).values()} == {1}
    assert min(floor["isolated"] for name, floor in floors(dump).items() if name.endswith("expert_weights")) > 1e-3
    assert floors(dump)["lm_head"]["isolated_worst_token"] > floors(dump)["lm_head"]["isolated"]


def test_chosen_layers_keep_their_inputs_values_and_floors(tiny: Path, tiny_dump: Dump) -> None:
    part, whole = make_dump(tiny, PROMPT, 3, [2]), floors(tiny_dump)
    beside = ["model.embed_tokens", "model.layers.1", "model.layers.3", "model.norm", "lm_head"]
    names = [name for name in whole if name in beside or "layers.2" in name or name.endswith("expert_ids")]
    assert list(floors(part).items()) == [(name, whole[name]) for name in names]
    assert all(torch.equal(x, tiny_dump.tensors[name]) for name, x in part.tensors.items())
    assert part.metadata["layers"] == "[2]"


def test_only_the_running_module_holds_weights(tiny: Path) -> None:
    model, holders = streaming_model(tiny, Weights(tiny), torch.float32), []

    def count_holders(*_: object) -> None:
        holders.append(len({name.rpartition(".")[0] for name, x in model.named_parameters() if not x.is_meta}))

    for module in model.modules():
        module.register_forward_pre_hook(count_holders)
    model(torch.tensor([PROMPT]))
    assert max(holders) == 1


def test_the_committed_files_are_what_the_script_makes(tiny: Path) -> None:
    folder = tiny.parent / "golden"
    path = folder / "tiny-qwen3-moe.safetensors"
    committed = load_file(path)
    ids = committed["token_ids"].tolist()
    fresh = make_dump(tiny, ids[:-3], 3)
    torch.testing.assert_close(committed, fresh.tensors, rtol=1e-4, atol=1e-4)
    with safe_open(path, "pt") as file:
        for key in ("format", "version", "model", "steps", "layers"):
            assert file.metadata()[key] == fresh.metadata[key]
    assert struct.unpack("<17i", (folder / "token_ids.bin").read_bytes()) == (16, *ids)
    raw = torch.frombuffer(bytearray((folder / "final_out.bin").read_bytes()), dtype=torch.bfloat16)
    assert torch.equal(raw, committed["model.layers.0.attention_residual"].bfloat16().flatten())
