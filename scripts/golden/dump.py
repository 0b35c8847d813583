"""Choosing the taps, running the model and writing the files."""

import json
import math
import os
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import tqdm  # type: ignore[import-untyped]

from golden import DumpError
from golden.draft import MakeDrafter, record_head
from golden.model import EMBEDDING, describe, describe_grouped_routing, streaming_model
from golden.probes import Probe, probe_experts
from golden.runs import REDRAW_SCALES, Ids, Noise, Redraw, padding_tokens, run_golden, state_path
from golden.taps import layer_path, layer_taps, linear_layers, mlp_of
from golden.weights import Weights

FORMAT, VERSION = "ascend-llm-golden", "2"
RAW_ATTENTION_TAP = "model.layers.0.attention_residual"


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` only if all goes well."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # safetensors makes its files private, whatever the umask.
            partial.touch()
            mode = partial.stat().st_mode
            yield partial
            partial.chmod(mode)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise DumpError(f"cannot write {path}: {error}") from error


@dataclass(frozen=True)
class Dump:
    tensors: dict[str, Tensor]
    metadata: dict[str, str]

    def write(self, path: Path) -> None:
        with atomically(path) as partial:
            save_file(self.tensors, partial, self.metadata)

    def write_raw_attention(self, folder: Path) -> None:
        ids = self.tensors["token_ids"].tolist()
        bits = self.tensors[RAW_ATTENTION_TAP].bfloat16().view(torch.int16).numpy()
        with atomically(folder / "token_ids.bin") as ids_file, atomically(folder / "final_out.bin") as out_file:
            ids_file.write_bytes(struct.pack(f"<{len(ids) + 1}i", len(ids), *ids))
            out_file.write_bytes(bits.astype("<i2").tobytes())


def check_request(config: Any, prompt: Ids, decode_steps: int, layers: Collection[int]) -> None:  # noqa: ANN401
    if not prompt:
        raise DumpError("the prompt has no tokens; give at least one")
    if outside := [token for token in prompt if not 0 <= token < config.vocab_size]:
        raise DumpError(f"token id {outside[0]} is outside the vocabulary; use 0 to {config.vocab_size - 1}")
    if missing := [layer for layer in layers if not 0 <= layer < config.num_hidden_layers]:
        raise DumpError(f"the model has no layer {missing[0]}; use 0 to {config.num_hidden_layers - 1}")
    rope = config.rope_parameters
    stretched = rope.get("original_max_position_embeddings", 0) * rope["factor"] if rope["rope_type"] == "yarn" else 0
    context, tokens = max(config.max_position_embeddings, int(stretched)), len(prompt) + decode_steps
    if tokens > context:
        raise DumpError(f"the prompt and decode steps make {tokens} tokens, but the context is {context}; use fewer")


def stored_taps(model: nn.Module, num_layers: int, layers: Collection[int], read: Collection[str] = ()) -> list[str]:
    """Those of `layers`, those that lead into them, and any that a draft head will `read`."""
    taps = [layer_path(-1)]
    for index in range(num_layers):
        is_input = index + 1 in layers or index + 1 == num_layers or layer_path(index) in read
        taps += [
            tap
            for tap in layer_taps(model, index)
            if index in layers or tap.endswith(".expert_ids") or (is_input and tap == layer_path(index))
        ]
    return [*taps, "model.norm", "lm_head"]


def checked_floor(floor: float, tap: str, precision: str) -> float:
    if not math.isfinite(floor):
        raise DumpError(f"transformers gives NaN or Inf at {tap}, in f32 or {precision}; check the weights up to there")
    return float(f"{floor:.4g}")


def noise_floors(tap: str, runs: dict[str, list[Noise]], precision: str) -> dict[str, float]:
    floors = {}
    for kind, draws in runs.items():
        checked = [[checked_floor(floor, tap, precision) for floor in draw.floors(tap)] for draw in draws]
        floors[kind], floors[f"{kind}_worst_token"] = map(max, zip(*checked, strict=True))
    return floors


class Dumper:
    """Makes dumps of the checkpoint in `folder`. What does not depend on the prompt is worked out once."""

    def __init__(self, folder: Path, weights: Weights) -> None:
        self._model = streaming_model(folder, weights, torch.float32)
        # The engine runs linear attention in bf16 whatever the files hold.
        is_fp16 = weights.is_fp16(EMBEDDING) and not linear_layers(self._model)
        self._precision, self._dtype = ("fp16", torch.float16) if is_fp16 else ("bf16", torch.bfloat16)
        self._low = streaming_model(folder, weights, self._dtype)
        self._probes: dict[int, Probe] = {}

    @contextmanager
    def _progress(self, total: int) -> Iterator[Callable[[], object]]:
        """A bar that moves whenever a layer has run, or when what is yielded is called."""
        with tqdm(total=total, unit="layer", disable=None, leave=False) as bar, ExitStack() as hooks:

            def advance(*_: object) -> None:
                bar.update()

            for layer in (*self._model.model.layers, *self._low.model.layers):
                hooks.enter_context(layer.register_forward_hook(advance))
            yield advance

    def dump(
        self, prompt: Ids, decode_steps: int, layers: Collection[int] | None = None, head: MakeDrafter | None = None
    ) -> Dump:
        """Keeps the taps of `layers`, or of all layers, and those of a draft `head`."""
        model, precision = self._model, self._precision
        num_layers = model.config.num_hidden_layers
        layers = range(num_layers) if layers is None else sorted(set(layers))
        check_request(model.config, prompt, decode_steps, layers)
        drafters = (head(model, torch.float32), head(self._low, self._dtype)) if head else None
        taps = stored_taps(model, num_layers, layers, drafters[0].inputs if drafters else ())
        # A layer's output has an isolated floor only if both its terms are golden, even where they are not stored.
        outputs = set(map(layer_path, range(num_layers))).intersection(taps)
        terms = [f"{output}.{term}" for output in outputs for term in ("attention_residual", "mlp")]
        states = [state_path(index) for index in linear_layers(model) if index in layers]
        sparse = [index for index in layers if hasattr(mlp_of(model.model.layers[index]), "experts")]
        unprobed = [index for index in sparse if index not in self._probes]

        steps = [len(prompt), *[1] * decode_steps]
        passes = 3 * (len(steps) + bool(padding_tokens(sum(steps)))) + len(REDRAW_SCALES)
        with self._progress(passes * num_layers + len(unprobed)) as advance:
            golden = run_golden(model, prompt, decode_steps, [*taps, *terms, *states])
            redraws = [Redraw(model, golden, self._dtype, scale) for scale in REDRAW_SCALES]
            runs = {
                "isolated": [Noise(self._low, golden, isolated=True)],
                "accumulated": [Noise(self._low, golden, isolated=False), *redraws],
            }
            for index in unprobed:
                self._probes[index] = probe_experts(model, self._low, self._dtype, index)
                advance()
        probes = {f"{layer_path(index)}.mlp": self._probes[index] for index in sparse}

        ids = [token for step in golden.steps for token in step][: golden.tokens]
        tensors = {"token_ids": torch.tensor(ids)} | {tap: golden.tap(tap) for tap in taps}
        floors = {tap: noise_floors(tap, runs, precision) for tap in taps}
        for tap, (value, own) in record_head(*drafters, tensors).items() if drafters else ():
            tensors[tap], floors[tap] = value, {key: checked_floor(own[key], tap, precision) for key in own}

        described = {
            "model": describe(model),
            "steps": steps,
            "layers": list(layers),
            "taps": [{"name": tap, **floors[tap]} for tap in floors],
            "probes": {block: checked_floor(probe.floor, block, precision) for block, probe in probes.items()},
        }
        if states:
            stepwise = {kind: draws[:1] for kind, draws in runs.items()}
            described["states"] = [{"name": state, **noise_floors(state, stepwise, precision)} for state in states]
        if routing := describe_grouped_routing(model, layers):
            routing["biases"] |= drafters[0].choice_biases() if drafters else {}
            described["grouped_routing"] = routing
        metadata = {
            "format": FORMAT,
            "version": VERSION,
            "noise_dtype": precision,
            "producer": f"transformers {transformers.__version__}, torch {torch.__version__}",
        } | {key: json.dumps(value, separators=(",", ":")) for key, value in described.items()}
        tensors |= {state: golden.values[state] for state in states}
        for block, probe in probes.items():
            tensors |= probe.tensors(block)
        stored = {name: (x if x.is_floating_point() else x.int()).contiguous() for name, x in tensors.items()}
        return Dump(stored, metadata)


def make_dump(folder: Path, prompt: Ids, decode_steps: int, layers: Collection[int] | None = None) -> Dump:
    return Dumper(folder, Weights(folder)).dump(prompt, decode_steps, layers)
