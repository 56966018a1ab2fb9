"""Serves sentence embeddings from an ONNX model, in the format of OpenAI's /v1/embeddings."""

import base64
import json
import os
import signal
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer, Truncation

PORT = 8000
MODEL = "all-MiniLM-L6-v2"
MAX_TOKENS = 256  # sentence-transformers cuts this model's input here too.
MAX_TEXTS = 256
MAX_BODY = 1 << 20


class BadRequestError(Exception):
    """The request body is invalid."""


class Embedder:
    """Computes embeddings with the tokenizer and the ONNX model in `weights`."""

    def __init__(self, weights: Path) -> None:
        tokenizer = Tokenizer.from_file(str(weights / "tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=MAX_TOKENS)
        self.tokenizer = tokenizer.compile()
        self.session = onnxruntime.InferenceSession(weights / "onnx/model.onnx", providers=["CPUExecutionProvider"])

    def embed(self, text: str) -> tuple[np.ndarray, int]:
        """The mean of the tokens' vectors, scaled to length 1, and the number of tokens."""
        ids = np.array([self.tokenizer.encode(text).ids], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = self.session.run(["last_hidden_state"], inputs)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean), ids.size


def parse(body: bytes) -> tuple[list[str], bool]:
    """The texts of a request, and whether it wants base64, as OpenAI's client does."""
    try:
        request = json.loads(body)
        texts = [request["input"]] if isinstance(request["input"], str) else request["input"]
        "".join(texts).encode()  # This fails on anything but valid text.
    except (ValueError, LookupError, TypeError, RecursionError):
        texts = None
    if not isinstance(texts, list) or not 0 < len(texts) <= MAX_TEXTS:
        raise BadRequestError(f"Send a JSON object whose `input` is a text, or a list of 1 to {MAX_TEXTS} texts.")
    return texts, request.get("encoding_format") == "base64"


def embeddings(embedder: Embedder, texts: list[str], as_base64: bool) -> dict:
    data, tokens = [], 0
    for index, text in enumerate(texts):
        vector, count = embedder.embed(text)
        encoded = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": encoded})
        tokens += count
    return {"object": "list", "model": MODEL, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


class Server(ThreadingHTTPServer):
    """An HTTP server whose handlers share one `Embedder`."""

    request_queue_size = 256

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        super().__init__(("0.0.0.0", PORT), Handler)


class Handler(BaseHTTPRequestHandler):
    """Handles the health, models and embeddings routes."""

    server: Server

    def do_GET(self) -> None:
        if self.path == "/health":
            self.reply(200, {"status": "ok"})
        elif self.path == "/v1/models":
            self.reply(200, {"object": "list", "data": [{"id": MODEL, "object": "model"}]})
        else:
            self.refuse(404, "There is no such route.")

    def do_POST(self) -> None:
        try:
            body = self.read_body()
            if self.path == "/v1/embeddings":
                self.reply(200, embeddings(self.server.embedder, *parse(body)))
            else:
                self.refuse(404, "There is no such route.")
        except BadRequestError as error:
            self.refuse(400, str(error))

    def read_body(self) -> bytes:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_BODY:
            raise BadRequestError(f"Send a Content-Length of at most {MAX_BODY} bytes.")
        return self.rfile.read(int(length))

    def refuse(self, status: int, message: str) -> None:
        self.reply(status, {"error": {"message": message}})

    def reply(self, status: int, document: dict) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    # A container's first process ignores SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # The port opens only once the model is loaded, so any answer from /health means ready.
    Server(Embedder(Path(os.environ["TT_MODEL_WEIGHTS_DIR"]))).serve_forever()
