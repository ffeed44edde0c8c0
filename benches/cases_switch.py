"""Switching between variants by moving extents."""

from dataclasses import replace
from itertools import pairwise

import disks
import network
import switching
import tools
import trees
from cases_scale import medium_gigabytes
from measure import Bench, remove
from results import MB, Figure, Result
from switching import consuming, switch
from trees import Tree

# Each build after each other one.
ROUND_TRIP = "0120321302310"
SHAPES = ("b1-s128", "b4-s128", "b1-s256", "b4-s256")


def push_large(bench: Bench, ref: str, gigabytes: float, shift: int = 0) -> Tree:
    tree = trees.large(bench.corpus, bench.scratch / "source", gigabytes, shift=shift)
    bench.run(tools.push(bench, tree.folder, ref))
    remove(tree.folder)
    return tree


def extents(bench: Bench, result: Result) -> None:
    gigabytes = medium_gigabytes(bench.gigabytes)
    size = f"{gigabytes:g} GB"
    with network.minio(bench):
        a = push_large(bench, "large/a", gigabytes)
        b = push_large(bench, "large/b", gigabytes, switching.ALIGNED_SHIFT)
        switching.against_cold(bench, result, a, b, size, bench.few_rounds)

        def hold_a() -> None:
            tools.clear_node(bench)
            bench.run(tools.prepare(bench, "large/a"))

        odd = push_large(bench, "large/odd", gigabytes, 1001)
        ways = {"--consume-base": consuming(bench), "--replace": ["--replace"]}
        both = [switch(bench, label, "large/odd", odd, flags) for label, flags in ways.items()]
        runs = bench.race(result, [replace(it, before=hold_a) for it in both], min(bench.rounds, 3))
    work = f"Switch by `--consume-base` where no extent can move, {size}"
    result.compare(work, runs["--consume-base"], [runs["--replace"]])


def costliest_switch(disk: disks.Disk, builds: dict[str, Tree]) -> tuple[float, int]:
    """The largest share of a build that a switch to it writes, and that in bytes."""
    bench, names, costs = disk.bench, list(builds), []
    tools.clear_node(bench)
    bench.run(tools.prepare(bench, names[0], request=tools.profile(bench, names[0])))
    for _, new in pairwise(names[int(place)] for place in ROUND_TRIP):
        before = disk.written()
        bench.run(tools.prepare(bench, new, *consuming(bench), request=tools.profile(bench, new)))
        written = disk.written() - before
        builds[new].check(tools.destination(bench))
        costs.append((written / builds[new].size, written))
    return max(costs)


def written(bench: Bench, result: Result) -> None:
    with network.minio(bench):
        for toolchain, name in (("openvino", "OpenVINO"), ("onnxruntime", "ONNX Runtime")):
            builds = {f"{toolchain}/{it}": Tree(bench.corpus / toolchain / it) for it in SHAPES}
            for ref, tree in builds.items():
                bench.run(tools.push(bench, tree.folder, ref, declared=tools.profile(bench, ref)))
            for filesystem in disks.EACH:
                with filesystem(bench, 1) as disk:
                    share, size = costliest_switch(disk, builds)
                what = f"Written to {disk.kind}: a switch between {name} builds, worst pair"
                result.figures.append(Figure(what, 100 * share, "%", f"{size / MB:.1f} MB"))
