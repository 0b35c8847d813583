"""OpenAI's own client against `/v1/responses`, with every response and event checked against the client's types."""

# ruff: noqa: ANN401

import json
from typing import Any

import openai
import pytest
from serving import CAPITAL_TOOL, FRANCE, Answer, Served, checked

TOOL: Any = {"type": "function", **CAPITAL_TOOL["function"]}
PARIS = "The capital of France is Paris."


def both_ways(served: Served, **fields: Any) -> Any:
    """The plain response, once the streamed one is known to be the same."""
    fields = {"model": served.model, "input": FRANCE, "temperature": 0, "max_output_tokens": 64} | fields
    whole = checked(served.client.responses.create(**fields))
    events = [checked(event) for event in served.client.responses.create(**fields, stream=True)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{whole.status}")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    for item, expected in zip(done, whole.output, strict=True):
        assert item.model_dump(exclude={"id", "call_id"}) == expected.model_dump(exclude={"id", "call_id"})
        text = "".join(event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id)
        assert text == (item.arguments if item.type == "function_call" else item.content[0].text)
    return whole


def test_an_answer_follows_its_thinking(toy: Served) -> None:
    response = both_ways(toy)
    assert (response.output[0].content[0].text, response.output_text) == ("France: Paris.", PARIS)
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    assert [item.type for item in both_ways(toy, reasoning={"effort": "none"}).output] == ["message"]
    assert both_ways(toy, max_output_tokens=4).incomplete_details.reason == "max_output_tokens"


def test_a_call_and_its_result(toy: Served) -> None:
    output = both_ways(toy, tools=[TOOL]).output
    assert (output[-1].name, json.loads(output[-1].arguments)) == ("get_capital", {"country": "France"})
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "Paris"}
    assert both_ways(toy, tools=[TOOL], input=[*FRANCE, *output, result], store=False).output_text == PARIS


def test_the_clients_own_accumulator_and_parser(toy: Served) -> None:
    with toy.client.responses.stream(model=toy.model, input=FRANCE, temperature=0) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert snapshots[-1] == stream.get_final_response().output_text == PARIS
    parsed = toy.client.responses.parse(model=toy.model, input=FRANCE, text_format=Answer, temperature=0)
    assert isinstance(parsed.output_parsed, Answer)


def test_a_real_model(granite: Served) -> None:
    response = granite.client.responses.create(model=granite.model, input=FRANCE, temperature=0, max_output_tokens=12)
    assert checked(response).output_text.startswith(PARIS)


def test_nothing_is_stored(toy: Served) -> None:
    with pytest.raises(openai.BadRequestError) as refused:
        both_ways(toy, previous_response_id="resp_1")
    assert refused.value.param == "previous_response_id"
