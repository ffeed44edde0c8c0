"""The longer run's engine: examples/worker, held to the tokens of the original build."""

import json
from pathlib import Path

import python_image
from cluster import (
    CHECKOUT,
    Failure,
    Json,
    check,
    get,
    http,
    is_ready,
    name,
    run,
    wait_for,
)

BATCHES = (
    ("The capital of France is", "Once upon a time", "def fibonacci(n):", "Water boils at"),
    ("The largest planet is", "import numpy as", "Dear Sir or Madam,", "Two plus two equals"),
    ("Kimchi is made from", "SELECT name FROM", "The opposite of cold is", "In the year 1969,"),
)

PACKAGES = ("numpy", "numpy.libs", "openvino", "packaging", "tokenizers")

# Without these the worker cannot read a source model, so it cannot compile one. The IR reader
# stays, since it also reads blobs.
SOURCE_READERS = [
    f"*{kind}*frontend*" for kind in ("onnx", "tensorflow", "pytorch", "paddle", "jax", "gguf")
]

ORIGINAL = """
import json, sys
sys.path.insert(0, sys.argv.pop(1))
import run_engine
for run_engine.PROMPTS in json.load(sys.stdin):
    run_engine.main()
"""


def load_worker(python: Path) -> None:
    program = CHECKOUT / "examples/worker/worker.py"
    python_image.load("onggi-worker", python, program, PACKAGES, without=SOURCE_READERS)


def check_warm_up(pod: Json) -> None:
    """Watches a pod from before its engine listens until it is ready."""
    url = f"http://{pod['status']['podIP']}:8080/ready"
    status = wait_for("the worker to listen", lambda: http(url)[0], pause=0.05)
    # In this order, so that a warm-up that ends between the two looks does no harm.
    is_early = is_ready(get(f"pod/{name(pod)}")) and http(url)[0] != 200
    check(status == 503 and not is_early, "the pod is not ready while its worker warms up", status)

    def look() -> bool:
        now = get(f"pod/{name(pod)}")
        if now["status"]["containerStatuses"][0]["restartCount"]:
            raise Failure("the worker crashed")
        return is_ready(now)

    wait_for("the worker to turn ready", look)
    status, body = http(url)
    check(status == 200 and json.loads(body)["passes"] == 1, "it has run once when ready", body)


def check_tokens(pod: Json, python: Path, build: Path) -> None:
    served = []
    for prompts in BATCHES:
        request = {"prompts": prompts, "new_tokens": 8}
        status, body = http(f"http://{pod['status']['podIP']}:8080/generate", request)
        check(status == 200, f"the worker answers {prompts[0]!r} and three more", body)
        served.append(json.loads(body)["tokens"])
    script = (python, "-B", "-c", ORIGINAL, CHECKOUT / "benches/corpus", build)
    lines = run(*script, stdin=json.dumps(BATCHES)).splitlines()
    original = [json.loads(line)["tokens"] for line in lines]
    count = sum(len(row) for batch in served for row in batch)
    check(
        count == 96 and served == original, "its 96 tokens are the original's", (served, original)
    )
