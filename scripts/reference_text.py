"""English text for the prompts of trained models' references."""

import random

PASSAGE = """\
The capital of France is Paris, and the river that runs through it is the Seine. For centuries most of what the city \
ate and burned arrived by water. Barges brought grain from the plains and timber from the hills, and a dry summer \
could double the price of bread.

A lock is a simple machine. It has two pairs of gates and a chamber between them. When a boat wants to go upstream, \
the keeper closes the lower gates behind it and opens the sluices at the top. Water pours in, the boat rises, and \
once the levels are equal a child could push the upper gates open. No pump is needed, because gravity does the work.

Marguerite Oudin kept the lock at Saint-Aubert for thirty-one years. She rose before dawn, greased the gears, and \
raked the leaves out of the channel. In winter she broke the ice with an iron pole. The boatmen trusted her to know \
which bridges were too low after rain, and they left letters with her for one another, since everyone had to stop \
there sooner or later.

When the railway came, people said that the canal would be empty within ten years. They were wrong, but only about \
the date. Coal and stone were too heavy and too cheap to hurry, so they stayed on the water long after the passengers \
had gone. Today the towpath belongs to cyclists and herons, and the keeper's house is a small museum. Its best \
exhibit is the ledger in which she wrote down every boat that passed.
"""
BOATS = ["Heron", "Two Sisters", "Patience", "Northern Star", "Juliette", "Good Hope", "Otter", "Saint Nicholas"]
CARGOES = ["coal", "wheat", "salt", "oak planks", "roof tiles", "wine", "sand", "apples", "wool", "iron bars"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
ENTRIES = [
    "On {day} the {boat} went upstream with {number} tons of {cargo}.",
    "The {boat} waited {number} minutes in the fog, and her {cargo} got wet.",
    "A load of {cargo} came down on {day}; the master of the {boat} paid {number} francs.",
    "No sign of the {boat}, which was due on {day} with {cargo}.",
]


def ledger(entries: int) -> str:
    """Sentences that cannot be predicted from one another, to fill a long prompt without repeating it."""
    rng = random.Random(0)
    return " ".join(
        rng.choice(ENTRIES).format(
            day=rng.choice(DAYS), boat=rng.choice(BOATS), cargo=rng.choice(CARGOES), number=rng.randint(2, 99)
        )
        for _ in range(entries)
    )
