"""Looking after a store: mirroring it, collecting it and verifying it."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import network
import tools
from cases_download import WANTED
from measure import Bench, Command, Contender, Failure
from results import Figure, Result
from tools import BUCKET, STORE
from trees import Tree

MIRRORED_REFS = 200
NAMED_REFS = 500
# Past 88 characters, a ref's name has to be read from one of its objects.
LONG_START = "a-name-that-does-not-fit-into-a-key-" * 3


def onggi(bench: Bench, store: str, *words: str) -> Command:
    return [bench.onggi, "--store", store, "--json", *words]


def mirror(bench: Bench, result: Result) -> None:
    """Every ref names an artifact with a file and a profile of its own."""
    target, template = f"s3://{BUCKET}/mirror", json.loads(tools.profile(bench).read_text())

    def publish(batch: int) -> None:
        folder, declared = bench.scratch / f"b{batch}", bench.scratch / f"b{batch}.json"
        folder.mkdir()
        (folder / "graph.bin").write_text(f"batch {batch}\n" * 100)
        declared.write_text(json.dumps({**template, "batch": batch}))
        bench.run(tools.push(bench, folder, f"many/b{batch}", declared=declared))

    def versions() -> int:
        return int(json.loads(tools.objects(bench, "du", "mirror/refs"))["count"]) // 2

    def check() -> None:
        if len(json.loads(bench.output)["artifacts"]) != MIRRORED_REFS:
            raise Failure("copy did not report every artifact")

    def copy(label: str, rounds: int) -> float:
        command = onggi(bench, STORE, "copy", "--to", target, "*")
        with network.distant(bench):
            return bench.alone(result, Contender(label, command, check=check), rounds).seconds

    with network.minio(bench):
        publish(1)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(publish, range(2, MIRRORED_REFS + 1)))
        first = copy("first copy", 1)
        before = versions()
        again = copy("unchanged", bench.few_rounds)
        requests, added = json.loads(bench.output)["stats"]["requests"], versions() - before
        listed = [json.loads(bench.run(onggi(bench, it, "ls")))["refs"] for it in (STORE, target)]
        if listed[0] != listed[1]:
            raise Failure("the mirror's refs differ from the source's")
        bench.run(onggi(bench, target, "verify", "*"))
    what = f"`copy '*'` of {MIRRORED_REFS} refs"
    note = f"{added} new ref versions; {again:.1f} s between distant stores"
    result.figures.append(Figure(f"{what} with nothing changed", requests, "requests", note))
    result.figures.append(Figure(f"First {what}, distant stores", first, "s"))


def long_names(bench: Bench, result: Result) -> None:
    """All refs name one artifact, so `inspect` has to read every name."""
    folder = bench.scratch / "tiny"
    folder.mkdir()
    (folder / "graph.bin").write_bytes(bytes(range(256)))

    def expect(key: str, count: int) -> None:
        found = json.loads(bench.output)[key]
        if (found if isinstance(found, int) else len(found)) != count:
            raise Failure(f"{key} should count {count}")

    contenders = []
    with network.minio(bench):
        for length, start in (("long", LONG_START), ("short", "short-")):
            store = f"s3://{BUCKET}/{length}"
            refs = [f"--ref={start}{number}" for number in range(NAMED_REFS)]
            bench.run(onggi(bench, store, "push", *refs, str(folder)))
            for words, check in (
                (["gc"], partial(expect, "kept_artifacts", 1)),
                (["inspect", f"{start}0"], partial(expect, "refs", NAMED_REFS)),
            ):
                command = onggi(bench, store, *words)
                contenders.append(Contender(f"{words[0]}, {length}", command, check=check))
        with network.distant(bench):
            runs = bench.race(result, contenders, min(bench.rounds, 3))
    for verb in ("gc", "inspect"):
        what = f"`{verb}` with {NAMED_REFS} refs of long names, distant store"
        note = f"{runs[f'{verb}, short'].seconds:.1f} s with short names"
        result.figures.append(Figure(what, runs[f"{verb}, long"].seconds, "s", note))


def verify(bench: Bench, result: Result) -> None:
    tree = Tree(bench.corpus / WANTED)

    def check() -> None:
        report = json.loads(bench.output)
        if not report["verified"] or report["manifest"] != pushed["manifest"]:
            raise Failure("verify did not pass the build")

    with network.minio(bench):
        pushed = json.loads(bench.run(tools.push(bench, tree.folder, WANTED)))
        verifying = Contender("verify", onggi(bench, STORE, "verify", WANTED), check=check)
        pulling = tools.download(bench, "pull --no-sync", tools.pull(bench, WANTED), tree)
        runs = bench.race(result, [verifying, pulling], bench.rounds)
    result.compare("`verify`", runs[verifying.label], [runs[pulling.label]])
