"""`ascend-llm validate` on dumps that are made here, of models that are too large to commit."""

import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from bench.rows import SMOLLM2
from dump_golden import main
from fixtures.configs import hybrid, moe
from fixtures.recipe import Recipe, hybrid_tensor, save
from golden.dump import make_dump
from measure_validation import validate

COMMAND = Path(os.environ.get("ASCEND_LLM_COMMAND", Path(__file__).parents[2] / "target/debug/ascend-llm"))
LAYERS, EXPERTS = 4, 128


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("many-experts")
    sizes = {"num_hidden_layers": LAYERS, "num_experts": EXPERTS, "num_experts_per_tok": 8, "moe_intermediate_size": 32}
    save(Recipe(moe(2, 1, norm_topk_prob=True, **sizes)), folder)
    return folder


def test_experts_that_the_prompt_never_reaches_are_checked(many_experts: Path, tmp_path: Path) -> None:
    dump, golden = make_dump(many_experts, [5, 90, 17, 301, 44], 2), tmp_path / "golden.dump"
    dump.write(golden)
    sound = validate(COMMAND, many_experts, golden)
    assert sound["passed"]
    assert sound["coverage"]["experts_reached"] == LAYERS * EXPERTS

    unreached = [
        (f"model.layers.{layer}.mlp", expert)
        for layer in range(LAYERS)
        for expert in range(EXPERTS)
        if expert not in dump.tensors[f"model.layers.{layer}.mlp.expert_ids"]
    ]
    assert len(unreached) > 300
    (tmp_path / "config.json").write_bytes((many_experts / "config.json").read_bytes())
    for faulty, scale in [(unreached, 0.0), (unreached[-1:], 0.9)]:
        tensors = {name: x.clone() for name, x in load_file(many_experts / "model.safetensors").items()}
        for block, expert in faulty:
            tensors[f"{block}.experts.{expert}.down_proj.weight"] *= scale
        save_file(tensors, tmp_path / "model.safetensors")
        verdict = validate(COMMAND, tmp_path, golden)
        [tap] = [tap for tap in verdict["taps"] if tap["name"] == verdict["first_failure"]]
        assert verdict["first_failure_condition"] == "expert_probe"
        assert (tap["name"], tap["conditions"][0]["worst"]["expert"]) in faulty


def test_a_file_is_not_opened_for_each_tensor(many_experts: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """Opening parses the whole header, so that would take time in proportion to the square of the tensors."""
    opened = []
    monkeypatch.setattr("golden.weights.safe_open", lambda *args: opened.append(args) or safe_open(*args))
    make_dump(many_experts, [5], 0)
    assert 1 < len(opened) < 5


@pytest.mark.parametrize(
    ("prompt", "layers", "ranks"),
    [
        # Each rank's term of one MLP holds a huge value.
        ("Well, is it raining again?", "2", "3"),
        # A huge value is taken out of the residual stream again, and leaves its error behind.
        ("Once upon a time, in a village by the sea,", "0-10", "1"),
    ],
)
def test_huge_activations_are_no_false_alarm(prompt: str, layers: str, ranks: str, tmp_path: Path) -> None:
    model, golden = Path(snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])), tmp_path / "dump"
    main(["--model", str(model), "--prompt", prompt, "--layers", layers, "--out", str(golden)])
    verdict = validate(COMMAND, model, golden, "--tp", ranks, "--layers", layers)
    assert verdict["passed"], verdict["first_failure"]


def test_a_hybrid_attends_in_bsh_where_tnd_is_refused(tmp_path: Path) -> None:
    """CANN 8.5 refuses TND at 256 if a rank has as many KV heads as heads. The CPU device refuses wider ones."""
    model, golden = tmp_path / "model", tmp_path / "dump"
    config = hybrid("qwen3_5_text", 1, 1, head_dim=512, hidden_size=64)
    save(Recipe(config, nested=True, draw=hybrid_tensor), model)
    make_dump(model, list(range(5, 25)), 2).write(golden)
    verdict = validate(COMMAND, model, golden)
    assert verdict["passed"], verdict["first_failure"]
