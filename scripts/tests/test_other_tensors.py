"""`ascend-llm validate` on what forward hooks save, in each kind of file that it takes."""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from measure_validation import validate

COMMAND = Path(os.environ.get("ASCEND_LLM_COMMAND", Path(__file__).parents[2] / "target/debug/ascend-llm"))
PROMPT = "The capital of France is Paris. The capital of Japan is"
IDS = [5, 90, 17, 201, 44, 3, 3, 120, 77, 9, 150, 61]
USUAL = ("input_layernorm", "self_attn", "mlp", "block_sparse_moe")


def hooked(folder: Path, ids: list[int], dtype: torch.dtype, ends: tuple[str, ...] = USUAL) -> dict[str, Any]:
    """Each output as the hook gets it, which is a tuple for attention and for a router."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    saved: dict[str, Any] = {"input_ids": torch.tensor([ids])}
    for name, module in model.named_modules():
        if name.endswith(ends) and name not in ("", "model"):
            module.register_forward_hook(lambda _module, _args, output, name=name: saved.update({name: output}))
    with torch.no_grad():
        model(saved["input_ids"])
    return saved


def first(output: torch.Tensor | tuple[torch.Tensor, ...]) -> torch.Tensor:
    return output[0] if isinstance(output, tuple) else output


def listed(verdict: dict[str, Any]) -> set[str]:
    return {tap["name"] for tap in verdict["taps"] if tap["verdict"] == "passed"}


@pytest.fixture(scope="module")
def saved(tiny: Path) -> dict[str, Any]:
    return hooked(tiny, AutoTokenizer.from_pretrained(tiny).encode(PROMPT), torch.float32)


def test_every_module_of_every_family_passes(checkpoint: Path, tmp_path: Path) -> None:
    torch.save(hooked(checkpoint, IDS, torch.bfloat16, ("",)), tmp_path / "hooks.pt")
    verdict = validate(COMMAND, checkpoint, tmp_path / "hooks.pt")
    assert verdict["passed"], verdict["first_failure"]
    assert {"model.embed_tokens", "model.layers.1.self_attn", "model.layers.1", "lm_head"} <= listed(verdict)


def as_safetensors(saved: dict[str, Any], folder: Path) -> tuple[Path, list[str]]:
    save_file({name: first(x)[0].contiguous() for name, x in saved.items() if name != "input_ids"}, folder / "plain")
    return folder / "plain", ["--prompt", PROMPT]


def as_npy(saved: dict[str, Any], folder: Path) -> tuple[Path, list[str]]:
    for name, x in saved.items():
        array = x.numpy() if name == "input_ids" else first(x).float().numpy()
        np.save(folder / f"{name}.npy", np.asfortranarray(array) if name.endswith("mlp") else array)
    return folder, []


def as_msprobe(saved: dict[str, Any], folder: Path) -> tuple[Path, list[str]]:
    data = folder / "step0/proc4242/dump_tensor_data"
    data.mkdir(parents=True)
    for name, x in saved.items():
        module, part = ("model.embed_tokens", "input") if name == "input_ids" else (name, "output")
        torch.save(first(x), data / f"Module.{module}.SomeClass.forward.0.{part}.0.pt")
        torch.save(torch.zeros(3), data / f"Module.{module}.SomeClass.forward.1.{part}.0.pt")
    torch.save(saved["input_ids"], data / "Module.model.SomeClass.forward.0.kwargs.input_ids.pt")
    torch.save(torch.zeros(3), data / "Functional.linear.5.forward.output.0.pt")
    return folder, []


@pytest.mark.parametrize("write", [as_safetensors, as_npy, as_msprobe])
def test_each_kind_of_file_gives_one_verdict(
    tiny: Path, saved: dict[str, Any], write: Callable[..., Any], tmp_path: Path
) -> None:
    torch.save(saved, tmp_path / "hooks.pt")
    expected = validate(COMMAND, tiny, tmp_path / "hooks.pt")
    assert expected["passed"]
    assert listed(expected) == set(saved) - {"input_ids"}
    (tmp_path / "other").mkdir()
    golden, flags = write(saved, tmp_path / "other")
    assert validate(COMMAND, tiny, golden, *flags)["taps"] == expected["taps"]


@pytest.mark.parametrize(
    ("module", "weight", "scale"),
    [("self_attn", "o_proj", 0.95), ("mlp", "experts.3.down_proj", 0.8), ("input_layernorm", "", 0.95)],
)
def test_a_wrong_weight_is_found(
    tiny: Path, saved: dict[str, Any], module: str, weight: str, scale: float, tmp_path: Path
) -> None:
    model, module = shutil.copytree(tiny, tmp_path / "model"), f"model.layers.1.{module}"
    tensors = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    tensors[".".join(filter(None, [module, weight, "weight"]))] *= scale
    save_file(tensors, model / "model.safetensors")
    torch.save(saved, tmp_path / "hooks.pt")
    assert validate(COMMAND, model, tmp_path / "hooks.pt")["first_failure"] == module


def test_the_length_of_a_files_name_does_not_matter(tmp_path: Path) -> None:
    """PyTorch repeats the name inside the archive, where it decides what a search for the directory finds."""
    for length in range(15, 30):
        torch.save({"x": torch.ones(2)}, path := tmp_path / f"{'n' * length}.pt")
        subprocess.run([COMMAND, "diff", path, path], check=True)


class Touch:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[Any, ...]:
        return Path.touch, (self.path,)


def test_pickled_code_is_not_run(tiny: Path, saved: dict[str, Any], tmp_path: Path) -> None:
    torch.save(saved | {"object": Touch(tmp_path / "touched")}, tmp_path / "hooks.pt")
    assert validate(COMMAND, tiny, tmp_path / "hooks.pt")["passed"]
    assert not (tmp_path / "touched").exists()


def test_files_that_cannot_serve_are_explained(tiny: Path, saved: dict[str, Any], tmp_path: Path) -> None:
    torch.save(saved | {"input_ids": saved["input_ids"].repeat(2, 1)}, tmp_path / "batch.pt")
    torch.save(saved["input_ids"], tmp_path / "bare.pt")
    torch.save(saved | {"model": SimpleNamespace(keys=torch.ones(2))}, tmp_path / "object.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "batch.pt").read_bytes()[:5000])
    for rank in range(2):
        (tmp_path / f"ranks/step0/rank{rank}").mkdir(parents=True)
    for name, words in [
        ("batch.pt", "one sequence"),
        ("bare.pt", "a dict of tensors"),
        ("object.pt", "cannot be read"),
        ("cut.pt", "cannot be read"),
        ("ranks", "name one, such as"),
    ]:
        arguments = ["validate", "--device", "cpu", "--model", str(tiny), "--golden", str(tmp_path / name)]
        done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, check=False)
        assert (done.returncode, words in done.stderr) == (1, True), done.stderr
