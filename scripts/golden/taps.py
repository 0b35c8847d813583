"""Hooks that pass a transformers model's intermediates through an observer, under the engine's names."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Takes a tap's name and its value, `[tokens, ...]`, and returns the value to carry on with.
Observer = Callable[[str, Tensor], Tensor]

# The engine computes these two at once. They are observed apart, and joined into one tap afterwards.
GATE_UP, GATE_UP_PARTS = "mlp.gate_up_proj", ("mlp.gate_proj", "mlp.up_proj")


def layer_path(index: int) -> str:
    """The tap of a layer's output. Before layer 0 comes the embedding."""
    return f"model.layers.{index}" if index >= 0 else "model.embed_tokens"


def layer_taps(model: nn.Module, index: int) -> list[str]:
    """A layer's taps in the engine's order, which is not quite transformers'."""
    path = layer_path(index)
    norms = ["q_norm", "k_norm"] if hasattr(model.get_submodule(f"{path}.self_attn"), "q_norm") else []
    attention = ["q_proj", "k_proj", "v_proj", *norms, "q_rope", "k_rope", "attention", "o_proj"]
    sparse = hasattr(model.get_submodule(f"{path}.mlp"), "experts")
    names = [
        "input_layernorm",
        *(f"self_attn.{name}" for name in attention),
        "attention_residual",
        "post_attention_layernorm",
        *(["mlp.gate", "mlp.expert_ids", "mlp.expert_weights"] if sparse else [GATE_UP, "mlp.swiglu"]),
        "mlp",
    ]
    return [*(f"{path}.{name}" for name in names), path]


def observed_parts(tap: str) -> list[str]:
    """The names under which an observer sees `tap`, to be joined on the last axis."""
    return [tap.removesuffix(GATE_UP) + part for part in GATE_UP_PARTS] if tap.endswith(GATE_UP) else [tap]


class AfterLinear(TorchFunctionMode):
    """Passes the result of `F.linear` through `then`. A router has no module between its logits and its choice."""

    def __init__(self, then: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._then = then

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        return self._then(result) if func is nn.functional.linear else result


class Hooks(ExitStack):
    """Hooks on one model, removed on exit."""

    def __init__(self, model: nn.Module, observer: Observer) -> None:
        super().__init__()
        self._model, self._observer = model, observer

    def _observe(self, name: str, x: Tensor, head_dim: int | None = None) -> Tensor:
        """`x` is a batch of one sequence."""
        rows = x[0] if head_dim is None else x[0].reshape(x.shape[1], -1, head_dim)
        return self._observer(name, rows).reshape(x.shape)

    def _after(self, path: str, hook: Callable[..., Any]) -> None:
        self.enter_context(self._model.get_submodule(path).register_forward_hook(hook))

    def _before(self, path: str, hook: Callable[..., Any]) -> None:
        self.enter_context(self._model.get_submodule(path).register_forward_pre_hook(hook))

    def output(self, path: str, head_dim: int | None = None) -> None:
        self._after(path, lambda _module, _args, x: self._observe(path, x, head_dim))

    def input(self, path: str, name: str, head_dim: int | None = None) -> None:
        self._before(path, lambda _module, args: self._observe(name, args[0], head_dim))

    def _around(self, module: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> None:
        forward = module.forward

        def wrapped(*args: object, **kwargs: object) -> object:
            with context():
                return forward(*args, **kwargs)

        self.enter_context(patch.object(module, "forward", wrapped))

    def attention(self, path: str) -> None:
        module: Any = self._model.get_submodule(path)
        for name in ("q_proj", "k_proj", "v_proj", "q_norm", "k_norm"):
            if hasattr(module, name):
                self.output(f"{path}.{name}", module.head_dim)
        self.input(f"{path}.o_proj", f"{path}.attention", module.head_dim)
        self.output(f"{path}.o_proj")

        # RoPE is a plain function, on `[batch, heads, tokens, head_dim]`.
        source = sys.modules[type(module).__module__]
        rotate = source.apply_rotary_pos_emb

        def observed_rope(*args: object, **kwargs: object) -> list[Tensor]:
            rotated = zip(("q_rope", "k_rope"), rotate(*args, **kwargs), strict=True)
            return [self._observe(f"{path}.{name}", x.transpose(1, 2)).transpose(1, 2) for name, x in rotated]

        self._around(module, lambda: patch.object(source, "apply_rotary_pos_emb", observed_rope))

    def residual(self, norm: str, name: str) -> None:
        """The sum that `norm` reads. As with the engine's fused add and norm, a replacement comes too late for it."""

        def replace_in_place(_module: nn.Module, args: tuple[Tensor], _normed: Tensor) -> None:
            args[0].copy_(self._observe(name, args[0]))

        self._after(norm, replace_in_place)

    def mlp(self, path: str) -> None:
        if hasattr(self._model.get_submodule(path), "experts"):
            self._router(path)
        else:
            self.output(f"{path}.gate_proj")
            self.output(f"{path}.up_proj")
            self.input(f"{path}.down_proj", f"{path}.swiglu")
        self.output(path)

    def _router(self, path: str) -> None:
        def observe_choice(_module: nn.Module, args: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
            x, ids, weights = args
            return x, self._observer(f"{path}.expert_ids", ids), self._observer(f"{path}.expert_weights", weights)

        gate = f"{path}.gate"
        self._around(self._model.get_submodule(gate), lambda: AfterLinear(lambda x: self._observer(gate, x)))
        self._before(f"{path}.experts", observe_choice)


@contextmanager
def observed(model: nn.Module, observer: Observer) -> Iterator[None]:
    with Hooks(model, observer) as hooks, torch.no_grad():
        for path in ("model.embed_tokens", "model.norm", "lm_head"):
            hooks.output(path)
        for index, _ in enumerate(model.get_submodule("model.layers").children()):
            path = layer_path(index)
            hooks.output(f"{path}.input_layernorm")
            hooks.attention(f"{path}.self_attn")
            hooks.residual(f"{path}.post_attention_layernorm", f"{path}.attention_residual")
            hooks.output(f"{path}.post_attention_layernorm")
            hooks.mlp(f"{path}.mlp")
            hooks.output(path)
        yield
