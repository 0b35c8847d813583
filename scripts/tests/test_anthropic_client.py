"""Anthropic's own client against `/v1/messages`, with every message and event checked against the client's types."""

# ruff: noqa: ANN401

from typing import Any

import anthropic
import pytest
from serving import CAPITAL_TOOL, FRANCE, KEY, Answer, Served, checked

TOOL: Any = {"name": "get_capital", "input_schema": CAPITAL_TOOL["function"]["parameters"]}
PARIS = "The capital of France is Paris."
GREEDY = {"temperature": 0}


def client(served: Served, key: str = KEY) -> anthropic.Anthropic:
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=served.url, api_key=key, max_retries=0, http_client=http)


def both_ways(served: Served, **fields: Any) -> Any:
    """The plain message, once the client's own accumulator is known to make the same of the stream."""
    fields = {"model": served.model, "messages": FRANCE, "max_tokens": 64, "extra_body": GREEDY} | fields
    messages = client(served).messages
    whole = checked(messages.create(**fields))
    events = [checked(event).type for event in messages.create(**fields, stream=True)]
    assert [events[0], *events[-2:]] == ["message_start", "message_delta", "message_stop"]
    with messages.stream(**fields) as stream:
        streamed = stream.get_final_message()

    def seen(message: Any) -> object:
        blocks = [block.model_dump(include={"type", "thinking", "text", "name", "input"}) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    assert seen(streamed) == seen(whole)
    return whole


def test_an_answer_follows_its_thinking(toy: Served) -> None:
    message = both_ways(toy)
    thinking, text = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("France: Paris.", PARIS, "end_turn")
    assert [block.type for block in both_ways(toy, thinking={"type": "disabled"}).content] == ["text"]
    assert both_ways(toy, max_tokens=4).stop_reason == "max_tokens"
    stopped = both_ways(toy, stop_sequences=["never", " is "])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " is ")


def test_a_call_and_its_result(toy: Served) -> None:
    message = both_ways(toy, tools=[TOOL])
    call = message.content[-1]
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "get_capital", {"country": "France"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Paris"}
    history: Any = [*FRANCE, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    answer = both_ways(toy, tools=[TOOL], messages=history)
    assert answer.content[-1].text == PARIS
    counted = checked(client(toy).messages.count_tokens(model=toy.model, tools=[TOOL], messages=history))
    assert counted.input_tokens == answer.usage.input_tokens + answer.usage.cache_read_input_tokens


def test_the_clients_own_parser(toy: Served) -> None:
    fields: Any = {"model": toy.model, "messages": FRANCE, "max_tokens": 200, "extra_body": GREEDY}
    assert isinstance(client(toy).messages.parse(**fields, output_format=Answer).parsed_output, Answer)


def test_a_real_model_continues_a_started_answer(granite: Served) -> None:
    messages: Any = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]
    message = client(granite).messages.create(model=granite.model, messages=messages, max_tokens=3, extra_body=GREEDY)
    assert checked(message).content[0].text.startswith(" Paris")


def test_errors(toy: Served) -> None:
    with pytest.raises(anthropic.AuthenticationError) as wrong_key:
        client(toy, "wrong").messages.count_tokens(model=toy.model, messages=FRANCE)
    anthropic.types.ErrorResponse.model_validate(wrong_key.value.body)
    with pytest.raises(anthropic.NotFoundError):
        both_ways(toy, model="other")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        both_ways(toy, messages=[{"role": "user", "content": "a b " * 2000}])
