#!/usr/bin/env python3
"""Write small seeded random checkpoints that between them turn every supported config option on and off.

    make_random_models.py OUT_DIR [--only NAME...]

Each gets a folder, with transformers' results in `reference.json` and `golden.safetensors`.
"""

from fixtures.command import choose_models, quieten
from fixtures.random_models import RECIPES, write

if __name__ == "__main__":
    quieten()
    write(*choose_models(__doc__, RECIPES))
