"""A draft head's taps: two successive drafts from every token, made from the target's golden hidden states."""

import json
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from golden import DumpError
from golden.model import CORRECTION_BIAS, first_line, stream_weights
from golden.runs import MIN_NOISE_TOKENS, ratio, squared_norms
from golden.taps import Hooks, Observer, layer_path
from golden.weights import Weights
from heads.eagle3 import Eagle3, Eagle3Config
from heads.head import drafts
from heads.mtp import Mtp

HEAD_FILES = ["config.json", "model.safetensors", "pytorch_model.bin"]
DEPTHS = (1, 2)
ROUTER_TAPS = ("mlp.gate", "mlp.expert_ids", "mlp.expert_weights")

Floors = dict[str, float]


@dataclass(frozen=True)
class Drafter:
    """A head in one dtype, with the embedding and the output head that it uses."""

    head: Any
    embedding: Callable[[Tensor], Tensor]
    lm_head: Callable[[Tensor], Tensor]
    # The target's taps that it reads.
    inputs: list[str]
    dtype: torch.dtype
    # Its layer, if that has experts.
    sparse_layer: Any = None

    def run(self, target: Mapping[str, Tensor], observer: Observer) -> None:
        """Past the end of the sequence, the tokens that it is given are those of the start again."""
        depth = 0

        def observe(name: str, x: Tensor) -> Tensor:
            return observer(f"draft.{depth}.{name}", x)

        taps = [target[name][None].to(self.dtype) for name in self.inputs]
        embeddings = (self.embedding(target["token_ids"].long().roll(-shift)[None]) for shift in DEPTHS)
        layer = self.sparse_layer or nn.Identity()
        with Hooks(layer, lambda name, x: observe(name, x) if name in ROUTER_TAPS else x) as hooks, torch.no_grad():
            if self.sparse_layer:
                hooks.mlp(self.sparse_layer.mlp, "mlp")
            states = drafts(self.head, observer("draft.features", self.head.features(taps)[0])[None], embeddings)
            for depth in DEPTHS:  # noqa: B007 (`observe` reads it)
                hidden = next(states)
                hidden[0] = observe("hidden", hidden[0])
                observe("lm_head", self.lm_head(self.head.before_logits(hidden))[0])

    def choice_biases(self) -> dict[str, list[float]]:
        """What the dump's `grouped_routing` needs for the head's router, if that is grouped."""
        bias = getattr(self.sparse_layer.mlp.gate, CORRECTION_BIAS, None) if self.sparse_layer else None
        return {} if bias is None else {f"draft.{depth}.mlp": bias.tolist() for depth in DEPTHS}


# Gives the head for a target that streams its weights in some dtype.
MakeDrafter = Callable[[Any, torch.dtype], Drafter]


def mtp_drafter(weights: Weights, target: Any, dtype: torch.dtype) -> Drafter:  # noqa: ANN401
    with torch.device("meta"):
        head = Mtp(target)
    head.layer.to(dtype).eval()
    try:
        stream_weights(head.layer, weights, dtype, head.stored_name)
    except DumpError as error:
        raise DumpError(f"the model has no MTP layer that fits: {error}") from error
    block = head.layer.mtp_block
    sparse = block if hasattr(block.mlp, "experts") else None
    return Drafter(head, target.get_input_embeddings(), target.lm_head, ["model.norm"], dtype, sparse)


def eagle3_drafter(folder: Path, target: Any, dtype: torch.dtype) -> Drafter:  # noqa: ANN401
    try:
        raw = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        head = Eagle3(Eagle3Config.parse(raw, target.config.num_hidden_layers))
        path = folder / "model.safetensors"
        stored = (
            load_file(path) if path.exists() else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        )
        state = {name.replace("layers.0.", "midlayer."): tensor.to(dtype) for name, tensor in stored.items()}
        for parameter in head.parameters():
            parameter.data = parameter.data.to(dtype)
        head.load_state_dict({name: state[name] for name in head.state_dict()})
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, SafetensorError, pickle.PickleError) as error:
        raise DumpError(f"cannot read {folder} as an EAGLE3 head: {first_line(error)}") from error
    layer, taps, config = head.config.layer, head.config.taps, target.config
    if (layer.hidden_size, layer.vocab_size) != (config.hidden_size, config.vocab_size) or not (
        0 <= taps[0] <= taps[-1] <= config.num_hidden_layers
    ):
        raise DumpError(f"{folder} is a head for a model of other sizes; use one that was trained for this model")
    embedding, lm_head = state.get("embed_tokens.weight"), state.get("lm_head.weight")
    return Drafter(
        head.eval(),
        (lambda ids: target.get_input_embeddings()(ids) * getattr(config, "embedding_multiplier", 1))
        if embedding is None
        else embedding.__getitem__,
        (lambda x: target.lm_head(x) / getattr(config, "logits_scaling", 1))
        if lm_head is None
        else lambda x: nn.functional.linear(x, lm_head),
        [layer_path(tap - 1) for tap in taps],
        dtype,
    )


def floors_of(kind: str, low: Tensor, golden: Tensor) -> Floors:
    """Relative L2 of the whole tap and of its worst token, under the dump's keys for this `kind` of run."""
    errors, norms = squared_norms(low.float() - golden), squared_norms(golden.float())
    per_token = ratio(errors, norms)
    whole = max(ratio(errors.sum(), norms.sum()), per_token.mean())
    return {kind: float(whole.sqrt()), f"{kind}_worst_token": float(per_token.max().sqrt())}


def taps_of(drafter: Drafter, target: Mapping[str, Tensor], forced: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What `drafter` computes, when it carries on with the values in `forced`."""
    taps = {}

    def record(name: str, x: Tensor) -> Tensor:
        taps[name] = x.clone()
        return forced.get(name, x).to(x.dtype)

    drafter.run(target, record)
    return taps


def record_head(exact: Drafter, low: Drafter, target: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Floors]]:
    """Each tap's golden value and noise floors, in order. `target` holds `token_ids` and the head's inputs."""
    tokens = len(target["token_ids"])
    rows = torch.arange(max(tokens, MIN_NOISE_TOKENS)) % tokens
    longer = {name: target[name][rows] for name in ("token_ids", *exact.inputs)}
    golden = taps_of(exact, longer, {})
    choices = {name: value for name, value in golden.items() if not value.is_floating_point()}
    runs = {"isolated": taps_of(low, longer, golden), "accumulated": taps_of(low, longer, choices)}
    recorded = {}
    for name, value in taps_of(exact, target, {}).items():
        floors: Floors = {}
        for kind, run in runs.items():
            floors |= floors_of(kind, golden[name] if name in choices else run[name], golden[name])
        recorded[name] = value, floors
    return recorded
