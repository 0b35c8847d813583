"""What is measured, and the ratio to llama.cpp that each measure aims at."""

from dataclasses import dataclass, replace

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Row:
    title: str
    target: float
    model: str = "qwen3"
    prompt_tokens: int = 16
    # With none, the row measures the prefill.
    decode_steps: int = 64
    batch: int = 1
    # Reading memory at this share of its bandwidth meets the target too.
    bandwidth_target: float | None = None
    # The types that `ascend-llm quantize` and llama-quantize are given.
    quantize: str | None = None
    gguf_type: str | None = None


def prefill(title: str, target: float, model: str = "qwen3") -> Row:
    return Row(title, target, model, prompt_tokens=512, decode_steps=0)


def in_int8(row: Row) -> Row:
    return replace(row, title=f"{row.title}, int8 and Q8_0", quantize="int8", gguf_type="Q8_0")


GRANITE_DECODE = Row("Granite, decode", 1.2, "granite")
GRANITE_PREFILL = prefill("Granite, prefill", 2.5, "granite")

# Rows of one model are neighbours, so that its files stay in the page cache.
ROWS = {
    "decode": Row("decode, batch 1", 1.15, bandwidth_target=0.93),
    "batch": Row("decode, batch 32", 2.2, decode_steps=8, batch=32),
    "long": Row("decode at 4,096 tokens", 1.5, prompt_tokens=4096),
    "prefill": prefill("prefill, 512 tokens", 3.0),
    "int8": in_int8(Row("decode", 1.0)),
    "int4": Row(
        "decode, int4 and Q4_0", 1.2, decode_steps=128, bandwidth_target=0.9, quantize="int4", gguf_type="Q4_0"
    ),
    "gptq": Row("decode, f16 GPTQ and Q4_0", 1.0, "gptq", decode_steps=128, gguf_type="Q4_0"),
    "awq": Row("decode, bf16 AWQ and Q4_0", 1.0, "awq", decode_steps=128, gguf_type="Q4_0"),
    "granite-decode": GRANITE_DECODE,
    "granite-prefill": GRANITE_PREFILL,
    "granite-int8-decode": in_int8(GRANITE_DECODE),
    "granite-int8-prefill": in_int8(GRANITE_PREFILL),
    "qwen3.5-decode": Row("Qwen3.5 slice, decode", 1.1, "qwen3.5"),
    "qwen3.5-prefill": prefill("Qwen3.5 slice, prefill", 2.0, "qwen3.5"),
    "smollm2-decode": Row("SmolLM2-135M, decode", 1.0, "smollm2"),
    "smollm2-prefill": prefill("SmolLM2-135M, prefill", 1.0, "smollm2"),
}
