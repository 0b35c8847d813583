#!/usr/bin/env python3
"""Record what transformers computes for a model, in f32 and in bf16, for the accuracy tests to compare with.

    make_reference.py MODEL_DIR_OR_HUB_ID OUT.json

test-data/README.md describes the file.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from reference_text import PASSAGE, ledger

FORMAT_VERSION = 1
# One token, either side of a 128-token cache block, and past the 2,048 rows of CANN's attention mask.
SHORT_LENGTHS, LONG_LENGTH = (1, 127, 128, 129), 2100
CONTINUATION_TOKENS = 16
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Ids = list[int]


def text_prompts(model: str) -> list[Ids]:
    tokenizer = AutoTokenizer.from_pretrained(model)

    def encode(text: str) -> Ids:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    paragraphs = PASSAGE.split("\n\n")
    starts = (0, 0, 1, 2)
    prompts = [encode("\n\n".join(paragraphs[at:]))[:length] for at, length in zip(starts, SHORT_LENGTHS, strict=True)]
    # The long prompt ends by quoting its own start, so its last tokens depend on its first.
    ending = encode("\n\n" + PASSAGE)[:48]
    prompts.append(encode(f"{PASSAGE}\n{ledger(200)}")[: LONG_LENGTH - len(ending)] + ending)
    assert [len(prompt) for prompt in prompts] == [*SHORT_LENGTHS, LONG_LENGTH], "the text is too short"
    return prompts


def random_prompts(vocab_size: int, lengths: Sequence[int]) -> list[Ids]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(vocab_size, (length,), generator=generator).tolist() for length in lengths]


def load(model: str, dtype: torch.dtype) -> PreTrainedModel:
    result = AutoModelForCausalLM.from_pretrained(model, dtype=dtype, output_loading_info=True)
    loaded, report = cast("tuple[PreTrainedModel, dict[str, Any]]", result)
    # DeepSeek stores its multi-token predictor as one more layer.
    predictor = f"model.layers.{loaded.config.num_hidden_layers}."
    if getattr(loaded.config, "num_nextn_predict_layers", 0):
        report["unexpected_keys"] = [name for name in report["unexpected_keys"] if not name.startswith(predictor)]
    if any(report.values()):
        raise SystemExit(f"{model} does not match its config: {report}")
    return loaded


@torch.no_grad()
def score(model: PreTrainedModel, ids: Ids, **inputs: torch.Tensor) -> torch.Tensor:
    """The log-probability of each token after the first. The softmax is in f32 whatever the model's dtype."""
    tokens = torch.tensor(ids)
    logits: torch.Tensor = model(tokens[None], use_cache=False, **inputs).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


@torch.no_grad()
def continue_greedily(model: PreTrainedModel, prompt: Ids) -> tuple[Ids, torch.Tensor]:
    """The next tokens, through any stop token, and by how much each one's logit beat the runner-up's."""
    ids, gaps, cache, step = [], [], None, prompt
    for _ in range(CONTINUATION_TOKENS):
        output = model(torch.tensor([step]), cache=cache, use_cache=True, logits_to_keep=1)
        best = output.logits[0, -1].topk(2)
        cache, step = output.cache, [int(best.indices[0])]
        ids += step
        gaps.append(best.values[0] - best.values[1])
    return ids, torch.stack(gaps)


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.tolist()]


def write_reference(model: str, prompts: Sequence[Ids], out: Path) -> None:
    precisions = ["f32", "bf16"] + (["fp16"] if AutoConfig.from_pretrained(model).dtype == torch.float16 else [])
    write_results({name: load(model, DTYPES[name]) for name in precisions}, prompts, out)


def write_results(models: dict[str, PreTrainedModel], prompts: Sequence[Ids], out: Path) -> None:
    cases = []
    for prompt in prompts:
        ids, gaps = continue_greedily(models["f32"], prompt)
        scores = {name: rounded(score(loaded, prompt + ids)) for name, loaded in models.items()}
        split = len(prompt) - 1
        case = {
            "prompt_ids": prompt,
            "logprobs": {name: values[:split] for name, values in scores.items()},
            "continuation": {
                "token_ids": ids,
                "gaps": rounded(gaps),
                "logprobs": {name: values[split:] for name, values in scores.items()},
            },
        }
        cases.append(case)
    reference = {
        "version": FORMAT_VERSION,
        "transformers": transformers.__version__,
        "torch": torch.__version__,
        "cases": cases,
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps(reference, separators=(",", ":"), allow_nan=False) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a model folder or a Hugging Face hub id")
    parser.add_argument("out", type=Path)
    parser.add_argument("--random-ids", action="store_true", help="seeded random prompts, which need no tokenizer")
    args = parser.parse_args()
    if args.random_ids:
        prompts = random_prompts(AutoConfig.from_pretrained(args.model).vocab_size, [*SHORT_LENGTHS, LONG_LENGTH])
    else:
        prompts = text_prompts(args.model)
    write_reference(args.model, prompts, args.out)


if __name__ == "__main__":
    main()
