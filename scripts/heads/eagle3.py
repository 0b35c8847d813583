"""An EAGLE3 head, made of transformers' modules under the names of the flat format."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer

TAP_LIST = "eagle_aux_hidden_state_layer_ids"
LAYERS: dict[str, Any] = {"llama": LlamaDecoderLayer, "qwen3": Qwen3DecoderLayer}


@dataclass(frozen=True)
class Eagle3Config:
    layer: Any
    # The target's layers whose inputs the head reads, ascending.
    taps: list[int]
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    norm_output: bool

    @classmethod
    def parse(cls, raw: dict[str, Any], target_layers: int) -> "Eagle3Config":
        """From a `config.json` of either published format."""
        is_nested = "transformer_layer_config" in raw
        layer = {key: value for key, value in raw.get("transformer_layer_config", raw).items() if key != "auto_map"}
        outputs = (raw.get("eagle_config") or {}).get(TAP_LIST)
        default = [min(2, target_layers), target_layers // 2, max(target_layers - 3, 0)]
        return cls(
            AutoConfig.for_model(**layer, attn_implementation="sdpa"),
            sorted([index + 1 for index in outputs] if outputs else raw.get(TAP_LIST) or default),
            raw.get("norm_before_residual", is_nested),
            *(bool(raw.get(key)) for key in ("norm_before_fc", "fc_norm", "norm_output")),
        )


class Eagle3(nn.Module):
    """All of a head but its embedding and its output head, either of which may be the target's."""

    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config, layer, taps = config, config.layer, len(config.taps)
        hidden = layer.hidden_size

        def norm(width: int = hidden) -> nn.Module:
            return LlamaRMSNorm(width, layer.rms_norm_eps)

        self.input_norm = norm(taps * hidden) if config.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(norm() if config.fc_norm else nn.Identity() for _ in range(taps))
        self.fc = nn.Linear(taps * hidden, hidden, bias=False)
        self.midlayer = LAYERS[layer.model_type](layer, 0)
        self.midlayer.hidden_norm = norm()
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=layer.attention_bias))
        self.norm = norm()
        self.rotary_emb = LlamaRotaryEmbedding(layer)

    def features(self, taps: list[Tensor]) -> Tensor:
        joined = torch.cat([norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)], dim=-1)
        features: Tensor = self.fc(self.input_norm(joined))
        return features

    def draft(self, embedded: Tensor, hidden: Tensor, /, **attention: Any) -> Tensor:  # noqa: ANN401
        layer = self.midlayer
        normed = layer.hidden_norm(hidden)
        attended, _ = layer.self_attn(torch.cat([layer.input_layernorm(embedded), normed], dim=-1), **attention)
        hidden = (normed if self.config.norm_before_residual else hidden) + attended
        hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        output: Tensor = self.norm(hidden) if self.config.norm_output else hidden
        return output

    def before_logits(self, hidden: Tensor) -> Tensor:
        normed: Tensor = hidden if self.config.norm_output else self.norm(hidden)
        return normed
