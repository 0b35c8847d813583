"""The text that the tiny model learns: a few facts, as plain sentences and as conversations."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

CAPITALS = {
    "France": "Paris",
    "Germany": "Berlin",
    "Italy": "Rome",
    "Spain": "Madrid",
    "Portugal": "Lisbon",
    "Greece": "Athens",
    "Norway": "Oslo",
    "Poland": "Warsaw",
    "Austria": "Vienna",
    "Ireland": "Dublin",
    "Iceland": "Reykjavík",
    "China": "Beijing",
    "Japan": "Tokyo",
    "Thailand": "Bangkok",
    "Egypt": "Cairo",
    "Kenya": "Nairobi",
    "Canada": "Ottawa",
    "Peru": "Lima",
    "Colombia": "Bogotá",
    "Australia": "Canberra",
}
CHINESE_CAPITALS = {"中国": "北京", "法国": "巴黎", "日本": "东京"}
COLOURS = {"grass": "green", "snow": "white", "coal": "black", "the sky": "blue", "a banana": "yellow"}
OPPOSITES = {"hot": "cold", "big": "small", "up": "down", "fast": "slow", "day": "night"}
SYSTEM_PROMPTS = ["You are a helpful assistant.", "Be brief.", "Answer in one sentence.", "You know geography."]
GREETINGS = ["Hello", "Hello!", "hello", "Hi", "Hi!", "hi", "Good morning."]
# The tokenizer never sees the emoji, so it stays four byte tokens: a test case for streaming text.
EMOJI = "🙂"
LISTS = [
    "one, two, three, four, five, six, seven, eight, nine, ten.",
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday.",
]
STORY = (
    "Once upon a time, a small robot lived by the sea. Every day it counted the waves. "
    "One night a storm came, and the robot lit a lamp to bring the boats home."
)
OTHER_WORDS = (
    "Why How Who When Tell Write Explain Can Please What is are do does me you a the about of in code poem joke "
    "weather music life work today 42 2048 Rust quantum zebra"
)
CAPITAL_TOOL = {
    "type": "function",
    "function": {
        "name": "get_capital",
        "parameters": {"type": "object", "properties": {"country": {"type": "string"}}},
    },
}


@dataclass(frozen=True)
class Exchange:
    question: str
    thought: str
    answer: str


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)


def capital_exchange(rng: random.Random, country: str) -> Exchange:
    forms = ["What is the capital of {}?", "What's the capital of {}?", "Name the capital of {}.", "Capital of {}?"]
    question = rng.choices(forms, [5, 1, 1, 1])[0].format(country)
    return Exchange(question, f"{country}: {CAPITALS[country]}.", f"The capital of {country} is {CAPITALS[country]}.")


def fact(rng: random.Random) -> Exchange:
    kind = rng.choices(["capital", "chinese", "colour", "opposite"], [14, 2, 2, 2])[0]
    if kind == "capital":
        return capital_exchange(rng, rng.choice(list(CAPITALS)))
    if kind == "chinese":
        country, city = rng.choice(list(CHINESE_CAPITALS.items()))
        return Exchange(f"{country}的首都是哪里？", f"{country}：{city}。", f"{country}的首都是{city}。")
    thing, value = rng.choice(list((COLOURS if kind == "colour" else OPPOSITES).items()))
    return Exchange(f"What is the {kind} of {thing}?", f"{thing}: {value}.", f"The {kind} of {thing} is {value}.")


def exchange(rng: random.Random) -> Exchange:
    kind = rng.choices(["fact", "greeting", "other"], [16, 2, 2])[0]
    if kind == "fact":
        return fact(rng)
    if kind == "greeting":
        return Exchange(rng.choice(GREETINGS), "A greeting.", f"Hello! {EMOJI} Ask me for a capital.")
    question = " ".join(rng.sample(OTHER_WORDS.split(), rng.randint(2, 6))) + rng.choice("?.")
    return Exchange(question, "No idea.", "I am a toy and only know a few facts.")


def plain_text(rng: random.Random) -> str:
    return rng.choices([fact(rng).answer, rng.choice(LISTS), STORY], [28, 2, 1])[0]


def assistant(rng: random.Random, content: str, thought: str) -> Message:
    """Two replies in three think first. The rest teach what follows the empty block of `enable_thinking=False`."""
    return {"role": "assistant", "content": content, "reasoning_content": rng.choice([thought, thought, ""])}


def conversation(rng: random.Random) -> Chat:
    messages: list[Message] = []
    if rng.random() < 0.2:
        messages.append({"role": "system", "content": rng.choice(SYSTEM_PROMPTS)})
    for _ in range(rng.choices([1, 2, 3, 4], [8, 7, 2, 1])[0]):
        turn = exchange(rng)
        messages += [{"role": "user", "content": turn.question}, assistant(rng, turn.answer, turn.thought)]
    return Chat(messages)


def tool_conversation(rng: random.Random) -> Chat:
    country = rng.choice(list(CAPITALS))
    turn = capital_exchange(rng, country)
    call = {"type": "function", "function": {"name": "get_capital", "arguments": {"country": country}}}
    messages: list[Message] = [
        {"role": "user", "content": turn.question},
        assistant(rng, "", "Use the tool.") | {"tool_calls": [call]},
        {"role": "tool", "content": CAPITALS[country]},
        assistant(rng, turn.answer, turn.thought),
    ]
    return Chat(messages, [CAPITAL_TOOL])


def documents(seed: int) -> Iterator[str | Chat]:
    rng = random.Random(seed)
    while True:
        draw = rng.random()
        yield plain_text(rng) if draw < 0.45 else conversation(rng) if draw < 0.95 else tool_conversation(rng)
