#!/usr/bin/env python3
"""Write a small seeded random MoE model in each quantised format.

    make_quantised_models.py OUT_DIR [--only NAME...]

Each folder's `reference.json` has transformers' results for the dequantised weights. In a W8A8 model the bf16 run,
which measures the noise, also quantises its activations. The f32 run never does.
"""

from fixtures.command import choose_models, quieten
from fixtures.quantised.models import RECIPES, write

if __name__ == "__main__":
    quieten()
    write(*choose_models(__doc__, RECIPES))
