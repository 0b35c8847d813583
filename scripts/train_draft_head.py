#!/usr/bin/env python3
"""Train a small EAGLE3 head for a model that fits in memory in f32, on the CPU. Give the result to --draft-model.

The head learns the model's own probabilities on your texts, so they should be like what the model will write.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from golden import DumpError


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a checkpoint folder or a Hugging Face hub id")
    parser.add_argument(
        "--texts", type=Path, required=True, metavar="FILE", help='JSON lines, each with a "text" or with "messages"'
    )
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty folder for the head")
    parser.add_argument("--steps", type=positive, default=400, metavar="N", help="of 8 texts each (default: 400)")
    parser.add_argument("--max-tokens", type=positive, default=256, metavar="N", help="of one text (default: 256)")
    parser.add_argument("--heads", type=positive, default=4, metavar="N", help="of attention, 64 wide (default: 4)")
    return parser.parse_args(argv)


def encode(tokenizer: Any, path: Path) -> list[list[int]]:  # noqa: ANN401
    texts = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            is_chat = "messages" in entry
            text = tokenizer.apply_chat_template(entry["messages"], tokenize=False) if is_chat else entry["text"]
            texts.append(tokenizer.encode(text, add_special_tokens=not is_chat))
        except Exception as error:  # Templates and tokenizers raise their own types.
            raise DumpError(f'line {number} of {path} has no usable "text" or "messages" ({error!r})') from error
    return texts


def run(args: argparse.Namespace) -> None:
    if args.out.exists() and any(args.out.iterdir()):
        raise DumpError(f"--out {args.out} is not empty; give a new folder")
    args.out.mkdir(parents=True, exist_ok=True)
    # Imported late, so that --help and mistyped arguments do not wait for torch.
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from golden.model import locate, read_config
    from heads.training import DEPTH, train

    folder = locate(args.model, ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"])
    config = read_config(folder)
    texts = [ids[: args.max_tokens] for ids in encode(AutoTokenizer.from_pretrained(folder, config=config), args.texts)]
    texts = [ids for ids in texts if len(ids) > DEPTH]
    if not texts:
        raise DumpError(f"{args.texts} has no text of more than {DEPTH} tokens, within --max-tokens")
    target = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=torch.float32)
    train(target, texts, args.out, args.steps, args.heads)


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse(argv))
    except (DumpError, OSError, UnicodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
