"""lm-eval's `local-completions` scores a multiple-choice task through the server as transformers does."""

import json
from pathlib import Path

import datasets
import lm_eval
import numpy as np
import pytest
from lm_eval.tasks import TaskManager
from serving import KEY, Served

RECORD = Path(__file__).parents[2] / "test-data/reference/granite-multiple-choice.json"


def test_scores_are_transformers(granite: Served, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    items = json.loads(RECORD.read_text(encoding="utf-8"))["items"]
    rows = [{"question": item["question"], "choices": item["choices"], "right": 0} for item in items]
    task = {
        "task": "questions",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "right",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    results = lm_eval.simple_evaluate(
        "local-completions",
        {"model": granite.model, "base_url": f"{granite.url}/v1/completions", "tokenizer_backend": "huggingface"},
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        batch_size=4,
        bootstrap_iters=0,
    )
    # Each is [question, choice, (log-probability, whether it is the greedy one)].
    ours = np.array([sample["filtered_resps"] for sample in results["samples"]["questions"]], dtype=float)
    exact, bf16 = (np.array([item[name] for item in items], dtype=float) for name in ("f32", "bf16"))
    assert np.abs(ours - exact)[..., 0].mean() <= 2 * np.abs(bf16 - exact)[..., 0].mean()
    assert (ours[..., 1] == exact[..., 1]).all()
    assert results["results"]["questions"]["acc,none"] == (exact[..., 0].argmax(1) == 0).mean()
