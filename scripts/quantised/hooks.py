"""What W8A8 checkpoints add to transformers' model: int8 activations and shifted norms."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def through_int8(x: Tensor, scale: Tensor | None = None, offset: Tensor | float = 0.0) -> Tensor:
    """`x` quantised and back. Without a scale, each token gets its own."""
    scale = x.float().abs().amax(-1, keepdim=True) / 127 if scale is None else scale.float()
    return (((x.float() / scale + offset).round().clamp(-128, 127) - offset) * scale).to(x.dtype)


def quantise_input(linear: nn.Module, scale: Tensor | None = None, offset: Tensor | float = 0.0) -> None:
    linear.register_forward_pre_hook(lambda _, inputs: through_int8(inputs[0], scale, offset))


def quantise_expert_inputs(experts: Any) -> None:  # noqa: ANN401
    """The experts are one module, so their forward pass is replaced."""

    def forward(x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        result = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
            tokens, places = torch.where(chosen == expert)
            gate, up = functional.linear(through_int8(x[tokens]), gate_up).chunk(2, -1)
            rows = functional.linear(through_int8(functional.silu(gate) * up), down)
            result.index_add_(0, tokens, (rows * weights[tokens, places, None]).to(x.dtype))
        return result

    experts.forward = forward


def add_bias(module: nn.Module, bias: Tensor) -> None:
    module.register_forward_hook(lambda _, __, output: output + bias.to(output.dtype))


def record_inputs(model: nn.Module, ids: list[int]) -> dict[str, Tensor]:
    """The input of each linear module, by name."""
    names = {module: name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    seen: dict[str, Tensor] = {}
    hooks = [module.register_forward_pre_hook(lambda at, x: seen.update({names[at]: x[0]})) for module in names]
    model(torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen
