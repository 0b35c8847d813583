"""One run of each side, in tokens per second."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from bench.models import Model
from bench.rows import Row

# Other programs may take this much of the cores that a run needs. Beyond it llama.cpp, whose threads spin at barriers,
# slows down far more than we do, which would flatter us.
TOLERATED_CORES = 0.15
ATTEMPTS = 3


class RaceError(Exception):
    """Something that the user can put right."""


def run(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RaceError(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def others_cpu_seconds() -> float:
    """The processor time of everything but this script's finished children. Always 0 without Linux's /proc."""
    stat = Path("/proc/stat")
    if not stat.exists():
        return 0.0
    user, nice, system = map(int, stat.read_text().split()[1:4])
    own = os.times()
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - own.children_user - own.children_system


def run_undisturbed(threads: int, *command: object) -> str:
    spare_cores = max((os.cpu_count() or threads) - threads, 0)
    for _ in range(ATTEMPTS):
        start, others = time.monotonic(), others_cpu_seconds()
        output = run(*command)
        cores = (others_cpu_seconds() - others) / (time.monotonic() - start)
        if cores <= spare_cores + TOLERATED_CORES:
            return output
        print(f"dropped a run of {command[0]}: other programs used {cores:.2f} cores", file=sys.stderr)
    raise RaceError(f"{ATTEMPTS} runs in a row were disturbed; stop other programs, or lower --threads")


@dataclass(frozen=True)
class Contestants:
    ascend_llm: Path
    llama_cpp: Path
    threads: int

    def ours(self, row: Row, model: Model) -> float:
        sizes = ["--prompt-tokens", row.prompt_tokens, "--new-tokens", row.decode_steps + 1, "--batch", row.batch]
        device = ["--device", "cpu", "--threads", self.threads]
        weights = ["--model", self.checkpoint(row, model)]
        report = json.loads(
            run_undisturbed(self.threads, self.ascend_llm, "bench", *weights, *device, *sizes, "--json")
        )
        return float(report["decode_tokens_per_second" if row.decode_steps else "prefill_tokens_per_second"])

    def theirs(self, row: Row, model: Model) -> dict[str, float]:
        """With flash attention on and off."""
        measure = self._batched if row.batch > 1 else self._single
        common = ["-m", self._gguf(row, model), "-t", self.threads, "-ngl", 0]
        return {setting: measure(row, [*common, "-fa", setting]) for setting in ("on", "off")}

    def checkpoint(self, row: Row, model: Model) -> Path:
        """Each side's quantised form is made beside the GGUF file, the first time that it is needed."""
        if not row.quantize:
            return model.folder
        folder = model.gguf.with_name(f"{row.model}-{row.quantize}")
        if not (folder / "config.json").is_file():
            run(self.ascend_llm, "quantize", "--model", model.folder, "--to", row.quantize, "--out", folder)
        return folder

    def _gguf(self, row: Row, model: Model) -> Path:
        if not (kind := row.gguf_type):
            return model.gguf
        path = model.gguf.with_stem(f"{model.gguf.stem}-{kind}")
        if not path.is_file():
            partial = path.with_suffix(".partial")
            run(self.llama_cpp / "llama-quantize", model.gguf, partial, kind, self.threads)
            partial.replace(path)
        return path

    def _single(self, row: Row, flags: list[object]) -> float:
        prompt, depth = (0, row.prompt_tokens) if row.decode_steps else (row.prompt_tokens, 0)
        # Its warm-up reads only one token's experts, so a first repetition pays for mapping the others.
        sizes = ["-p", prompt, "-d", depth, "-n", row.decode_steps, "-r", 2 if row.decode_steps else 1]
        [test] = json.loads(run_undisturbed(self.threads, self.llama_cpp / "llama-bench", *flags, *sizes, "-o", "json"))
        return float(test["samples_ts"][-1])

    def _batched(self, row: Row, flags: list[object]) -> float:
        context = row.batch * (row.prompt_tokens + row.decode_steps)
        sizes = ["-c", context, "-npp", row.prompt_tokens, "-ntg", row.decode_steps, "-npl", row.batch]
        output = run_undisturbed(
            self.threads, self.llama_cpp / "llama-batched-bench", *flags, *sizes, "--output-format", "jsonl"
        )
        [test] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        return float(test["speed_tg"])
