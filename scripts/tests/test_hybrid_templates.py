"""The templates of Qwen3.5 and 3.6 give the prompts that transformers renders. It needs ../shared/checkpoints."""

import copy
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import pytest
from jinja2 import TemplateError
from serving import COMMAND
from transformers import AutoTokenizer, PreTrainedTokenizerBase

SHARED = Path(__file__).parents[3] / "shared/checkpoints"
QUESTION = {"role": "user", "content": " Which?\n"}
VALUES = [
    True,
    False,
    None,
    7,
    -0.5,
    1e21,
    1e-7,
    2.0,
    "",
    " 北京\n<&>'",
    [],
    {},
    [1.0, "é", None],
    {"b": True, "a": []},
]


def chats() -> list[dict[str, Any]]:
    """Those that the older templates are held to, then what only these treat in their own way."""
    cases = json.loads((SHARED / "chat-cases.json").read_text())
    older = [
        {key: case[key] for key in ("messages", "tools", "add_generation_prompt")}
        | {"chat_template_kwargs": case["kwargs"]}
        for case in cases
        if case["template"] == "templates/qwen3.jinja"
    ]
    arguments = json.dumps({f"key{9 - index}": value for index, value in enumerate(VALUES)})
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    turn = {"role": "assistant", "content": "\n", "reasoning_content": "\nHm. ", "tool_calls": [call, call]}
    messages = [QUESTION, turn, {"role": "tool", "content": " 1\n"}, {"role": "tool", "content": "2"}, QUESTION]
    kwargs = [{}, {"preserve_thinking": True}, {"preserve_thinking": 1}, {"enable_thinking": 0}]
    return [*older, {"messages": [turn]}, *({"messages": messages, "chat_template_kwargs": each} for each in kwargs)]


def rendered(tokenizer: PreTrainedTokenizerBase, chat: dict[str, Any]) -> str | None:
    """None if the template refuses the chat. It takes only parsed arguments."""
    messages = copy.deepcopy(chat["messages"])
    for call in (call.get("function", call) for message in messages for call in message.get("tool_calls", [])):
        if isinstance(call.get("arguments"), str):
            call["arguments"] = json.loads(call["arguments"])
    options = {"tools": chat.get("tools"), "add_generation_prompt": chat.get("add_generation_prompt", True)}
    try:
        return str(
            tokenizer.apply_chat_template(messages, tokenize=False, **options, **chat.get("chat_template_kwargs", {}))
        )
    except TemplateError:
        return None


@pytest.mark.parametrize("template", ["qwen3.5.jinja", "qwen3.6.jinja"])
def test_prompts_are_those_of_transformers(template: str, tiny: Path, tmp_path: Path) -> None:
    model = shutil.copytree(tiny, tmp_path / "model")
    shutil.copyfile(SHARED / "templates" / template, model / "chat_template.jinja")
    tokenizer, cases = AutoTokenizer.from_pretrained(model), chats()
    command = [COMMAND, "generate", "--model", model, "--device", "cpu", "--input", "-", "--max-tokens", "0"]
    lines = "".join(json.dumps(chat) + "\n" for chat in cases)
    output = subprocess.run(command, input=lines, stdout=subprocess.PIPE, text=True, check=False).stdout
    answers = [json.loads(line) for line in output.splitlines()]
    ours = [None if "error" in answer else tokenizer.decode(answer["prompt_ids"]) for answer in answers]
    expected = [rendered(tokenizer, chat) for chat in cases]
    # A later system message, and no user's.
    assert expected.count(None) == 2
    assert ours == expected
