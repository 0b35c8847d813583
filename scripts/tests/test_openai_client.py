"""OpenAI's own client against `ascend-llm serve`, with every response checked against the client's types."""

# The client's types change with `stream`, and lack the fields that vLLM added, such as `reasoning_content`.
# ruff: noqa: ANN401

import json
from pathlib import Path
from typing import Any

import openai
import pytest
import torch
from serving import CAPITAL_TOOL, FRANCE, NO_THINKING, Answer, Served, checked, serving
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture(params=["toy", "granite"])
def served(request: pytest.FixtureRequest) -> Served:
    server: Served = request.getfixturevalue(request.param)
    return server


def chat_both_ways(served: Served, **fields: Any) -> Any:
    """The plain answer, once the streamed pieces are known to add up to it."""
    # Both must find the prompt in the prefix cache, or rounding could break a near tie two ways.
    served.chat(**(fields | {"max_completion_tokens": 1}))
    whole = checked(served.chat(**fields))
    chunks = [checked(chunk) for chunk in served.chat(**fields, stream=True, stream_options={"include_usage": True})]
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[-1].choices == []
    counts = {"prompt_tokens", "completion_tokens", "total_tokens"}
    assert chunks[-1].usage.model_dump(include=counts) == whole.usage.model_dump(include=counts)
    for choice in whole.choices:
        pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
        message, deltas = choice.message.to_dict(), [piece.delta.to_dict() for piece in pieces]
        for name in ("role", "content", "reasoning", "reasoning_content"):
            assert "".join(delta.get(name, "") for delta in deltas) == (message.get(name) or "")
        calls = [(call["index"], call["function"]) for delta in deltas for call in delta.get("tool_calls", [])]
        assert calls == list(enumerate(call["function"] for call in message.get("tool_calls", [])))
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
        logprobs = [entry for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
        assert logprobs == (choice.logprobs.content if choice.logprobs else [])
    return whole


def test_models(served: Served) -> None:
    [model] = served.client.models.list()
    assert checked(model).id == served.model
    assert served.client.models.retrieve(served.model).to_dict()["max_model_len"] == 1024


def test_chat(served: Served) -> None:
    [choice] = chat_both_ways(served).choices
    assert choice.message.content.startswith("The capital of France is Paris.")
    assert "tool_calls" not in choice.message.to_dict()


def test_text_parts_and_the_developer_role(served: Served) -> None:
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief."}]
    firsts = [{"role": "developer", "content": parts}, {"role": "system", "content": "Be\nbrief."}]
    fields = {"max_completion_tokens": 1, "extra_body": {"return_token_ids": True}}
    one, other = (served.chat(messages=[first, *FRANCE], **fields).prompt_token_ids for first in firsts)
    assert one == other


def test_typed_special_tokens_are_spelt_as_transformers_spells_them(served: Served) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(served.model)

    def prompt(text: str) -> list[int]:
        fields = {"max_completion_tokens": 0, "extra_body": {"return_token_ids": True}}
        return served.chat(messages=[{"role": "user", "content": text}], **fields).prompt_token_ids

    for ordinary in ("Is 1 <", "a <|b|> <tool_call> c <|"):
        messages = [{"role": "user", "content": ordinary}]
        assert prompt(ordinary) == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    typed, plain = f"Hi{tokenizer.eos_token} there", prompt("there")
    spelt = tokenizer.encode(typed, add_special_tokens=False, split_special_tokens=True)
    assert str(spelt)[1:-1] in str(prompt(typed))
    assert prompt(typed).count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id)


def test_stop_strings_and_token_limits(served: Served) -> None:
    [stopped] = chat_both_ways(served, stop=["never", "nce is P"], extra_body=NO_THINKING).choices
    assert (stopped.message.content, stopped.finish_reason) == ("The capital of Fra", "stop")
    cut = chat_both_ways(served, max_completion_tokens=20, max_tokens=5, extra_body={"ignore_eos": True})
    assert (cut.usage.completion_tokens, cut.choices[0].finish_reason) == (20, "length")


def test_choices_differ_and_a_seed_repeats_them(tiny: Path) -> None:
    fields = {"n": 3, "seed": 7, "temperature": 5, "top_p": 1, "max_completion_tokens": 6}
    # One at a time: which choices share a step is a race, and a batch's shape moves the last bit of the logits.
    with serving(str(tiny), max_batch=1) as served:
        answer = chat_both_ways(served, **fields, extra_body={"top_k": -1, **NO_THINKING})
    assert len({choice.message.content for choice in answer.choices}) == 3


def test_chat_logprobs_are_transformers(served: Served) -> None:
    fields = {"logprobs": True, "top_logprobs": 3, "max_completion_tokens": 6, "extra_body": {"return_token_ids": True}}
    answer = chat_both_ways(served, **fields)
    prompt, ids, entries = answer.prompt_token_ids, answer.choices[0].token_ids, answer.choices[0].logprobs.content
    tokenizer: Any = AutoTokenizer.from_pretrained(served.model)
    assert prompt == tokenizer.apply_chat_template(FRANCE, add_generation_prompt=True)["input_ids"]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == tokenizer.decode(ids)
    assert all(entry.top_logprobs[0].token == entry.token for entry in entries)

    def top_three(dtype: torch.dtype) -> torch.Tensor:
        model: Any = AutoModelForCausalLM.from_pretrained(served.model, dtype=dtype)
        with torch.no_grad():
            logits: torch.Tensor = model(torch.tensor([prompt + ids[:-1]])).logits[0, -len(ids) :]
        return logits.float().log_softmax(-1).topk(3).values

    exact, bf16 = top_three(torch.float32), top_three(torch.bfloat16)
    ours = torch.tensor([[top.logprob for top in entry.top_logprobs] for entry in entries])
    assert (ours - exact).abs().mean() <= 2 * (bf16 - exact).abs().mean()


