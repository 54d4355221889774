"""`python prepare.py NAME` writes a training text, and the text to validate on. Both are from Python's own manual."""

import sys
from pathlib import Path
from pydoc_data.topics import topics

CHARACTERS = {"small": 20_000, "large": 200_000}

text = "".join(dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n")))
Path("data").mkdir(exist_ok=True)
Path(f"data/{sys.argv[1]}.txt").write_text(text[: CHARACTERS[sys.argv[1]]], encoding="utf-8")
Path("data/validation.txt").write_text(text[-10_000:], encoding="utf-8")
