"""transformers' MTP layer, and the names that DeepSeek-V3 and Qwen's hybrids store it under."""

from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import MtpLayer

QWEN_NAMES = {
    "enorm": "mtp.pre_fc_norm_embedding",
    "hnorm": "mtp.pre_fc_norm_hidden",
    "eh_proj": "mtp.fc",
    "mtp_block": "mtp.layers.0",
    "post_norm": "mtp.norm",
}


class Mtp(nn.Module):
    def __init__(self, target: Any) -> None:  # noqa: ANN401 (a model of either family)
        super().__init__()
        layers = target.model.layers
        like = max(index for index, layer in enumerate(layers) if hasattr(layer, "self_attn"))
        self.layer = MtpLayer(target.config, type(layers[like]), type(target.model.norm), like)
        self.rotary_emb = target.model.rotary_emb
        own = f"model.layers.{len(layers)}"
        deepseek = {name: f"{own}.{name}" for name in QWEN_NAMES}
        deepseek |= {"mtp_block": own, "post_norm": f"{own}.shared_head.norm"}
        self._names = deepseek if hasattr(target.config, "kv_lora_rank") else QWEN_NAMES

    def stored_name(self, parameter: str) -> str:
        """The checkpoint's name for a parameter of `layer`."""
        module, _, rest = parameter.partition(".")
        return f"{self._names[module]}.{rest}"

    def features(self, taps: list[Tensor]) -> Tensor:
        return taps[0]

    def draft(self, embedded: Tensor, hidden: Tensor, /, **attention: Any) -> Tensor:  # noqa: ANN401
        output: Tensor = self.layer(embedded, hidden, **attention)
        return output

    def before_logits(self, hidden: Tensor) -> Tensor:
        return hidden
