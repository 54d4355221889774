"""The same work with no batchctl: `python loop.py OUTPUT_DIR FILE...`."""

import sys
from pathlib import Path

from model import Model

output_dir, *files = map(Path, sys.argv[1:])
output_dir.mkdir(exist_ok=True)
model = Model()
for file in files:
    model.embed_file(file, output_dir / file.name)
