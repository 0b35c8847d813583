"""Trains an EAGLE3 head to give the target's own probabilities, several drafts deep."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from heads.eagle3 import TAP_LIST, Eagle3, Eagle3Config
from heads.head import drafts

DEPTH = 3
# A later draft counts only if those before it were accepted.
DEPTH_DECAY = 0.8
PEAK_RATE, WARMUP_STEPS, TEXTS_PER_STEP, SEED = 2e-3, 20, 8, 0
HEAD_DIM = 64


def describe(target: Any, heads: int) -> dict[str, Any]:  # noqa: ANN401 (a config of any family)
    """The head's `config.json`. It has the whole vocabulary, and borrows the target's embedding and output head."""
    layers = target.num_hidden_layers
    outputs = [1, layers // 2 - 1, layers - 4] if layers >= 8 else [0, (layers - 1) // 2, max(layers - 2, 0)]
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "eagle_config": {TAP_LIST: outputs},
        "hidden_size": target.hidden_size,
        "intermediate_size": target.hidden_size,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": 1,
        "head_dim": HEAD_DIM,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": target.vocab_size,
        "torch_dtype": "bfloat16",
    }


def loss_on(head: Eagle3, target: Any, texts: list[list[int]]) -> Tensor:  # noqa: ANN401
    lengths = torch.tensor([len(text) for text in texts])
    # Attention is causal, so padding on the right changes no row that counts.
    ids = nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
    with torch.no_grad():
        output = target(ids, output_hidden_states=True, use_cache=False)
        embedded, chances = target.get_input_embeddings()(ids), output.logits.softmax(-1)
    features = head.features([output.hidden_states[layer] for layer in head.config.taps])
    shifts, loss = range(1, DEPTH + 1), torch.zeros(())
    for shift, hidden in zip(shifts, drafts(head, features, (embedded.roll(-n, 1) for n in shifts)), strict=True):
        counts = torch.arange(ids.shape[1]) + shift < lengths[:, None]
        logits = target.get_output_embeddings()(head.before_logits(hidden[counts]))
        loss = loss + DEPTH_DECAY**shift * nn.functional.cross_entropy(logits, chances.roll(-shift, 1)[counts])
    return loss


def train(target: Any, texts: list[list[int]], out: Path, steps: int, heads: int = 4) -> None:  # noqa: ANN401
    """Writes a head for `target`, a model of transformers in f32. Each of `texts` has more than `DEPTH` tokens."""
    torch.manual_seed(SEED)
    target.requires_grad_(False).eval()
    config = describe(target.config, heads)
    head = Eagle3(Eagle3Config.parse(config, target.config.num_hidden_layers))
    optimizer = torch.optim.AdamW(head.parameters(), PEAK_RATE, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1 - step / steps)
    )
    # Neighbours in length go together, so that little is padding.
    texts, rng = sorted(texts, key=len), random.Random(SEED)
    for step in range(1, steps + 1):
        first = rng.randrange(max(len(texts) - TEXTS_PER_STEP, 0) + 1)
        loss = loss_on(head, target, texts[first : first + TEXTS_PER_STEP])
        loss.backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}/{steps}: loss {loss.item():.3f}", flush=True)
    save_head(head, config, out)


def save_head(head: Eagle3, config: dict[str, Any], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (out / "model.safetensors").write_bytes(save(head.bfloat16().state_dict(), {"format": "pt"}))
