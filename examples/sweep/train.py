"""Trains a model that predicts each character from those before it, and reports how well it does on other text."""

# Parameters keep the case in which they were typed.
# ruff: noqa: SIM112

import json
import math
import os
from collections import Counter
from pathlib import Path

order, smoothing = int(os.environ["order"]), float(os.environ["smoothing"])
training = Path(f"data/{os.environ['corpus']}.txt").read_text(encoding="utf-8")
validation = Path("data/validation.txt").read_text(encoding="utf-8")


def ngrams(text: str) -> list[str]:
    return [text[start : start + order] for start in range(len(text) - order + 1)]


counts = Counter(ngrams(training))
contexts = Counter(ngram[:-1] for ngram in ngrams(training))
alphabet = len(set(training + validation))
bits = [
    -math.log2((counts[ngram] + smoothing) / (contexts[ngram[:-1]] + smoothing * alphabet))
    for ngram in ngrams(validation)
]

result = {"bits_per_char": round(sum(bits) / len(bits), 3), "ngrams": len(counts)}
Path(os.environ["BATCH_RESULT"]).write_text(json.dumps(result))
