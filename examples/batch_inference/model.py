"""MiniLM, which turns a text into 384 numbers. Nothing here knows of batchctl."""

import os
from functools import partial
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this as it loads.

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

# With a commit named, every worker has the same weights, and a file that is cached costs no request.
fetch = partial(hf_hub_download, "Xenova/all-MiniLM-L6-v2", revision="751bff37182d3f1213fa05d7196b954e230abad9")
MOST_TOKENS = 256


class Model:
    def __init__(self) -> None:
        tokenizer = Tokenizer.from_file(fetch("tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = None, Truncation(MOST_TOKENS)
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # A worker has one CPU, and by default each would take them all.
        self._session = onnxruntime.InferenceSession(fetch("onnx/model.onnx"), options)

    def embed(self, text: str) -> np.ndarray:
        """The mean of its tokens' vectors, scaled to a length of 1."""
        ids = np.array([self._tokenizer.encode(text).ids], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = self._session.run(["last_hidden_state"], inputs)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    def embed_file(self, source: str | Path, target: str | Path) -> None:
        """Writes one number a line."""
        vector = self.embed(Path(source).read_text(encoding="utf-8"))
        Path(target).write_text("".join(f"{number:.9g}\n" for number in vector.tolist()))
