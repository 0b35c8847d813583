#!/usr/bin/env python3
"""Print what --quantize adds to a model's perplexity on a fixed text, beside llama.cpp's Q8_0 and Q4_0.

    compare_perplexity.py ASCEND_LLM_COMMAND [--model FOLDER_OR_HUB_ID]

Every row is `ascend-llm score` on the same ids, in one window. For llama.cpp's rows the weights go through gguf-py's
quantisers and back, so they leave out the further error of its int8 activations. The exit status is 1 if int8 adds 1%
or more, or int4 adds more than Q4_0.
"""

import argparse
import json
import math
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import gguf
import torch
from gguf import GGMLQuantizationType as Kind
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from bench.contestants import RaceError, run
from bench.rows import SMOLLM2

TEXT = Path(__file__).with_name("perplexity_text.txt")
MOST_INT8_RISE = 0.01
ROUTERS = (".mlp.gate.weight", ".router.layer.weight")


def write_through_gguf(model: Path, kind: Kind, out: Path) -> None:
    """llama-quantize's choice for a tied head: norms and routers stay float, and the embedding is Q8_0."""
    tensors = load_file(model / "model.safetensors")
    for name, weight in tensors.items():
        if weight.ndim > 1 and not name.endswith(ROUTERS):
            chosen = kind if ".layers." in name else Kind.Q8_0
            values = gguf.dequantize(gguf.quantize(weight.float().numpy(), chosen), chosen)
            tensors[name] = torch.from_numpy(values).to(weight.dtype)
    save_file(tensors, out / "model.safetensors")
    shutil.copyfile(model / "config.json", out / "config.json")


def compare(command: Path, model: Path) -> bool:
    ids = Tokenizer.from_file(str(model / "tokenizer.json")).encode(TEXT.read_text(), add_special_tokens=False).ids

    def losses(folder: Path, *flags: str) -> list[float]:
        prompt = ["--prompt-ids", ",".join(map(str, ids))]
        result = json.loads(run(command, "score", "--model", folder, *prompt, "--json", *flags))
        return [-logprob for logprob in result["logprobs"]]

    rows = {"bf16": losses(model)}
    for ours, theirs in (("int8", Kind.Q8_0), ("int4", Kind.Q4_0)):
        rows[ours] = losses(model, "--quantize", ours)
        with tempfile.TemporaryDirectory() as folder:
            write_through_gguf(model, theirs, Path(folder))
            rows[theirs.name] = losses(Path(folder))

    print(f"{len(ids)} tokens\n\n| Weights | Perplexity | Rise | Its standard error |\n|---|--:|--:|--:|")
    rises = {}
    for name, row in rows.items():
        changes = [loss - base for loss, base in zip(row, rows["bf16"], strict=True)]
        rises[name] = math.expm1(statistics.fmean(changes))
        error = (1 + rises[name]) * statistics.stdev(changes) / math.sqrt(len(changes))
        print(f"| {name} | {math.exp(statistics.fmean(row)):.3f} | {rises[name]:.2%} | {error:.2%} |")
    return rises["int8"] < MOST_INT8_RISE and rises["int4"] <= rises["Q4_0"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", type=Path, help="a release build of ascend-llm")
    parser.add_argument("--model", default=SMOLLM2, help="a folder or a hub id (default: %(default)s)")
    args = parser.parse_args()
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    try:
        folder = args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns=files)
        met = compare(args.command.resolve(), Path(folder))
    except (RaceError, OSError) as error:
        sys.exit(f"error: {error}")
    if not met:
        sys.exit("error: quantisation adds more than it should")


if __name__ == "__main__":
    main()
