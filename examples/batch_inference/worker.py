"""A pool's worker: it loads the model once, and then embeds one file after another."""

from model import Model

import batchctl.worker

model = Model()
for task in batchctl.worker.tasks():
    try:
        model.embed_file(task.input, task.output)
    except (OSError, UnicodeDecodeError) as error:
        task.fail(error)
