"""What a reader pays when a file's matches are scattered, or after many small pushes."""

import json
import random
from pathlib import Path
from statistics import median

import network
import tools
import trees
from measure import Bench, Failure
from results import MB, MIB, Figure, Result
from trees import Tree

FILE_BYTES = 64 * MIB
TILE = 4096
PUSHES = 200
EDITS = 10
EDIT_BYTES = 100
# Requests rise and fall as slivers gather and are merged, so the last version alone could flatter.
PULLED_VERSIONS = 20


def some_weights(bench: Bench) -> bytes:
    with trees.checkpoint(bench.corpus).open("rb") as checkpoint:
        return checkpoint.read(FILE_BYTES)


def source(bench: Bench) -> Path:
    return bench.scratch / "tree" / "model.bin"


def push(bench: Bench, content: bytes | bytearray) -> int:
    """Push one file as the ref `model`, and return the bytes of packs written."""
    source(bench).parent.mkdir(exist_ok=True)
    source(bench).write_bytes(content)
    pushed = bench.run(tools.push(bench, source(bench).parent, "model"))
    return int(json.loads(pushed)["stats"]["written_bytes"])


def pull(bench: Bench) -> dict[str, int]:
    """The statistics of a checked pull of the last push."""
    tools.clear_node(bench)
    stats: dict[str, int] = json.loads(bench.run([*tools.pull(bench, "model"), "--json"]))["stats"]
    Tree(source(bench).parent).check(tools.destination(bench))
    return stats


def push_again(bench: Bench, content: bytes | bytearray) -> None:
    if written := push(bench, content):
        raise Failure(f"pushing the same file again wrote {written} bytes")


def retiled(bench: Bench, result: Result) -> None:
    # Noise, so that bytes read can be set against the file's size.
    rng = random.Random(1)
    original = rng.randbytes(FILE_BYTES)
    tiles = [original[at : at + TILE] for at in range(0, FILE_BYTES, TILE)]
    rng.shuffle(tiles)
    with network.minio(bench):
        push(bench, original)
        written = push(bench, b"".join(tiles))
        stats = pull(bench)
        push_again(bench, b"".join(tiles))
    what = "Bytes read for a file re-tiled in 4 KiB pieces"
    note = f"{stats['requests']} requests; its push stored {written / FILE_BYTES:.2f}x its size"
    result.figures.append(Figure(what, stats["read_bytes"] / FILE_BYTES, "times its size", note))


def ageing(bench: Bench, result: Result) -> None:
    rng, content = random.Random(1), bytearray(some_weights(bench))
    written, requests = [], []
    with network.minio(bench):
        push(bench, content)
        for number in range(PUSHES):
            for _ in range(EDITS):
                at = rng.randrange(len(content) - EDIT_BYTES)
                content[at : at + EDIT_BYTES] = rng.randbytes(EDIT_BYTES)
            written.append(push(bench, content))
            if number >= PUSHES - PULLED_VERSIONS:
                requests.append(pull(bench)["requests"])
        push_again(bench, content)
    what = f"Requests to pull 64 MiB after {PUSHES} pushes of ten small edits each"
    note = f"{min(requests)} to {max(requests)} over the last {PULLED_VERSIONS} versions"
    result.figures.append(Figure(what, requests[-1], "requests", note))
    note = f"the median push {median(written) / MB:.3f} MB; the largest {max(written) / MB:.2f} MB"
    result.figures.append(Figure(f"Stored: those {PUSHES} pushes", sum(written) / MB, "MB", note))
