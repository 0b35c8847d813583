#!/usr/bin/env python3
"""Make one of the tests' fixtures. test-data/README.md describes each."""

import argparse
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from fixtures import (
    attention,
    hybrid_layers,
    latent_layer,
    multiple_choice,
    operator_cases,
    reference,
    seeded_deepseek,
    seeded_heads,
    seeded_hybrids,
    templates,
)
from fixtures.command import quieten
from fixtures.tiny import head, training


def parse() -> tuple[Callable[..., None], dict[str, object]]:
    """The chosen module's `write`, and its arguments."""
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="FIXTURE")

    def command(name: str, module: ModuleType, **inputs: str) -> argparse.ArgumentParser:
        summary = (module.__doc__ or "").partition("\n")[0]
        added = commands.add_parser(
            name, help=summary, description=module.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        for argument, meaning in inputs.items():
            added.add_argument(argument, help=meaning)
        added.add_argument("out", type=Path)
        added.set_defaults(write=module.write)
        return added

    command("reference", reference, model="a model folder or a Hugging Face hub id").add_argument(
        "--random-ids", action="store_true", help="seeded random prompts, which need no tokenizer"
    )
    command("multiple-choice", multiple_choice, model="a model folder or a Hugging Face hub id")
    command("tiny-model", training).add_argument("--steps", type=int, default=900)
    command("tiny-head", head, model="the tiny model's folder")
    command("seeded-heads", seeded_heads)
    command("seeded-deepseek", seeded_deepseek)
    command("latent-layer", latent_layer)
    command("seeded-hybrids", seeded_hybrids)
    command("hybrid-layers", hybrid_layers)
    command("attention", attention)
    command("templates", templates)
    command("operator-cases", operator_cases)
    arguments = vars(parser.parse_args())
    return arguments.pop("write"), arguments


if __name__ == "__main__":
    write, arguments = parse()
    quieten()
    write(**arguments)
