"""Probe rows, which reach every expert of a layer whatever the prompt."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from golden.runs import ratio, squared_norms
from golden.taps import SHARED_GATE, mlp_of, shared_experts_name

# A probed expert's weighted output is at least this many times the shared experts', lest they hide its faults.
DOMINANCE = 4.0
# Exact in fp16, with room to spare.
MAX_WEIGHT = 1024.0


@dataclass(frozen=True)
class Probe:
    """Row `e` of `input` is given to expert `e` alone, with the routing weight `weights[e]`."""

    input: Tensor
    weights: Tensor
    output: Tensor
    # The relative L2 error of the low-precision run's worst row.
    floor: float

    def tensors(self, block: str) -> dict[str, Tensor]:
        return {f"{block}.probe_{part}": getattr(self, part) for part in ("input", "weights", "output")}


def routed_and_shared(layer: Any, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:  # noqa: ANN401
    mlp = mlp_of(layer)
    routed = mlp.experts(rows, torch.arange(len(rows))[:, None], weights[:, None].to(rows.dtype))
    shared = mlp.get_submodule(name)(rows) if (name := shared_experts_name(mlp)) else torch.zeros_like(routed)
    return routed, shared * mlp.shared_expert_gate(rows).sigmoid() if hasattr(mlp, SHARED_GATE) else shared


@torch.no_grad()
def probe_experts(model: Any, low: Any, dtype: torch.dtype, index: int) -> Probe:  # noqa: ANN401
    """Probes layer `index` of the f32 `model`. `low` is the same model in `dtype`."""
    layer = model.model.layers[index]
    shape = (mlp_of(layer).experts.num_experts, model.config.hidden_size)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(index))
    # Through the layer's own norm, so that each channel has the scale that the experts were trained on.
    rows = layer.post_attention_layernorm(noise).to(dtype)

    routed, shared = routed_and_shared(layer, rows.float(), torch.ones(len(rows)))
    needed = DOMINANCE * ratio(squared_norms(shared), squared_norms(routed)).sqrt()
    weights = needed.clamp(1, MAX_WEIGHT).log2().ceil().exp2().float()
    output = routed * weights[:, None] + shared

    rounded = torch.add(*routed_and_shared(low.model.layers[index], rows, weights))
    floor = ratio(squared_norms(rounded.float() - output), squared_norms(output)).max().sqrt()
    return Probe(rows.float(), weights, output, float(floor))
