"""The scripts' draft heads, and the command on the files that they and `torch.save` write."""

import json
import pickle
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_validate_command import COMMAND

import dump_golden
import train_draft_head
from fixtures import seeded_deepseek, seeded_heads
from fixtures.recipe import save
from golden.draft import eagle3_drafter, taps_of
from golden.model import streaming_model
from golden.weights import Weights

HEAD = seeded_heads.DATA / "tiny-eagle3"


def command(*arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([COMMAND, *map(str, arguments)], capture_output=True, text=True, check=False)


def checked_taps(model: Path, golden: Path, *flags: object) -> set[str]:
    result = command("validate", "--model", model, "--golden", golden, "--layers", 1, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return {tap["name"] for tap in json.loads(result.stdout)["taps"]}


def dump(model: Path, out: Path, *flags: object) -> Path:
    arguments = ["--model", model, "--prompt-ids", "5,90,17,31,44", "--layers", 1, "--out", out, *flags]
    dump_golden.main([*map(str, arguments)])
    return out


@pytest.mark.parametrize("case", seeded_heads.EAGLE3_CASES)
def test_our_eagle3_computes_what_the_packages_do(case: str, tiny: Path, tmp_path: Path) -> None:
    listing = json.loads((seeded_heads.DATA / "seeded-heads" / case / "model.json").read_text())
    shapes = {tensor["name"]: torch.Size(tensor["shape"]) for tensor in listing["tensors"]}
    tensors = {name: seeded_heads.SEEDED.tensor(name, shape).bfloat16() for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(listing["config"]))
    drafter = eagle3_drafter(tmp_path, streaming_model(tiny, Weights(tiny), torch.float32), torch.float32)
    ours = taps_of(drafter, load_file(seeded_heads.DATA / "golden" / "tiny-qwen3-moe.safetensors"), {})
    for name, expected in load_file(seeded_heads.DATA / "seeded-heads" / case / "taps.safetensors").items():
        torch.testing.assert_close(ours[name], expected, atol=1e-4, rtol=1e-4)


def test_a_dump_of_the_mtp_layer_passes(tmp_path: Path) -> None:
    model, recipe = tmp_path / "model", seeded_deepseek.RECIPE
    save(recipe, model)
    with pytest.raises(SystemExit, match="no MTP layer"):
        dump(model, tmp_path / "golden", "--draft-method", "mtp")
    tensors = load_file(model / "model.safetensors") | seeded_heads.mtp_tensors(seeded_deepseek.SEEDED, recipe)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    golden = dump(model, tmp_path / "golden", "--draft-method", "mtp")
    assert {"draft.2.mlp.expert_ids", "draft.2.lm_head"} <= checked_taps(model, golden, "--speculate", 2)


def test_a_head_is_read_from_a_pytorch_file_and_no_code_in_one_runs(tiny: Path, tmp_path: Path) -> None:
    head, marker = tmp_path / "head", tmp_path / "ran"
    head.mkdir()
    shutil.copy(HEAD / "config.json", head)
    path, state = head / "pytorch_model.bin", load_file(HEAD / "model.safetensors")
    state |= {"fc.weight": state["fc.weight"].float().T.contiguous().T, "t2d": torch.ones(768, dtype=torch.bool)}
    # The archive keeps the name that it was saved under, and this length misleads a reader of zip files.
    torch.save(state, tmp_path / "twenty-one-characters.bin")
    shutil.copy(tmp_path / "twenty-one-characters.bin", path)
    golden = dump(tiny, tmp_path / "golden", "--draft-model", head)
    assert {"draft.features", "draft.2.lm_head"} <= checked_taps(tiny, golden, "--draft-model", head)

    def refusal() -> str:
        result = command("generate", "--model", tiny, "--draft-model", head, "--prompt", "Hi")
        assert result.returncode == 1
        assert "pytorch_model.bin" in result.stderr
        return result.stderr

    class Toucher:
        def __reduce__(self) -> tuple[object, tuple[Path]]:
            return Path.touch, (marker,)

    path.write_bytes(path.read_bytes()[:-100])
    assert "cannot be read" in refusal()
    torch.save(state | {"fc.weight": torch.zeros(1).expand(40_000, 40_000)}, path)
    assert "but tensors of 64" in refusal()
    torch.save(state | {"fc.weight": Toucher()}, path, pickle_module=pickle)
    refusal()
    assert not marker.exists()
    for entries, problem in (
        ({"a/data.pkl": pickle.dumps({}), "b/data.pkl": pickle.dumps({})}, "several pickles"),
        ({"a/data/0": bytes(1 << 20)}, "it is compressed"),
    ):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in entries.items():
                archive.writestr(name, content)
        assert problem in refusal()


def test_training_writes_a_head_that_validates(tiny: Path, tmp_path: Path) -> None:
    texts, head = tmp_path / "texts.jsonl", tmp_path / "head"
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]
    texts.write_text(f'{{"text": "The capital of Peru is Lima."}}\r\n\r\n{json.dumps({"messages": chat})}', "utf-8-sig")
    arguments = ["--model", str(tiny), "--texts", str(texts), "--out", str(head), "--steps", "2"]
    train_draft_head.main(arguments)
    golden = dump(tiny, tmp_path / "golden", "--draft-model", head)
    assert "draft.2.hidden" in checked_taps(tiny, golden, "--draft-model", head)
    with pytest.raises(SystemExit, match="is not empty"):
        train_draft_head.main(arguments)
