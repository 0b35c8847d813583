"""One run of each side, in tokens per second."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

from race.rows import Row


class RaceError(Exception):
    """Something that the user can put right."""


@dataclass(frozen=True)
class Model:
    """The same weights in each side's format."""

    folder: Path
    gguf: Path


def run(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RaceError(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


@dataclass(frozen=True)
class Contestants:
    ascend_llm: Path
    llama_cpp: Path
    threads: int

    def ours(self, row: Row, model: Model) -> float:
        sizes = ["--prompt-tokens", row.prompt_tokens, "--new-tokens", row.decode_steps + 1, "--batch", row.batch]
        device = ["--device", "cpu", "--threads", self.threads]
        report = json.loads(run(self.ascend_llm, "bench", "--model", model.folder, *device, *sizes, "--json"))
        return float(report["decode_tokens_per_second" if row.decode_steps else "prefill_tokens_per_second"])

    def theirs(self, row: Row, model: Model) -> float:
        measure = self._batched if row.batch > 1 else self._single
        common = ["-m", model.gguf, "-t", self.threads, "-ngl", 0]
        return max(measure(row, [*common, "-fa", flash_attention]) for flash_attention in ("on", "off"))

    def _single(self, row: Row, flags: list[object]) -> float:
        prompt, depth = (0, row.prompt_tokens) if row.decode_steps else (row.prompt_tokens, 0)
        # Its warm-up reads only one token's experts, so a first repetition pays for mapping the others.
        sizes = ["-p", prompt, "-d", depth, "-n", row.decode_steps, "-r", 2 if row.decode_steps else 1]
        [test] = json.loads(run(self.llama_cpp / "llama-bench", *flags, *sizes, "-o", "json"))
        return float(max(test["samples_ts"]))

    def _batched(self, row: Row, flags: list[object]) -> float:
        context = row.batch * (row.prompt_tokens + row.decode_steps)
        sizes = ["-c", context, "-npp", row.prompt_tokens, "-ntg", row.decode_steps, "-npl", row.batch]
        output = run(self.llama_cpp / "llama-batched-bench", *flags, *sizes, "--output-format", "jsonl")
        [test] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        return float(test["speed_tg"])
