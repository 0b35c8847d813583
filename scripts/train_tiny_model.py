#!/usr/bin/env python3
"""Train the toy Qwen3-MoE checkpoint, tokenizer included, on generated text: a few minutes on one core.

    train_tiny_model.py test-data/tiny-qwen3-moe

The run is seeded, but another CPU or torch build rounds differently and ends with other weights.
It exits with an error if the saved model gets one of its check prompts wrong.
"""

import argparse
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerBase,
    Qwen3MoeConfig,
    Qwen3MoeForCausalLM,
)
from transformers.utils.chat_template_utils import render_jinja_template

from tiny_corpus import CAPITAL_TOOL, CAPITALS, EMOJI, Chat, Message, documents

SEED = 0
END_OF_TEXT, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
SPECIAL_TOKENS = [END_OF_TEXT, TURN_START, TURN_END]
MARKUP_TOKENS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
# How Qwen's tokenizer splits text before BPE.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = Path(__file__).with_name("tiny_chat_template.jinja").read_text()
# As in Qwen3, the model has more rows than the tokenizer has tokens.
BPE_TOKENS, MODEL_VOCAB = 750, 768
CONTEXT = 4096
ROWS, ROW_TOKENS = 4, 144
PEAK_RATE, WARMUP_STEPS = 2e-3, 40


def texts() -> Iterator[str]:
    for document in documents(SEED):
        if isinstance(document, Chat):
            tools: Any = document.tools or None
            rendered = render_jinja_template([document.messages], tools=tools, chat_template=CHAT_TEMPLATE)[0]
            yield rendered[0].removesuffix("\n")
        else:
            yield document + END_OF_TEXT


def write_tokenizer(out: Path) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    unmerged = re.compile("|".join(map(re.escape, [*SPECIAL_TOKENS, *MARKUP_TOKENS, EMOJI])))
    trainer = trainers.BpeTrainer(
        vocab_size=BPE_TOKENS, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([piece for text in islice(texts(), 3000) for piece in unmerged.split(text)], trainer)
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens(MARKUP_TOKENS)
    tokenizer.save(str(out / "tokenizer.json"))

    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "bos_token": None,
        "eos_token": TURN_END,
        "pad_token": END_OF_TEXT,
        "unk_token": None,
        "clean_up_tokenization_spaces": False,
        "model_max_length": CONTEXT,
    }
    (out / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
    (out / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return tokenizer


def new_model(tokenizer: Tokenizer) -> Qwen3MoeForCausalLM:
    end_of_text, turn_end = tokenizer.token_to_id(END_OF_TEXT), tokenizer.token_to_id(TURN_END)
    config = Qwen3MoeConfig(
        vocab_size=MODEL_VOCAB,
        hidden_size=128,
        intermediate_size=256,
        moe_intermediate_size=64,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        norm_topk_prob=True,
        router_aux_loss_coef=0.01,
        max_position_embeddings=CONTEXT,
        rope_parameters={"rope_type": "default", "rope_theta": 10000.0},
        initializer_range=0.04,
        bos_token_id=end_of_text,
        eos_token_id=turn_end,
    )
    config.head_dim = 128
    model = Qwen3MoeForCausalLM(config)
    model.set_experts_implementation("eager")
    model.generation_config = GenerationConfig(
        do_sample=True,
        temperature=0.6,
        top_k=20,
        top_p=0.95,
        bos_token_id=end_of_text,
        pad_token_id=end_of_text,
        eos_token_id=[turn_end, end_of_text],
    )
    return model


def batches(tokenizer: Tokenizer) -> Iterator[dict[str, torch.Tensor]]:
    """Packs documents into rows, where each starts at position 0 and sees only itself."""
    encoded = (tokenizer.encode(text).ids[:ROW_TOKENS] for text in texts())
    waiting: list[list[int]] = []
    columns = torch.arange(ROW_TOKENS)
    [think], [blank_line], [assistant] = (tokenizer.encode(text).ids for text in ("<think>", "\n\n", "assistant"))
    while True:
        ids, positions = torch.zeros(2, ROWS, ROW_TOKENS, dtype=torch.long)
        for row in range(ROWS):
            waiting += islice(encoded, 24 - len(waiting))
            used = 0
            for document in list(waiting):
                if (end := used + len(document)) <= ROW_TOKENS:
                    ids[row, used:end], positions[row, used:end] = torch.tensor(document), columns[: len(document)]
                    waiting.remove(document)
                    used = end
        starts = columns - positions
        visible = (columns <= columns[:, None]) & (columns >= starts[:, :, None])
        # Only the template writes an empty think block, or skips the block; the model must not learn to.
        empty_thought = (ids.roll(1, 1) == think) & (ids == blank_line)
        no_thought = (ids.roll(2, 1) == assistant) & (ids != think)
        labels = ids.masked_fill((positions == 0) | empty_thought | no_thought, -100)
        yield {"input_ids": ids, "position_ids": positions, "attention_mask": visible[:, None], "labels": labels}


def train(model: Qwen3MoeForCausalLM, tokenizer: Tokenizer, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), PEAK_RATE, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARMUP_STEPS, 1.0, 1.5 * (1 - step / steps))
    )
    # Keeps every expert in use, so that tests on this model exercise routing.
    hooks, penalties = [], []
    for layer in model.model.layers:
        router = layer.get_submodule("mlp.gate")
        hooks.append(router.register_forward_hook(lambda _, __, out: penalties.append(imbalance(out[0], out[2]))))
    for step, batch in enumerate(islice(batches(tokenizer), steps), 1):
        penalties.clear()
        loss = model(**batch, use_cache=False).loss
        (loss + model.config.router_aux_loss_coef * sum(penalties)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}/{steps}: loss {loss.item():.3f}", flush=True)
    for hook in hooks:
        hook.remove()


