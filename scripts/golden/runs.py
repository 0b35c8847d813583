"""The f32 run that gives the golden values, and the low-precision runs that give their noise floors."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from golden.taps import layer_path, linear_layers, observed, observed_parts

# Over fewer tokens than this, a narrow tap such as the expert weights can round luckily and get too low a floor.
MIN_NOISE_TOKENS = 16

# The relative L2 error of rounding a tensor once, as a share of its dtype's epsilon.
ONE_ROUNDING = 0.21

# Scaled by each of these, values round differently. None is above 1, so that nothing overflows.
REDRAW_SCALES = [2 ** -(draw / 5) for draw in range(1, 5)]

# transformers keeps these in f32, where the card's delta rule takes only bf16.
ROUNDED_ON_THE_CARD = ("linear_attn.q_norm", "linear_attn.k_norm")

Ids = list[int]


def state_path(layer: int) -> str:
    return f"{layer_path(layer)}.linear_attn.state"


class Decoder:
    """Runs one sequence a step at a time, on transformers' KV cache."""

    def __init__(self, model: nn.Module) -> None:
        self.steps: list[Ids] = []
        self._model = model
        self._cache: Any = None

    def step(self, ids: Ids) -> int:
        """Returns the greedy next token."""
        output = self._model(torch.tensor([ids]), cache=self._cache, use_cache=True)
        self._cache = output.cache
        self.steps.append(ids)
        return int(output.logits[0, -1].argmax())

    def states(self) -> dict[str, Tensor]:
        """Views of each linear layer's recurrent state as the engine holds it, `[1, heads, value, key]`."""
        return {state_path(index): self._cache.get_recurrent_state(index).mT for index in linear_layers(self._model)}


