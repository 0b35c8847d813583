#!/usr/bin/env python3
"""Record PyTorch's attention, in f64, for tests/suite/attention.rs to compare with.

    make_attention_reference.py OUT.safetensors

Only results are stored: both sides compute the inputs from one integer formula.
"""

import argparse
import itertools
import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

FORMAT_VERSION = 1
HEADS = {"mha": (4, 4), "gqa": (6, 2), "mqa": (4, 1)}
# Query and key lengths. Keys end on either side of a 128-token cache block.
BATCHES = {
    "decode": ([1, 1, 1], [128, 1, 300]),
    "prefill": ([7, 3], [7, 3]),
    "mixed": ([1, 5, 2], [129, 261, 2]),
    "even": ([2, 2], [19, 19]),
}


@dataclass
class Case:
    name: str
    heads: int
    kv_heads: int
    dim: int
    query_lengths: list[int]
    kv_lengths: list[int]
    causal: bool


def cases() -> list[Case]:
    grid = itertools.product(BATCHES.items(), HEADS.items(), (64, 128), (False, True))
    short = [
        Case(f"{batch}-{sharing}-d{dim}-{'causal' if causal else 'unmasked'}", *heads, dim, *lengths, causal)
        for (batch, lengths), (sharing, heads), dim, causal in grid
    ]
    return [*short, Case("long-chunk-mqa-d128-causal", 2, 1, 128, [140], [290], causal=True)]


def noise(seed: int, tokens: int, heads: int, dim: int) -> torch.Tensor:
    """Multiples of 1/32 in [-2, 2), which fp16 and bf16 both hold exactly."""
    low_bits = 0xFFFFFFFF
    x = torch.arange(tokens * heads * dim) + (seed << 24)
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & low_bits
    return (((x >> 25) - 64).double() / 32).view(tokens, heads, dim)


def attend(case: Case) -> tuple[torch.Tensor, torch.Tensor]:
    """The output, [tokens, heads, dim], and the log-sum-exp, [tokens, heads], of the sequences one after another."""
    queries = noise(1, sum(case.query_lengths), case.heads, case.dim).split(case.query_lengths)
    keys = noise(2, sum(case.kv_lengths), case.kv_heads, case.dim).split(case.kv_lengths)
    values = noise(3, sum(case.kv_lengths), case.kv_heads, case.dim).split(case.kv_lengths)
    outputs, sums = [], []
    for sequence in zip(queries, keys, values, strict=True):
        q, k, v = (x.transpose(0, 1)[None] for x in sequence)
        rows, columns = q.shape[2], k.shape[2]
        mask = causal_lower_right(rows, columns) if case.causal else None
        output = scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)

        k, v = (x.repeat_interleave(case.heads // case.kv_heads, dim=1) for x in (k, v))
        scores = q @ k.mT / math.sqrt(case.dim)
        if case.causal:
            scores = scores.masked_fill(torch.ones(rows, columns).triu(columns - rows + 1).bool(), -math.inf)
        # Shows that the log-sum-exp is taken over the scores that PyTorch's own operator uses.
        torch.testing.assert_close(scores.softmax(-1) @ v, output)
        outputs.append(output[0].transpose(0, 1))
        sums.append(scores.logsumexp(-1)[0].T)
    return torch.cat(outputs), torch.cat(sums)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    tensors = {
        f"{case.name}.{part}": result.float().contiguous()
        for case in cases()
        for part, result in zip(("output", "lse"), attend(case), strict=True)
    }
    listing = {"version": FORMAT_VERSION, "torch": torch.__version__, "cases": [asdict(case) for case in cases()]}
    save_file(tensors, out, {"attention": json.dumps(listing)})


if __name__ == "__main__":
    main()
