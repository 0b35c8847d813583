"""Hooks that pass a transformers model's intermediates through an observer, under the engine's names."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Takes a tap's name and its value, `[tokens, ...]`, and returns the value to carry on with.
Observer = Callable[[str, Tensor], Tensor]

# The engine computes these two at once. They are observed apart, and joined into one tap afterwards.
GATE_UP, GATE_UP_PARTS = ".gate_up_proj", (".gate_proj", ".up_proj")
MATRIX_AXES = 2
SHARED_GATE, SHARED_WEIGHT = "shared_expert_gate", "shared_expert_weight"

GATED_ATTENTION_TAPS = (
    *("query", "k_proj", "v_proj", "q_norm", "k_norm", "q_rope", "k_rope"),
    *("attention", "output_gate", "gated", "o_proj"),
)
DELTA_NET_INPUTS = ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z", "in_proj_b", "in_proj_a")
DELTA_NET_TAPS = (
    *(*DELTA_NET_INPUTS, "q_conv", "k_conv", "v_conv", "q_norm", "k_norm"),
    *("beta", "log_decay", "attention", "norm", "out_proj"),
)


def layer_path(index: int) -> str:
    """The tap of a layer's output. Before layer 0 comes the embedding."""
    return f"model.layers.{index}" if index >= 0 else "model.embed_tokens"


def linear_layers(model: nn.Module) -> list[int]:
    layers = model.get_submodule("model.layers").children()
    return [index for index, layer in enumerate(layers) if hasattr(layer, "linear_attn")]


def mixer_taps(layer: Any) -> list[str]:  # noqa: ANN401 (its attributes depend on the architecture)
    if hasattr(layer, "linear_attn"):
        return [f"linear_attn.{name}" for name in DELTA_NET_TAPS]
    return [f"self_attn.{name}" for name in attention_taps(layer.self_attn)]


def attention_taps(module: Any) -> list[str]:  # noqa: ANN401 (as above)
    if is_gated(module):
        return [*GATED_ATTENTION_TAPS]
    if is_latent(module):
        low_rank = ["q_a_proj", "q_a_layernorm"] if module.q_lora_rank else []
        inputs = [*low_rank, "q_plain", "kv_latent", "kv_a_layernorm"]
    else:
        inputs = ["q_proj", "k_proj", "v_proj", *(["q_norm", "k_norm"] if hasattr(module, "q_norm") else [])]
    return [*inputs, "q_rope", "k_rope", "attention", "o_proj"]


def is_latent(attention: nn.Module) -> bool:
    return hasattr(attention, "kv_lora_rank")


def is_gated(attention: Any) -> bool:  # noqa: ANN401
    return hasattr(attention.config, "linear_num_key_heads")


def mlp_of(layer: nn.Module) -> Any:  # noqa: ANN401 (as above)
    """Whatever a family calls it, its taps are under `mlp`."""
    return layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp


def router_of(mlp: nn.Module) -> Any:  # noqa: ANN401
    """Whatever a family calls it, its tap is `gate`."""
    return mlp.router if hasattr(mlp, "router") else mlp.gate


def mlp_taps(module: nn.Module) -> list[str]:
    if not hasattr(module, "experts"):
        return ["gate_up_proj", "swiglu"]
    taps = ["gate", "expert_ids", "expert_weights"]
    if shared := shared_experts_name(module):
        taps += [f"{shared}.{name}" for name in mlp_taps(module.get_submodule(shared))]
    return [*taps, SHARED_WEIGHT] if hasattr(module, SHARED_GATE) else taps


def shared_experts_name(mlp: nn.Module) -> str | None:
    names = (name for name in ("shared_experts", "shared_expert") if hasattr(mlp, name))
    return next((name for name in names if mlp.get_submodule(name).intermediate_size), None)


