"""The cold, warm and push cases beside another build of onggi, to find a regression."""

from dataclasses import replace
from functools import partial

import network
import tools
from cases_download import (
    ANY_BUILD,
    HELD,
    WANTED,
    prefetch,
    preparing,
    publish_builds,
    unsynced,
)
from cases_store import stored_bytes
from measure import Bench, Contender, Failure
from results import Result
from trees import Tree

BASELINE = "baseline"


def pushing(bench: Bench, label: str, tree: Tree, after_variant: bool) -> Contender:
    store = f"s3://{tools.BUCKET}/pushed"

    def prepare_store() -> None:
        if stored_bytes(bench, "pushed"):
            tools.objects(bench, "rm", "pushed")
        if after_variant:
            declared = tools.profile(bench, HELD)
            bench.run(tools.push(bench, bench.corpus / HELD, HELD, store, declared))

    check = tools.read_back(bench, tools.pull(bench, WANTED, store), tree)
    return Contender(label, tools.push(bench, tree.folder, WANTED, store), prepare_store, check)


def baseline(bench: Bench, result: Result) -> None:
    if bench.baseline is None:
        raise Failure("this case needs --baseline BINARY")
    builds = {"onggi": bench, BASELINE: replace(bench, onggi=bench.baseline)}
    cache = bench.scratch / "cache"
    with network.minio(bench):
        tree = publish_builds(bench)
        prefetch(bench, cache, WANTED)
        for work, flags in (("Cold", []), ("Warm-cache", ["--cache", str(cache)])):
            pairs = [preparing(it, name, ANY_BUILD, tree, *flags) for name, it in builds.items()]
            runs = bench.race(result, pairs[0] + pairs[1], bench.rounds)
            compare = partial(result.compare, f"{work} `prepare`")
            compare(runs[unsynced("onggi")], [runs[unsynced(BASELINE)]], "no sync")
            compare(runs["onggi"], [runs[BASELINE]], "synced")
        for work, after_variant in (("First `push`", False), ("`push` of a further variant", True)):
            pushes = [pushing(it, name, tree, after_variant) for name, it in builds.items()]
            runs = bench.race(result, pushes, bench.rounds)
            result.compare(work, runs["onggi"], [runs[BASELINE]])
