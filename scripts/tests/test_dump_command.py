"""The command line: what it writes, and what it refuses."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from dump_golden import layer_list, main
from fixtures.quantised.formats import Fp8

OUT = Path("out.safetensors")


@pytest.fixture(autouse=True)
def model(tiny: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """A copy to damage, in an otherwise empty working directory."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(tiny, tmp_path / "model")


def run(arguments: str) -> None:
    main(shlex.split(f"--model ./model --out {OUT} {arguments}"))


def refusal(arguments: str, capsys: pytest.CaptureFixture[str]) -> str:
    before = set(Path().rglob("*"))
    with pytest.raises(SystemExit) as stop:
        run(arguments)
    assert stop.value.code
    assert set(Path().rglob("*")) == before
    [message] = [line for line in f"{capsys.readouterr().err}\n{stop.value.code}".splitlines() if "error: " in line]
    return message


def test_a_text_prompt_is_continued_and_written(model: Path) -> None:
    run("--prompt 'The capital of France is' --decode-steps 1 --layers 0 --raw-attention raw")
    vocabulary = json.loads((model / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    ids = load_file(OUT)["token_ids"].tolist()
    assert "".join({id_: text for text, id_ in vocabulary.items()}[id_] for id_ in ids).startswith(
        "TheĠcapitalĠofĠFranceĠisĠP"
    )
    assert Path("raw/token_ids.bin").stat().st_size == 4 + 4 * len(ids)
    assert Path("raw/final_out.bin").stat().st_size == 2 * 128 * len(ids)
    assert OUT.stat().st_mode == Path("raw/final_out.bin").stat().st_mode


def test_layer_ranges_include_both_ends() -> None:
    assert layer_list("3-5, 0,4") == [0, 3, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "--prompt --prompt-ids is required"),
        ("--prompt a --prompt-ids 1", "not allowed with"),
        ("--prompt ''", "no tokens"),
        ("--prompt-ids 1,,2", "'' is not a whole number"),
        ("--prompt-ids 1,768", "use 0 to 767"),
        ("--prompt-ids 1 --decode-steps -1", "'-1' is not a whole number"),
        ("--prompt-ids 1 --decode-steps 4096", "the context is 4096"),
        ("--prompt-ids 1 --layers 3-1", "rising range"),
        ("--prompt-ids 1 --layers 2-4", "no layer 4"),
        ("--prompt-ids 1 --layers 1 --raw-attention raw", "needs layer 0"),
        ("--prompt-ids 1 --model ./absent", "is not a folder"),
        ("--prompt-ids 1 --model .", "config.json"),
        ("--prompt-ids 1 --out model", "not a regular file"),
        ("--prompt-ids 1 --out model/model.safetensors", "a checkpoint's own files"),
        ("--prompt-ids 1 --out model/config.json/out", "not a writable folder"),
    ],
)
def test_bad_arguments(arguments: str, expected: str, capsys: pytest.CaptureFixture[str]) -> None:
    assert expected in refusal(arguments, capsys)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"model_type": "gpt2"}, "use one of qwen3_moe"),
        ({"quantization_config": {"quant_method": "awq"}}, "is quantised"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 5}, "no tensor model.layers.4."),
        ({"moe_intermediate_size": 32}, "is [64, 128], but config.json implies [32, 128]"),
    ],
)
def test_bad_configs(model: Path, change: dict[str, object], expected: str, capsys: pytest.CaptureFixture[str]) -> None:
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert expected in refusal("--prompt-ids 1", capsys)


def test_a_byte_order_mark_changes_nothing(model: Path) -> None:
    run("--prompt Hi --decode-steps 0 --layers 0")
    clean = {name: x.clone() for name, x in load_file(OUT).items()}
    path = model / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    run("--prompt Hi --decode-steps 0 --layers 0")
    assert all(x.equal(clean[name]) for name, x in load_file(OUT).items())


def test_missing_and_cut_files(model: Path, capsys: pytest.CaptureFixture[str]) -> None:
    (model / "tokenizer.json").unlink()
    assert "use --prompt-ids" in refusal("--prompt a", capsys)
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "download it again" in refusal("--prompt-ids 1", capsys)
    weights.unlink()
    assert "has neither model.safetensors" in refusal("--prompt-ids 1", capsys)


def test_a_nan_is_named_and_not_stored(tiny: Path, model: Path, capsys: pytest.CaptureFixture[str]) -> None:
    tensors = {name: x.clone() for name, x in load_file(tiny / "model.safetensors").items()}
    tensors["model.layers.2.self_attn.o_proj.weight"][0, 0] = float("nan")
    save_file(tensors, model / "model.safetensors")
    assert "NaN or Inf at model.layers.2.self_attn.o_proj" in refusal("--prompt-ids 1 --decode-steps 0", capsys)


def test_a_failed_write_keeps_the_old_dump(monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]) -> None:
    def fill_the_disk(_tensors: object, path: Path, _metadata: object) -> None:
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr("golden.dump.save_file", fill_the_disk)
    OUT.write_text("old")
    assert "No space left" in refusal("--prompt-ids 1 --decode-steps 0", capsys)
    assert OUT.read_text() == "old"


def test_an_fp8_checkpoint_dumps_like_its_widened_copy(model: Path) -> None:
    stored, widened = {}, load_file(model / "model.safetensors")
    for name, weight in list(widened.items()):
        if name.endswith("_proj.weight"):
            tensors, values = Fp8().encode(weight.float())
            stored |= {name.removesuffix("weight") + part: tensor for part, tensor in tensors.items()}
            widened[name] = values.bfloat16()
    assert stored
    save_file(widened, model / "model.safetensors")
    run("--prompt-ids 1,2,3")
    expected = {name: tensor.clone() for name, tensor in load_file(OUT).items()}

    save_file(widened | stored, model / "model.safetensors")
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": Fp8().config()}
    (model / "config.json").write_text(json.dumps(config))
    run("--prompt-ids 1,2,3")
    assert all(tensor.equal(expected[name]) for name, tensor in load_file(OUT).items())