@dataclass(frozen=True)
class Golden:
    """The f32 run. Its first `tokens` rows are the dump's; any more serve only the noise floors."""

    steps: list[Ids]
    tokens: int
    values: dict[str, Tensor]
    # The steps after which the states are kept: the prompt's, and the dump's last. `values` has a row for each.
    state_steps: list[int]

    def tap(self, name: str) -> Tensor:
        parts = [self.values[part][: self.tokens] for part in observed_parts(name)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


def padding_tokens(tokens: int) -> int:
    return max(MIN_NOISE_TOKENS - tokens, 0)


def run_golden(model: nn.Module, prompt: Ids, decode_steps: int, taps: Collection[str]) -> Golden:
    pieces: dict[str, list[Tensor]] = {part: [] for tap in taps for part in observed_parts(tap)}

    def record(name: str, x: Tensor) -> Tensor:
        if name in pieces:
            pieces[name].append(x.clone())
        return x

    decoder, tokens = Decoder(model), len(prompt) + decode_steps
    state_steps, ids = sorted({0, decode_steps}), prompt
    with observed(model, record):
        for step in range(1 + decode_steps):
            ids = [decoder.step(ids)]
            if step in state_steps:
                for name, state in decoder.states().items():
                    record(name, state)
        if padding := padding_tokens(tokens):
            vocab_size = pieces["lm_head"][0].shape[-1]
            decoder.step(torch.randint(vocab_size, (padding,), generator=torch.Generator().manual_seed(0)).tolist())
    return Golden(decoder.steps, tokens, {name: torch.cat(pieces.pop(name)) for name in list(pieces)}, state_steps)


def squared_norms(x: Tensor) -> Tensor:
    """One for each token."""
    norms: Tensor = torch.linalg.vector_norm(x.flatten(1), dim=1).double().square()
    return norms


def ratio(squared_error: Tensor, squared_norm: Tensor) -> Tensor:
    """Values that are all zero count as exact."""
    return torch.where(squared_norm == 0, 0, squared_error / squared_norm)


def rounding_of_terms(before: Tensor, after: Tensor, dtype: torch.dtype) -> Tensor:
    """Each token's expected squared error in the sum `after`, from rounding `before` and what was added to it."""
    return (ONE_ROUNDING * torch.finfo(dtype).eps) ** 2 * (squared_norms(before) + squared_norms(after - before))


def rescaled_sums(config: PreTrainedConfig) -> dict[str, str]:
    """The taps of a residual stream that the engine holds in other units, each with the one before it."""
    if getattr(config, "residual_multiplier", 1) == 1:
        return {}
    stream = [layer_path(-1)]
    for layer in map(layer_path, range(config.num_hidden_layers)):
        stream += [f"{layer}.attention_residual", layer]
    return {after: before for before, after in pairwise(stream)}


class Noise:
    """How far one low-precision run strays from the golden one."""

    def __init__(self, model: PreTrainedModel, golden: Golden, *, isolated: bool) -> None:
        self._golden, self._isolated = golden, isolated
        self._squared_errors: dict[str, list[Tensor]] = defaultdict(list)
        self._position = 0
        self._rescaled_sums = rescaled_sums(model.config) if isolated else {}
        decoder = Decoder(model)
        with observed(model, self._compare):
            for step, ids in enumerate(self._steps()):
                decoder.step(ids)
                self._position += len(ids)
                self._round_states(decoder.states(), step)

    def _round_states(self, states: dict[str, Tensor], step: int) -> None:
        """Most CANN releases keep a state in bf16 between steps. Those that are golden here are measured."""
        for name, state in states.items():
            state.copy_(state.bfloat16())
            if name in self._golden.values and step in self._golden.state_steps:
                expected = self._golden.values[name][self._golden.state_steps.index(step)]
                self._squared_errors[name].append(squared_norms(state - expected))

    def _steps(self) -> list[Ids]:
        return self._golden.steps

    def _compare(self, name: str, x: Tensor) -> Tensor:
        if name not in self._golden.values:
            return x
        rows = slice(self._position, self._position + len(x))
        expected = self._golden.values[name][rows]
        if not x.is_floating_point():
            return expected
        dtype = torch.bfloat16 if name.endswith(ROUNDED_ON_THE_CARD) else x.dtype
        errors = squared_norms(x.to(dtype).float() - expected)
        # Where two huge terms cancel, the error is how just those two round, and in other units they round otherwise.
        if (before := self._rescaled_sums.get(name)) in self._golden.values:
            errors = errors.maximum(rounding_of_terms(self._golden.values[before][rows], expected, x.dtype))
        self._squared_errors[name].append(errors)
        return (expected if self._isolated else x).to(dtype).to(x.dtype)

    def floors(self, tap: str) -> tuple[float, float]:
        """Relative L2 of the whole tap, and of its worst token."""
        parts, own = observed_parts(tap), self._golden.tokens
        if not self._golden.values[parts[0]].is_floating_point():
            return 0.0, 0.0
        errors = torch.stack([torch.cat(self._squared_errors[part]) for part in parts]).sum(0)
        norms = torch.stack([squared_norms(self._golden.values[part]) for part in parts]).sum(0)
        per_token = ratio(errors, norms)
        # Trained models give their first token a few huge values. The whole tensor's ratio is then just how those few
        # happened to round, so it is not allowed below a typical token's.
        whole = [ratio(errors[:own].sum(), norms[:own].sum()), per_token.mean()]
        return float(torch.stack(whole).max().sqrt()), float(per_token.max().sqrt())


class Redraw(Noise):
    """Another draw of the accumulated error: the f32 `model` with each tap rounded to `dtype` in units of 1 / `scale`.

    Where a few huge values later cancel, or one sharp softmax decides, the error is how just a few values happened to
    round. One run can then be several times luckier than a sound device.
    """

    def __init__(self, model: PreTrainedModel, golden: Golden, dtype: torch.dtype, scale: float) -> None:
        self._dtype, self._scale = dtype, scale
        super().__init__(model, golden, isolated=False)

    def _steps(self) -> list[Ids]:
        """In f32 the steps make no difference, and one pass reads the weights once."""
        return [[token for step in self._golden.steps for token in step]]

    def _round_states(self, states: dict[str, Tensor], step: int) -> None:
        """One pass has no state between steps."""

    def _compare(self, name: str, x: Tensor) -> Tensor:
        if x.is_floating_point() and name != layer_path(-1):
            x = (x * self._scale).to(self._dtype).float() / self._scale
        return super()._compare(name, x)