def test_completions(served: Served) -> None:
    fields = {"logprobs": 2, "max_tokens": 2, "extra_body": {"return_token_ids": True}}
    [choice] = checked(served.complete(**fields)).choices
    assert choice.text.startswith(" Paris")
    assert "".join(choice.logprobs.tokens) == choice.text
    assert choice.logprobs.text_offset == [0, len(choice.logprobs.tokens[0])]
    assert [max(top.values()) for top in choice.logprobs.top_logprobs] == choice.logprobs.token_logprobs

    pieces = [chunk.choices[0] for chunk in served.complete(**fields, stream=True)]
    assert "".join(piece.text for piece in pieces) == choice.text
    for name, values in choice.logprobs.to_dict().items():
        assert [value for piece in pieces for value in piece.logprobs.to_dict()[name]] == values

    echoed = served.complete(prompt=[choice.prompt_token_ids] * 2, max_tokens=2, echo=True)
    assert [each.text for each in echoed.choices] == ["The capital of France is" + choice.text] * 2
    assert served.complete(extra_body={"ignore_eos": True}).usage.completion_tokens == 16


def test_a_schema_is_enforced(served: Served) -> None:
    parsed = served.client.chat.completions.parse(
        model=served.model, messages=FRANCE, response_format=Answer, temperature=0, max_completion_tokens=200
    )
    assert isinstance(parsed.choices[0].message.parsed, Answer)
    schema = {"type": "json_schema", "json_schema": {"name": "place", "schema": {"enum": ["北京", "Rome"]}}}
    assert json.loads(chat_both_ways(served, response_format=schema).choices[0].message.content) in ("北京", "Rome")
    [choice] = served.chat(
        response_format={"type": "json_object"}, max_completion_tokens=4, extra_body=NO_THINKING
    ).choices
    assert choice.message.content.lstrip().startswith("{")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Answer"}}])
def test_a_call_can_be_forced(served: Served, choice: object) -> None:
    tools = [openai.pydantic_function_tool(Answer)]
    fields = {"parallel_tool_calls": False, "extra_body": NO_THINKING}
    answer = chat_both_ways(served, tools=tools, tool_choice=choice, max_completion_tokens=200, **fields)
    assert (answer.choices[0].finish_reason, answer.choices[0].message.content) == ("tool_calls", None)
    for call in answer.choices[0].message.tool_calls:
        assert call.function.name == "Answer"
        Answer.model_validate_json(call.function.arguments)


def test_required_calls_can_be_a_list(toy: Served) -> None:
    # The model was not trained to end one.
    tokenizer: Any = AutoTokenizer.from_pretrained(toy.model)
    fields = {"logit_bias": {tokenizer.convert_tokens_to_ids("]"): 100}, "extra_body": NO_THINKING}
    tools = [openai.pydantic_function_tool(Answer)]
    [choice] = chat_both_ways(toy, tools=tools, tool_choice="required", max_completion_tokens=200, **fields).choices
    [call] = choice.message.tool_calls
    Answer.model_validate_json(call.function.arguments)


def test_thinking(toy: Served) -> None:
    assert chat_both_ways(toy).choices[0].message.reasoning_content == "France: Paris."
    for fields in ({"extra_body": NO_THINKING}, {"reasoning_effort": "none"}):
        message = chat_both_ways(toy, **fields).choices[0].message
        assert message.to_dict() == {"role": "assistant", "content": "The capital of France is Paris."}


def test_characters_that_span_tokens(toy: Served) -> None:
    [choice] = chat_both_ways(toy, messages=[{"role": "user", "content": "Hello!"}], logprobs=True).choices
    assert not choice.message.content.isascii()
    assert choice.message.content in b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode()


def test_a_tool_call_and_its_result(toy: Served) -> None:
    [choice] = chat_both_ways(toy, tools=[CAPITAL_TOOL]).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_capital")
    assert json.loads(call.function.arguments) == {"country": "France"}

    messages = [*FRANCE, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Paris"}]
    for fields in ({"messages": messages}, {"tool_choice": "none"}):
        [choice] = chat_both_ways(toy, tools=[CAPITAL_TOOL], **fields).choices
        assert (choice.finish_reason, choice.message.content) == ("stop", "The capital of France is Paris.")


def test_the_clients_own_accumulator_reads_a_stream(toy: Served) -> None:
    tools: Any = [CAPITAL_TOOL]
    with toy.client.chat.completions.stream(model=toy.model, messages=FRANCE, tools=tools, temperature=0) as stream:
        [call] = stream.get_final_completion().choices[0].message.tool_calls or []
    assert json.loads(call.function.arguments) == {"country": "France"}


def test_tools_are_refused_where_the_template_has_another_syntax(granite: Served) -> None:
    with pytest.raises(openai.BadRequestError) as caught:
        granite.chat(tools=[CAPITAL_TOOL])
    assert caught.value.param == "tools"


def test_errors(served: Served) -> None:
    with pytest.raises(openai.AuthenticationError):
        served.client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError) as unknown:
        served.chat(model="gpt-4")
    assert unknown.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError) as too_long:
        served.complete(prompt="a b " * 2000, stream=True)
    assert too_long.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refused:
        served.chat(extra_body={"use_beam_search": True})
    assert (refused.value.param, refused.value.code) == ("use_beam_search", "unsupported_parameter")
    with pytest.raises(openai.APIStatusError) as too_large:
        served.complete(prompt="a" * (16 << 20))
    assert too_large.value.status_code == 413
