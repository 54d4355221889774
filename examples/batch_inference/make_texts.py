"""Makes up texts of 5 to 15 sentences, the same ones each time: `python make_texts.py DIR COUNT`."""

import random
import sys
from pathlib import Path

PARTS = [
    ["On Monday", "After the storm", "Before sunrise", "Late in the autumn", "For the third time", "Without warning"],
    ["the baker", "a tired engineer", "our neighbour", "the harbour pilot", "an old gardener", "the night nurse"],
    ["repaired", "measured", "sold", "painted", "photographed", "borrowed"],
    ["a wooden boat", "the broken oven", "two copper kettles", "the garden wall", "a small telescope", "the red van"],
    ["behind the station.", "near the river.", "in the market.", "at the school.", "on the hill.", "by the bridge."],
]

directory, count = Path(sys.argv[1]), int(sys.argv[2])
directory.mkdir(exist_ok=True)
chance = random.Random(0)
for number in range(count):
    sentences = (" ".join(map(chance.choice, PARTS)) for _ in range(chance.randint(5, 15)))
    (directory / f"{number:05}.txt").write_text(" ".join(sentences) + "\n")
