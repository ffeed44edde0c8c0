"""Memory with the longest lists of files, inside a container's limit."""

import json
import os
import random
from base64 import urlsafe_b64encode
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cgroup
import tools
from cases_scale import CGROUP_MIB
from measure import Bench, Command, Contender, Failure, remove
from results import MB, MIB, Figure, Result

# With its own entry, a folder is a thousand entries.
FILES_PER_FOLDER = 999
CANDIDATES = 24


@dataclass(frozen=True)
class Kernels:
    """Very many small files. A `Tree` takes several times as long to check them."""

    folders: int
    # Random bytes in each name, which make the manifest large even when compressed.
    name_noise: int = 0
    # One file in a hundred is changed.
    is_variant: bool = False

    def files(self, folder: int) -> dict[str, bytes]:
        rng, files = random.Random(folder), {}
        for number in range(FILES_PER_FOLDER):
            noise = urlsafe_b64encode(rng.randbytes(self.name_noise)).decode()
            content = f"kernel {number} of {folder}, {self.is_variant and number % 100 == 0}\n" * 3
            name = f"triton_poi_fused_add_mul_{folder:03}{number:05}{noise}.cubin"
            files[name] = content.encode()
        return files

    def write(self, top: Path) -> None:
        """A variant is written over the original."""
        for folder in range(self.folders):
            path = top / f"kernels-{folder:03}"
            path.mkdir(parents=True, exist_ok=True)
            present = replace(self, is_variant=False).files(folder) if self.is_variant else {}
            for name, content in self.files(folder).items() - present.items():
                (path / name).write_bytes(content)

    def check(self, top: Path) -> None:
        names = [f"kernels-{folder:03}" for folder in range(self.folders)]
        if sorted(os.listdir(top)) != names:
            raise Failure(f"{top} has the wrong folders")
        for folder, name in enumerate(names):
            if {it.name: read(it.path) for it in os.scandir(top / name)} != self.files(folder):
                raise Failure(f"{top / name} differs from its source")


MOST_ENTRIES = Kernels(500)
LARGE_MANIFEST = Kernels(79, name_noise=150)


def read(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.readall()


def measure(
    bench: Bench, result: Result, what: str, command: Command, check: Callable[[], None]
) -> None:
    series = bench.alone(result, Contender(what.replace("`", ""), command, check=check))
    note = f"in a {CGROUP_MIB} MiB cgroup; {series.seconds:.1f} s"
    result.figures.append(Figure(f"Peak memory: {what}", series.peak_rss / MIB, "MiB", note=note))


def entries(bench: Bench, result: Result) -> None:
    """As many entries as an artifact may have, with paths of 51 bytes."""
    source, store = bench.scratch / "source", str(bench.scratch / "store")
    variant = replace(MOST_ENTRIES, is_variant=True)
    for ref, tree in (("a", MOST_ENTRIES), ("b", variant)):
        tree.write(source)
        bench.run(tools.push(bench, source, ref, store))
    remove(source)
    tools.clear_node(bench)
    count = f"{MOST_ENTRIES.folders * (FILES_PER_FOLDER + 1):,} entries"
    check = partial(MOST_ENTRIES.check, tools.destination(bench))
    replacing: Command = ["--replace", "--cache", bench.scratch / "cache"]
    with cgroup.memory_limit(CGROUP_MIB * MIB) as confined:
        first = [*confined, *tools.prepare(bench, "a", store=store)]
        switch = [*confined, *tools.prepare(bench, "b", *replacing, store=store)]
        measure(bench, result, f"`prepare`, {count}", first, check)
        measure(bench, result, f"`prepare` again, {count}", first, check)
        what = f"`prepare --replace` by a variant, with a cache, {count}"
        measure(bench, result, what, switch, partial(variant.check, tools.destination(bench)))


def manifests(bench: Bench, result: Result) -> None:
    """A pattern over builds that have the same files and differ in their profiles."""
    source, store = bench.scratch / "source", str(bench.scratch / "store")
    onggi: Command = [bench.onggi, "--store", store]
    LARGE_MANIFEST.write(source)
    wanted = json.loads(bench.run(tools.push(bench, source, "build/0", store)))["manifest"]
    remove(source)
    for other in range(1, CANDIDATES):
        bench.run([*onggi, "tag", "--set", f"batch={100 + other}", "build/0", f"build/{other}"])
    # A record's key ends in the length of its manifest.
    size = min(int(key.suffix[1:]) for key in Path(store, "records").iterdir())
    over = f"{CANDIDATES} manifests of {size / MB:.0f} MB as stored"

    def check_choice() -> None:
        selection = json.loads(bench.output)["selection"]
        if selection["manifest"] != wanted or len(selection["rejected"]) != CANDIDATES - 1:
            raise Failure("prepare did not compare every build and choose the right one")
        LARGE_MANIFEST.check(tools.destination(bench))

    def check_listing() -> None:
        if sum(bool(ref["profile"]) for ref in json.loads(bench.output)["refs"]) != CANDIDATES:
            raise Failure("ls does not show the profile of every build")

    tools.clear_node(bench)
    prepare = tools.prepare(bench, "build/*", "--json", store=store)
    with cgroup.memory_limit(CGROUP_MIB * MIB) as confined:
        measure(bench, result, f"`prepare` over {over}", [*confined, *prepare], check_choice)
        listing = [*confined, *onggi, "--json", "ls"]
        measure(bench, result, f"`ls` over {over}", listing, check_listing)
