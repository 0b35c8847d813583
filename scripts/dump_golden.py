#!/usr/bin/env python3
"""Record every intermediate that transformers computes for one prompt, for `ascend-llm validate` to compare with.

Weights are read a module at a time, so the model need not fit in memory.
docs/reference/golden-format.md describes the file.
"""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from golden import DumpError

TEXT_FILES = ["*.json", "merges.txt", "tokenizer.model"]
WEIGHT_FILES = ["model*.safetensors"]


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 999999999")
    return int(text)


def id_list(text: str) -> list[int]:
    return [count(part) for part in text.split(",")]


def layer_list(text: str) -> list[int]:
    layers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", part.strip())
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise argparse.ArgumentTypeError(f"{part!r} is not a layer or a rising range; write them as in 0,3-5")
        layers.update(span)
    return sorted(layers)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="a checkpoint folder or a Hugging Face hub id")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", metavar="TEXT", help="tokenised with no chat template")
    prompt.add_argument("--prompt-ids", type=id_list, metavar="1,2,3", help="token ids, which need no tokenizer")
    parser.add_argument("--decode-steps", type=count, default=2, metavar="N", help="greedy steps to add (default: 2)")
    parser.add_argument("--layers", type=layer_list, metavar="0,3-5", help="the layers to store (default: all)")
    head = parser.add_mutually_exclusive_group()
    head.add_argument("--draft-model", metavar="DIR_OR_HUB_ID", help="also record two drafts of this EAGLE3 head")
    head.add_argument("--draft-method", choices=["mtp"], help="also record two drafts of the model's MTP layer")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the safetensors file to write")
    parser.add_argument(
        "--raw-attention", type=Path, metavar="DIR", help="also write layer 0's token_ids.bin and final_out.bin there"
    )
    args = parser.parse_args(argv)
    if args.raw_attention and args.layers and 0 not in args.layers:
        parser.error("--raw-attention needs layer 0; add it to --layers")
    return args


def check_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise DumpError(f"cannot write in {folder}: {existing} is not a writable folder; choose another place")


def check_outputs(out: Path, raw_attention: Path | None) -> None:
    """Finds now what would otherwise fail, or do harm, after a long run."""
    if out.exists() and not out.is_file():
        raise DumpError(f"--out {out} is not a regular file; give a file name")
    is_input = out.match("model*.safetensors") or any(map(out.match, TEXT_FILES))
    if is_input and (out.parent / "config.json").exists():
        raise DumpError(f"--out {out} is named like one of a checkpoint's own files; choose another name")
    check_writable(out.parent)
    if raw_attention:
        check_writable(raw_attention)


def tokenise(folder: Path, config: object, text: str) -> list[int]:
    from transformers import AutoTokenizer

    # Without its files, transformers makes up an empty tokenizer.
    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise DumpError(f"{folder} has no tokenizer; use --prompt-ids")
    try:
        return list(AutoTokenizer.from_pretrained(folder, config=config).encode(text, verbose=False))
    except Exception as error:  # tokenizers raises plain Exceptions.
        reason = " ".join(str(error).split())
        raise DumpError(f"cannot tokenise the prompt with {folder} ({reason}); use --prompt-ids") from error


def run(args: argparse.Namespace) -> None:
    check_outputs(args.out, args.raw_attention)
    # Imported late, so that --help and mistyped arguments do not wait for torch.
    from golden.draft import HEAD_FILES, MakeDrafter, eagle3_drafter, mtp_drafter
    from golden.dump import Dumper, check_request
    from golden.model import locate, read_config
    from golden.weights import Weights

    # The request is checked before any weights are downloaded.
    folder = locate(args.model, TEXT_FILES)
    config = read_config(folder)
    prompt = args.prompt_ids or tokenise(folder, config, args.prompt)
    check_request(config, prompt, args.decode_steps, args.layers or [])

    head: MakeDrafter | None = None
    if args.draft_model:
        head = partial(eagle3_drafter, locate(args.draft_model, HEAD_FILES))
    folder = locate(args.model, TEXT_FILES + WEIGHT_FILES)
    weights = Weights(folder)
    if args.draft_method:
        head = partial(mtp_drafter, weights)
    dump = Dumper(folder, weights).dump(prompt, args.decode_steps, args.layers, head)
    dump.write(args.out)
    if args.raw_attention:
        dump.write_raw_attention(args.raw_attention)
    taps, tokens = len(json.loads(dump.metadata["taps"])), len(dump.tensors["token_ids"])
    print(f"{args.out}: {taps} taps of {tokens} tokens, {args.out.stat().st_size / 1e6:.1f} MB")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        run(parse(argv))
    except (DumpError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
