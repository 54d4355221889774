"""MiniLM behind HTTP. POST a text to /embed, and get its vector with one number a line."""

import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "batch_inference"))

from model import Model


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.answer(200 if self.path == "/health" else 404, "")

    def do_POST(self) -> None:
        try:
            text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        except UnicodeDecodeError:
            self.answer(400, "the text is not UTF-8\n")
        else:
            self.answer(200, "".join(f"{number:.9g}\n" for number in model.embed(text).tolist()))

    def answer(self, status: int, body: str) -> None:
        self.send_response_only(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())


# The port opens only once the model is loaded, so the probe cannot pass too early.
model = Model()
print("the model is loaded")
ThreadingHTTPServer((os.environ["BATCH_HOST"], int(os.environ["BATCH_PORT"])), Handler).serve_forever()
