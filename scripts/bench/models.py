"""The models of the race, in each side's format. What is missing is written beside the benchmark model."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from huggingface_hub import snapshot_download

from bench import slices
from bench.gguf_file import Weights, write_gguf
from bench.rows import GRANITE, SMOLLM2
from fixtures.quantised.formats import Awq, Format, Gptq

DOWNLOADS = {"granite": GRANITE, "smollm2": SMOLLM2}
# With the dtype that goes with their scales. The first is that of Qwen3-30B-A3B-GPTQ-Int4.
FORMATS: dict[str, tuple[Format, str]] = {"gptq": (Gptq(4, 128), "float16"), "awq": (Awq(128), "bfloat16")}


@dataclass(frozen=True)
class Model:
    folder: Path
    # In bf16.
    gguf: Path


def write_quantised(benchmark: Path, form: Format, dtype: str, out: Path) -> None:
    """As in published checkpoints, the head and the routers stay float."""

    def as_array(tensor: torch.Tensor) -> np.ndarray:
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.contiguous().view(torch.int16).numpy().view(ml_dtypes.bfloat16))
        return tensor.contiguous().numpy()

    def quantise(shard: Weights) -> Weights:
        stored: Weights = {}
        for name, weight in shard.items():
            if name.endswith("_proj.weight"):
                parts, _ = form.encode(torch.from_numpy(weight.astype(np.float32)))
                stored |= {name.removesuffix("weight") + part: as_array(tensor) for part, tensor in parts.items()}
            else:
                stored[name] = weight.astype(dtype)
        return stored

    floats = slices.qwen3(json.loads((benchmark / "config.json").read_text())["num_hidden_layers"])
    config = floats.config | {"torch_dtype": dtype, "quantization_config": form.config()}
    replace(floats, config=config).write(out, quantise)


def find_model(name: str, benchmark: Path) -> Model:
    folder, gguf = benchmark / name, benchmark / f"{name}.gguf"
    is_written = (folder / "config.json").is_file()
    if name == "qwen3":
        folder, gguf = benchmark, benchmark / "model.gguf"
    elif name in FORMATS:
        gguf = find_model("qwen3", benchmark).gguf
        if not is_written:
            write_quantised(benchmark, *FORMATS[name], folder)
    elif name in DOWNLOADS:
        folder = Path(snapshot_download(DOWNLOADS[name], allow_patterns=["config.json", "model*.safetensors*"]))
    elif not is_written:
        slices.qwen3_5().write(folder)
    if not gguf.is_file():
        write_gguf(folder, gguf)
    return Model(folder, gguf)
