"""An HTTP worker that serves a prepared OpenVINO blob, and turns ready only once it is warm.

GET  /ready      503 until the model is loaded and has run once, then 200
POST /generate   {"prompts": ["…"], "new_tokens": 8} -> {"tokens": [[…]], "text": ["…"]}

The blob maps right-padded `input_ids` and the position `last` to logits, as those of
benches/corpus do. It is imported as compiled: the worker never sees a source model.
"""

import argparse
import io
import json
import signal
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

# OpenVINO reports usage by default; switch that off before it loads.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import numpy as np
import openvino as ov
from tokenizers import Tokenizer

MAX_BODY_BYTES = 1 << 20


class Engine:
    def __init__(self, folder: Path) -> None:
        # The blob does not carry its precision, and the default depends on the CPU.
        precision = {"INFERENCE_PRECISION_HINT": "f32"}
        blob = io.BytesIO((folder / "model.blob").read_bytes())
        self.model = ov.Core().import_model(blob, "CPU", precision)
        self.batch, self.sequence = self.model.input("input_ids").shape
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        self.turn = threading.Lock()
        self.passes = 0

    def generate(self, prompts: list[str], count: int) -> list[list[int]]:
        """The next `count` greedy tokens of each prompt."""
        if not 1 <= len(prompts) <= self.batch:
            raise ValueError(f"send at least one prompt, and at most {self.batch}")
        rows = [list(self.tokenizer.encode(prompt).ids) for prompt in prompts]
        if count < 1 or not all(rows):
            raise ValueError("send no empty prompt, and ask for at least one token")
        if max(map(len, rows)) + count > self.sequence:
            raise ValueError(f"a prompt and its new tokens must fit in {self.sequence} tokens")
        rows += [[0] for _ in range(self.batch - len(rows))]
        with self.turn:
            for _ in range(count):
                ids = np.array([row + [0] * (self.sequence - len(row)) for row in rows], np.int64)
                last = np.array([[len(row) - 1] for row in rows], np.int64)
                logits = self.model({"input_ids": ids, "last": last})[0]
                self.passes += 1
                for row, scores in zip(rows, logits, strict=True):
                    row.append(int(scores.argmax()))
        return [row[-count:] for row in rows[: len(prompts)]]


class Handler(BaseHTTPRequestHandler):
    engine: Engine | None = None
    timeout = 30

    def do_GET(self) -> None:
        if self.path != "/ready":
            self.answer(HTTPStatus.NOT_FOUND, error="use GET /ready or POST /generate")
        elif self.engine is None:
            self.answer(HTTPStatus.SERVICE_UNAVAILABLE, error="warming up")
        else:
            self.answer(HTTPStatus.OK, passes=self.engine.passes)

    def do_POST(self) -> None:
        if self.path != "/generate":
            self.answer(HTTPStatus.NOT_FOUND, error="use GET /ready or POST /generate")
        elif self.engine is None:
            self.answer(HTTPStatus.SERVICE_UNAVAILABLE, error="warming up")
        else:
            try:
                tokens = self.engine.generate(*self.read_request())
            except ValueError as error:
                self.answer(HTTPStatus.BAD_REQUEST, error=str(error))
            else:
                text = [self.engine.tokenizer.decode(row) for row in tokens]
                self.answer(HTTPStatus.OK, tokens=tokens, text=text)

    def read_request(self) -> tuple[list[str], int]:
        length = int(self.headers.get("Content-Length", 0))
        if not 0 < length <= MAX_BODY_BYTES:
            raise ValueError(f"send a body of 1 to {MAX_BODY_BYTES} bytes")
        body = json.loads(self.rfile.read(length))
        if isinstance(body, dict):
            prompts, count = body.get("prompts"), body.get("new_tokens", 8)
            are_texts = isinstance(prompts, list) and all(isinstance(it, str) for it in prompts)
            if are_texts and isinstance(count, int):
                # JSON allows half a surrogate pair. This raises a ValueError that names it.
                "".join(body["prompts"]).encode()
                return body["prompts"], count
        raise ValueError("send `prompts` as a list of strings, and `new_tokens` as a number")

    def answer(self, status: HTTPStatus, **fields: object) -> None:
        body = json.dumps(fields).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Probes would fill the log."""


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve a prepared OpenVINO blob over HTTP.")
    parser.add_argument("folder", type=Path, help="the folder that onggi prepared")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    # PID 1 has no default action for SIGTERM.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    server = ThreadingHTTPServer((args.host, args.port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    engine = Engine(args.folder)
    engine.generate(["Hello"], 1)
    Handler.engine = engine
    print(f"warm: batch {engine.batch}, sequence {engine.sequence}", flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
