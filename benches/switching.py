"""Switching a destination from `large/a` to `large/b`."""

from functools import partial

import disks
import tools
from measure import Bench, Command, Contender
from results import Result
from trees import Tree

ALIGNED_SHIFT = 256 << 10


def consuming(bench: Bench) -> Command:
    return ["--replace", "--base-dir", tools.destination(bench), "--consume-base"]


def switch(bench: Bench, label: str, ref: str, tree: Tree, flags: Command) -> Contender:
    check = partial(tree.check, tools.destination(bench))
    return Contender(label, tools.prepare(bench, ref, *flags), check=check)


def against_cold(bench: Bench, result: Result, a: Tree, b: Tree, size: str, rounds: int) -> None:
    """Each round prepares `large/a` on an empty node and then switches it."""
    for filesystem in disks.EACH:
        with filesystem(bench, 1.02 * a.size / 1e9) as disk:
            node, where = disk.bench, f"{size}, {disk.kind}"
            cold = tools.download(node, f"cold prepare, {where}", tools.prepare(node, "large/a"), a)
            switched = switch(node, f"switch, {where}", "large/b", b, consuming(node))
            runs = node.race(result, [cold, switched], rounds, rotate=False)
        work = f"Switch by `--consume-base`, {where}"
        result.compare(work, runs[switched.label], [runs[cold.label]], "synced")
        result.ratios[-1].against = "cold `prepare`"
