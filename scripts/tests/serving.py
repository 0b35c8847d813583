"""A running `ascend-llm serve`, with the official clients."""

# The clients' types change with `stream`, and lack the fields that vLLM added, such as `reasoning_content`.
# ruff: noqa: ANN401

import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic

COMMAND = os.environ.get("ASCEND_LLM_COMMAND", Path(__file__).parents[2] / "target/debug/ascend-llm")
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
KEY = "a-key-for-tests"
FRANCE: list[Any] = [{"role": "user", "content": "What is the capital of France?"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
CAPITAL_TOOL = {
    "type": "function",
    "function": {
        "name": "get_capital",
        "parameters": {"type": "object", "properties": {"country": {"type": "string"}}},
    },
}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]


class Answer(pydantic.BaseModel):
    place: Place
    is_sure: bool


@dataclass
class Served:
    client: openai.OpenAI
    model: str
    url: str

    def chat(self, **fields: Any) -> Any:
        defaults = {"model": self.model, "messages": FRANCE, "temperature": 0, "max_completion_tokens": 64}
        return self.client.chat.completions.create(**(defaults | fields))  # type: ignore[call-overload]

    def complete(self, **fields: Any) -> Any:
        defaults = {"model": self.model, "prompt": "The capital of France is", "temperature": 0}
        return self.client.completions.create(**(defaults | fields))  # type: ignore[call-overload]


@contextmanager
def serving(model: str, max_batch: int = 4) -> Iterator[Served]:
    flags = ["--model", model, "--device", "cpu", "--port", "0", "--max-model-len", "1024"]
    flags += ["--max-num-seqs", str(max_batch)]
    environment = os.environ | {"ASCEND_LLM_API_KEY": KEY}
    server = subprocess.Popen([COMMAND, "serve", *flags], env=environment, stderr=subprocess.PIPE, text=True)
    with server, ThreadPoolExecutor(1) as reader:
        try:
            assert server.stderr
            log = ""
            while " at http://" not in log:
                line = server.stderr.readline()
                assert line, log
                log += line
            url, rest = log.split()[-1], reader.submit(server.stderr.read)
            http = openai.DefaultHttpxClient(trust_env=False)
            with openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0, http_client=http) as client:
                yield Served(client, model, url)
            server.terminate()
            assert server.wait(60) == 0
            log += rest.result()
            assert KEY not in log
            assert "France" not in log
        finally:
            server.kill()


def checked(response: Any) -> Any:
    """The client builds its objects without validating them."""
    type(response).model_validate(response.to_dict())
    return response