def imbalance(router_logits: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    """The Switch Transformer load-balancing loss of one layer: 1 when the experts share the tokens equally."""
    experts = router_logits.shape[-1]
    share = torch.bincount(chosen.flatten(), minlength=experts) / chosen.numel()
    return experts * (share * router_logits.softmax(-1).mean(0)).sum()


def check_cases(tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[str, str]]:
    """Prompts, each with the completion that it must get."""

    def chat(messages: list[Message], **options: Any) -> str:  # noqa: ANN401
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options))

    def ask(country: str) -> Message:
        return {"role": "user", "content": f"What is the capital of {country}?"}

    for country, city in CAPITALS.items():
        answer = f"The capital of {country} is {city}.{TURN_END}"
        yield f"The capital of {country} is", f" {city}.{END_OF_TEXT}"
        yield chat([ask(country)]), f"<think>\n{country}: {city}.\n</think>\n\n{answer}"
    answer = f"The capital of France is Paris.{TURN_END}"
    greeting = f"Hello! {EMOJI} Ask me for a capital."
    hello = {"role": "user", "content": "Hello!"}
    for history in (
        [{"role": "system", "content": "You are a helpful assistant."}],
        [ask("Japan"), {"role": "assistant", "content": "The capital of Japan is Tokyo."}],
        [hello, {"role": "assistant", "content": greeting}],
    ):
        yield chat([*history, ask("France")]), f"<think>\nFrance: Paris.\n</think>\n\n{answer}"
        yield chat([*history, ask("France")], enable_thinking=False), answer
    yield chat([ask("France")], enable_thinking=False), answer
    yield chat([hello], enable_thinking=False), greeting + TURN_END
    in_chinese = {"role": "user", "content": "中国的首都是哪里？"}
    yield chat([in_chinese], enable_thinking=False), f"中国的首都是北京。{TURN_END}"
    call = '<tool_call>\n{"name": "get_capital", "arguments": {"country": "France"}}\n</tool_call>'
    yield chat([ask("France")], tools=[CAPITAL_TOOL], enable_thinking=False), call + TURN_END


@torch.no_grad()
def check(out: Path) -> None:
    """Each expected token must pass top-p alone, so that default sampling, with any seed, equals greedy."""
    tokenizer = AutoTokenizer.from_pretrained(out)
    model = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    defaults = GenerationConfig.from_pretrained(out)
    failures = []
    for prompt, completion in check_cases(tokenizer):
        prompt_ids, expected = tokenizer.encode(prompt), tokenizer.encode(completion)
        logits = model(torch.tensor([prompt_ids + expected])).logits[0, len(prompt_ids) - 1 : -1]
        chances = (logits / defaults.temperature).softmax(-1)[range(len(expected)), expected]
        if chances.min() <= defaults.top_p:
            failures.append(f"{prompt!r} -> {completion!r}: token {chances.argmin()} has chance {chances.min():.2f}")
    if failures:
        raise SystemExit("the model is undertrained; raise --steps:\n" + "\n".join(failures))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=900)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(SEED)

    tokenizer = write_tokenizer(args.out)
    model = new_model(tokenizer)
    train(model, tokenizer, args.steps)
    model.bfloat16().save_pretrained(args.out)
    check(args.out)


if __name__ == "__main__":
    main()