def layer_taps(model: nn.Module, index: int) -> list[str]:
    """A layer's taps in the engine's order, which is not quite transformers'."""
    path = layer_path(index)
    names = [
        "input_layernorm",
        *mixer_taps(model.get_submodule(path)),
        "attention_residual",
        "post_attention_layernorm",
        *(f"mlp.{name}" for name in mlp_taps(mlp_of(model.get_submodule(path)))),
        "mlp",
    ]
    return [*(f"{path}.{name}" for name in names), path]


def observed_parts(tap: str) -> list[str]:
    """The names under which an observer sees `tap`, to be joined on the last axis."""
    return [tap.removesuffix(GATE_UP) + part for part in GATE_UP_PARTS] if tap.endswith(GATE_UP) else [tap]


class After(TorchFunctionMode):
    """Passes the result of `function` through `then`, for a value that no module gives, such as a router's logits."""

    def __init__(self, function: Callable[..., Tensor], then: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._function, self._then = function, then

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        return self._then(result) if func is self._function else result


class Hooks(ExitStack):
    """Hooks on one model, removed on exit."""

    def __init__(self, model: nn.Module, observer: Observer) -> None:
        super().__init__()
        self._model, self._observer = model, observer

    def _observe(self, name: str, x: Tensor, head_dim: int | None = None) -> Tensor:
        """`x` is a batch of one sequence or, with two axes, its tokens."""
        if x.ndim == MATRIX_AXES:
            return self._observer(name, x)
        rows = x[0] if head_dim is None else x[0].reshape(x.shape[1], -1, head_dim)
        return self._observer(name, rows).reshape(x.shape)

    def _after(self, module: str | nn.Module, hook: Callable[..., Any]) -> None:
        self.enter_context(self._find(module).register_forward_hook(hook))

    def _before(self, module: str | nn.Module, hook: Callable[..., Any]) -> None:
        self.enter_context(self._find(module).register_forward_pre_hook(hook))

    def _find(self, module: str | nn.Module) -> nn.Module:
        return self._model.get_submodule(module) if isinstance(module, str) else module

    def output(self, path: str, head_dim: int | None = None) -> None:
        self._after(path, lambda _module, _args, x: self._observe(path, x, head_dim))

    def input(self, path: str, name: str, head_dim: int | None = None) -> None:
        self._before(path, lambda _module, args: self._observe(name, args[0], head_dim))

    def logits(self) -> None:
        """The model's own result, because Granite scales what its head gives."""

        def replace_logits(_model: nn.Module, _args: object, output: Any) -> None:  # noqa: ANN401
            output.logits = self._observe("lm_head", output.logits)

        self._after(self._model, replace_logits)

    def _around(self, module: nn.Module, context: Callable[[], AbstractContextManager[Any]]) -> None:
        forward = module.forward

        def wrapped(*args: object, **kwargs: object) -> object:
            with context():
                return forward(*args, **kwargs)

        self.enter_context(patch.object(module, "forward", wrapped))

    def attention(self, path: str) -> None:
        module: Any = self._model.get_submodule(path)
        for name in ("q_proj", "k_proj", "v_proj", "q_norm", "k_norm"):
            if name in attention_taps(module):
                self.output(f"{path}.{name}", module.head_dim)
        if is_latent(module):
            self._latent_inputs(path)
        if is_gated(module):
            self._gate(path)
        heads = f"{path}.gated" if is_gated(module) else f"{path}.attention"
        self.input(f"{path}.o_proj", heads, module.v_head_dim if is_latent(module) else module.head_dim)
        self.output(f"{path}.o_proj")

        # RoPE is a plain function, on `[batch, heads, tokens, head_dim]`.
        source = sys.modules[type(module).__module__]
        interleaved = is_latent(module) and module.config.rope_interleave
        function = "apply_rotary_pos_emb_interleave" if interleaved else "apply_rotary_pos_emb"
        rotate = getattr(source, function)

        def observed_rope(*args: object, **kwargs: object) -> list[Tensor]:
            rotated = zip(("q_rope", "k_rope"), rotate(*args, **kwargs), strict=True)
            return [self._observe(f"{path}.{name}", x.transpose(1, 2)).transpose(1, 2) for name, x in rotated]

        self._around(module, lambda: patch.object(source, function, observed_rope))

    def _gate(self, path: str) -> None:
        module: Any = self._model.get_submodule(path)

        def observe_halves(_module: nn.Module, _args: object, both: Tensor) -> None:
            halves = both[0].unflatten(-1, (-1, 2, module.head_dim)).unbind(2)
            self._observe_in_place(path, dict(zip(("query", "output_gate"), halves, strict=True)))

        def observe_heads(heads: Tensor) -> Tensor:
            return self._observe(f"{path}.attention", heads.transpose(1, 2)).transpose(1, 2)

        self._after(f"{path}.q_proj", observe_halves)
        self._around(module, lambda: After(nn.functional.scaled_dot_product_attention, observe_heads))

    def _observe_in_place(self, path: str, views: dict[str, Tensor]) -> None:
        for name, view in views.items():
            view.copy_(self._observer(f"{path}.{name}", view))

    def delta_net(self, path: str) -> None:
        module: Any = self._model.get_submodule(path)
        self._delta_net_inputs(path)
        self._delta_rule(path)

        def observe_heads(_module: nn.Module, _args: object, rows: Tensor) -> Tensor:
            return self._observer(f"{path}.norm", rows.unflatten(0, (-1, module.num_v_heads))).flatten(0, 1)

        self._after(f"{path}.norm", observe_heads)
        self.output(f"{path}.out_proj")

    def _delta_net_inputs(self, path: str) -> None:
        module: Any = self._model.get_submodule(path)
        if hasattr(module, "in_proj_qkvz"):
            take_apart = module.fix_query_key_value_ordering

            def observed_parts(*projections: Tensor) -> list[Tensor]:
                parts = zip(DELTA_NET_INPUTS, take_apart(*projections), strict=True)
                return [self._observe(f"{path}.{name}", part) for name, part in parts]

            self.enter_context(patch.object(module, "fix_query_key_value_ordering", observed_parts))
            return

        def observe_thirds(_module: nn.Module, _args: object, qkv: Tensor) -> None:
            q, k, v = qkv[0].split([module.key_dim, module.key_dim, module.value_dim], -1)
            heads = {"in_proj_q": q, "in_proj_k": k}
            heads = {name: x.unflatten(-1, (module.num_k_heads, -1)) for name, x in heads.items()}
            self._observe_in_place(path, heads | {"in_proj_v": v.unflatten(-1, (module.num_v_heads, -1))})

        self._after(f"{path}.in_proj_qkv", observe_thirds)
        self.output(f"{path}.in_proj_z", module.head_v_dim)
        self.output(f"{path}.in_proj_b")
        self.output(f"{path}.in_proj_a")

    def _delta_rule(self, path: str) -> None:
        """The rule is a plain function, of which the norms of queries and keys are the first step."""
        module = self._model.get_submodule(path)
        source = sys.modules[type(module).__module__]

        def observe(name: str, x: Tensor) -> Tensor:
            return self._observe(f"{path}.{name}", x)

        def observed_rule(
            rule: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, *, g: Tensor, beta: Tensor, **options: object
        ) -> tuple[Tensor, Tensor | None]:
            q, k, v = observe("q_conv", q), observe("k_conv", k), observe("v_conv", v)
            q, k = observe("q_norm", source.l2norm(q.float())), observe("k_norm", source.l2norm(k.float()))
            options |= {"beta": observe("beta", beta), "g": observe("log_decay", g), "use_qk_l2norm_in_kernel": False}
            heads, state = rule(q, k, v, **options)
            return observe("attention", heads.to(v.dtype)), state

        names = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
        rules: dict[str, Any] = {name: partial(observed_rule, getattr(source, name)) for name in names}
        self._around(module, lambda: patch.multiple(source, **rules))

    def _latent_inputs(self, path: str) -> None:
        module: Any = self._model.get_submodule(path)

        def observe_plain_part(_module: nn.Module, _args: object, queries: Tensor) -> None:
            plain = queries[0].unflatten(-1, (module.num_heads, -1))[..., : module.qk_nope_head_dim]
            plain.copy_(self._observer(f"{path}.q_plain", plain))

        if module.q_lora_rank:
            self.output(f"{path}.q_a_proj")
            self.output(f"{path}.q_a_layernorm")
        self._after(f"{path}.q_b_proj" if module.q_lora_rank else f"{path}.q_proj", observe_plain_part)
        self.input(f"{path}.kv_a_layernorm", f"{path}.kv_latent")
        self.output(f"{path}.kv_a_layernorm")

    def residual(self, norm: str, name: str) -> None:
        """The sum that `norm` reads. As with the engine's fused add and norm, a replacement comes too late for it."""

        def replace_in_place(_module: nn.Module, args: tuple[Tensor], _normed: Tensor) -> None:
            args[0].copy_(self._observe(name, args[0]))

        self._after(norm, replace_in_place)

    def mlp(self, module: Any, path: str) -> None:  # noqa: ANN401
        if hasattr(module, "experts"):
            router = router_of(module)
            self._around(router, lambda: After(nn.functional.linear, lambda x: self._observer(f"{path}.gate", x)))
            if hasattr(router, "num_group"):
                self._grouped_choice(router, path)
            else:
                self._softmax_choice(module.experts, path)
        else:
            self._dense(path)
        if shared := shared_experts_name(module):
            self._dense(f"{path}.{shared}")
        if hasattr(module, SHARED_GATE):
            # The gate's one number can be so near zero that its relative error says nothing. Its sigmoid cannot.
            self._around(module, lambda: After(Tensor.sigmoid, partial(self._observer, f"{path}.{SHARED_WEIGHT}")))
        self._after(module, lambda _module, _args, x: self._observe(path, x))

    def _dense(self, path: str) -> None:
        self.output(f"{path}.gate_proj")
        self.output(f"{path}.up_proj")
        self.input(f"{path}.down_proj", f"{path}.swiglu")

    def _grouped_choice(self, router: nn.Module, path: str) -> None:
        def observe_choice(router: Any, _args: object, output: tuple[Tensor, ...]) -> tuple[Tensor, ...]:  # noqa: ANN401
            logits, weights, own = output
            scores = logits.sigmoid()
            # transformers leaves the choice in no order.
            order = (scores + router.e_score_correction_bias).gather(1, own).argsort(descending=True, stable=True)
            own, weights = own.gather(1, order), weights.gather(1, order)
            ids = self._observer(f"{path}.expert_ids", own)
            if not torch.equal(ids, own):
                # The bias and the groups let experts of very different weights tie, so the weights follow the ids.
                weights = scores.gather(1, ids)
                weights = weights / weights.sum(1, keepdim=True) if router.norm_topk_prob else weights
                weights = weights * router.routed_scaling_factor
            return logits, self._observer(f"{path}.expert_weights", weights), ids

        self._after(router, observe_choice)

    def _softmax_choice(self, experts: nn.Module, path: str) -> None:
        def observe_choice(_module: nn.Module, args: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
            x, ids, weights = args
            return x, self._observer(f"{path}.expert_ids", ids), self._observer(f"{path}.expert_weights", weights)

        self._before(experts, observe_choice)


@contextmanager
def observed(model: nn.Module, observer: Observer) -> Iterator[None]:
    with Hooks(model, observer) as hooks, torch.no_grad():
        # Granite scales what its embedding gives.
        hooks.input(layer_path(0), layer_path(-1))
        hooks.output("model.norm")
        hooks.logits()
        for index, layer in enumerate(model.get_submodule("model.layers").children()):
            path = layer_path(index)
            hooks.output(f"{path}.input_layernorm")
            if hasattr(layer, "linear_attn"):
                hooks.delta_net(f"{path}.linear_attn")
            else:
                hooks.attention(f"{path}.self_attn")
            hooks.residual(f"{path}.post_attention_layernorm", f"{path}.attention_residual")
            hooks.output(f"{path}.post_attention_layernorm")
            hooks.mlp(mlp_of(layer), f"{path}.mlp")
            hooks.output(path)
        yield
