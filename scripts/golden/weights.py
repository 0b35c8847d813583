"""A checkpoint's tensors, read one at a time."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from golden import DumpError

# What transformers keeps as one stacked tensor, and the per-expert matrices that most checkpoints hold instead.
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# transformers' names for the tensors that Granite's released files name otherwise.
RELEASED_NAMES = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}
# Where a checkpoint that also sees images keeps its text model.
TEXT_MODEL = "model.language_model."
FLOAT_TYPES = ("BF16", "F16", "F32")
FP8, FP8_SCALES = "F8_E4M3", "_scale_inv"
# Opening a file parses its whole header, but one that stays open keeps every page read from it resident. So files are
# opened again after this many values.
VALUES_PER_OPENING = 1 << 26


def shard_paths(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise DumpError(f"{folder} has neither {single.name} nor {index.name}; use a safetensors checkpoint")
    try:
        return sorted({folder / name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DumpError(f"{index} has no valid weight_map; download it again") from error


def fp8_block(folder: Path) -> list[int] | None:
    """The rows and columns that share a scale, if the checkpoint is block FP8, as DeepSeek's only release is."""
    try:
        quantization = json.loads((folder / "config.json").read_bytes())["quantization_config"]
        height, width = map(int, quantization["weight_block_size"])
        return [height, width] if quantization["quant_method"] == "fp8" and min(height, width) > 0 else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


class Weights:
    """Knows how tensors are stored, so that nothing else has to."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._block = folder, fp8_block(folder)
        self._paths: dict[str, Path] = {}
        self._shapes: dict[str, list[int]] = {}
        self._types: dict[str, str] = {}
        self._open: dict[Path, Any] = {}
        self._values_read = 0
        for path in shard_paths(folder):
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a mapping)
                        view = file.get_slice(name)
                        self._paths[name] = path
                        self._shapes[name], self._types[name] = view.get_shape(), view.get_dtype()
            except (OSError, SafetensorError) as error:
                raise DumpError(f"cannot read {path} ({error}); download it again") from error

    def stored_name(self, parameter: str) -> str:
        if f"{TEXT_MODEL}norm.weight" in self._paths and parameter.startswith("model."):
            return TEXT_MODEL + parameter.removeprefix("model.")
        for own, released in RELEASED_NAMES.items():
            if parameter.endswith(own) and parameter not in self._paths:
                return parameter.removesuffix(own) + released
        return parameter

    def is_fp16(self, name: str) -> bool:
        return self._types[self.stored_name(name)] == "F16"

    def check(self, name: str, shape: list[int]) -> None:
        if name not in self._paths:
            raise DumpError(f"{self._folder} has no tensor {name}; check that config.json belongs to these weights")
        where = f"{name} in {self._paths[name]}"
        if self._types[name] == FP8 and self._block and len(shape) == len(self._block):
            self.check(name + FP8_SCALES, [-(-size // step) for size, step in zip(shape, self._block, strict=True)])
        elif self._types[name] not in FLOAT_TYPES:
            raise DumpError(f"{where} is {self._types[name]}; use the model's bf16 or fp16 checkpoint")
        if self._shapes[name] != shape:
            raise DumpError(
                f"{where} is {self._shapes[name]}, but config.json implies {shape}; "
                "check that both come from one checkpoint"
            )

    def check_experts(self, name: str, shape: list[int]) -> None:
        if name in self._paths or name.rpartition(".")[2] not in EXPERT_PARTS:
            self.check(name, shape)
            return
        experts, rows, columns = shape
        for expert in range(experts):
            parts = expert_part_names(name, expert)
            for part in parts:
                self.check(part, [rows // len(parts), columns])

    def _file(self, name: str, shape: list[int]) -> Any:  # noqa: ANN401 (safetensors names no type for it)
        """The open file that holds `name`, of which a part of `shape` is about to be read."""
        if self._values_read > VALUES_PER_OPENING:
            self._open, self._values_read = {}, 0
        self._values_read += math.prod(shape)
        path = self._paths[name]
        if path not in self._open:
            self._open[path] = safe_open(path, "pt")
        return self._open[path]

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor: torch.Tensor = self._file(name, self._shapes[name]).get_tensor(name)
        if self._types[name] == FP8 and self._block:
            rows, columns = (torch.arange(size) // step for size, step in zip(tensor.shape, self._block, strict=True))
            # Rounded as the engine holds it, so that the f32 run and the engine have the same weights.
            tensor = (tensor.float() * self.read(name + FP8_SCALES, torch.float32)[rows][:, columns]).bfloat16()
        return tensor.to(dtype)

    def read_expert(self, name: str, expert: int, dtype: torch.dtype) -> torch.Tensor:
        """One expert's matrix out of the stack `name`, whether or not the files hold it stacked."""
        if name not in self._paths:
            return torch.cat([self.read(part, dtype) for part in expert_part_names(name, expert)])
        tensor: torch.Tensor = self._file(name, self._shapes[name][1:]).get_slice(name)[expert]
        return tensor.to(dtype)


def expert_part_names(stack: str, expert: int) -> list[str]:
    path, _, leaf = stack.rpartition(".")
    return [f"{path}.{expert}.{part}.weight" for part in EXPERT_PARTS[leaf]]
