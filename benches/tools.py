"""The command lines of onggi and its peers, and the settings that the peers choose from."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from measure import Bench, Command, Contender, remove
from trees import Tree

BUCKET = "onggi"
STORE = f"s3://{BUCKET}/store"
PLAIN = "plain"

# Requests at once, and MiB in each.
NEAR = [(2, 64), (4, 16), (5, 50), (8, 8), (16, 16)]
NARROW = [(2, 64), (4, 16), (16, 8)]
FAR = [(16, 64), (32, 32), (64, 16)]


def destination(bench: Bench) -> Path:
    return bench.scratch / "node" / "model"


def clear_node(bench: Bench) -> None:
    remove(destination(bench).parent)
    destination(bench).parent.mkdir()


def download(
    bench: Bench, label: str, command: Command, tree: Tree, settings: str = ""
) -> Contender:
    """A command that must put `tree` at the destination of an empty node."""
    check = partial(tree.check, destination(bench))
    return Contender(label, command, partial(clear_node, bench), check, settings)


def plain_copy(bench: Bench, label: str, command: Command, tree: Tree, settings: str) -> Contender:
    contender = download(bench, label, command, tree, settings)
    contender.then_sync = True
    return contender


def read_back(bench: Bench, command: Command, tree: Tree) -> Callable[[], None]:
    """The check of an upload: `command` downloads it again."""

    def check() -> None:
        clear_node(bench)
        bench.run(command)
        tree.check(destination(bench))
        clear_node(bench)

    return check


def profile(bench: Bench, build: str = "openvino/b4-s256") -> Path:
    """A build's profile. Trees without one of their own borrow the default."""
    return bench.corpus / "profiles" / f"{build.replace('/', '-')}.json"


def push(
    bench: Bench, folder: Path, ref: str, store: str = STORE, declared: Path | None = None
) -> Command:
    flags: Command = ["--ref", ref, "--profile", declared or profile(bench)]
    return [bench.onggi, "--store", store, "--json", "push", *flags, folder]


def pull(bench: Bench, ref: str, store: str = STORE) -> Command:
    return [bench.onggi, "--store", store, "pull", "--no-sync", ref, destination(bench)]


def prepare(
    bench: Bench,
    candidate: str,
    *flags: str | Path,
    request: Path | None = None,
    store: str = STORE,
) -> Command:
    where: Command = ["--request", request or profile(bench), "--dir", destination(bench)]
    return [bench.onggi, "--store", store, "prepare", *where, *flags, candidate]


def s5cmd(source: str, target: str, settings: str = "", workers: int = 256) -> Command:
    general = ["--log", "error", "--numworkers", str(workers)]
    return ["s5cmd", *general, "cp", *settings.split(), source, target]


def s5cmd_get(bench: Bench, prefix: str = PLAIN, settings: str = "", workers: int = 256) -> Command:
    words = s5cmd(f"s3://{BUCKET}/{prefix}/*", f"{destination(bench)}/", settings, workers)
    return with_endpoint(bench, words)


def s5cmd_put(
    bench: Bench, folder: Path, prefix: str = PLAIN, settings: str = "", workers: int = 256
) -> Command:
    return with_endpoint(bench, s5cmd(f"{folder}/", f"s3://{BUCKET}/{prefix}/", settings, workers))


def with_endpoint(bench: Bench, words: Command) -> Command:
    return [words[0], "--endpoint-url", bench.environment["AWS_ENDPOINT_URL"], *words[1:]]


def objects(bench: Bench, verb: str, prefix: str) -> str:
    """Run an s5cmd verb on everything under a prefix."""
    return bench.run(with_endpoint(bench, ["s5cmd", "--json", verb, f"s3://{BUCKET}/{prefix}/*"]))


def s5cmd_settings(choices: list[tuple[int, int]]) -> list[str]:
    return [f"--concurrency {streams} --part-size {part}" for streams, part in choices]


def rclone_get(bench: Bench, settings: str) -> Command:
    server = ["--s3-provider", "Minio", "--s3-endpoint", bench.environment["AWS_ENDPOINT_URL"]]
    unchecked = ["--ignore-checksum", "--no-check-dest", "--inplace"]
    parallel = ["--multi-thread-cutoff", "16M", "--multi-thread-write-buffer-size", "1M"]
    flags = ["--config", "/dev/null", "--s3-env-auth", *server, *unchecked, *parallel]
    return [
        "rclone",
        "copy",
        *flags,
        *settings.split(),
        f":s3:{BUCKET}/{PLAIN}",
        destination(bench),
    ]


def best_downloaders(
    bench: Bench, tree: Tree, choices: list[tuple[int, int]], tries: int
) -> list[Contender]:
    """s5cmd and rclone, each with the settings that fetch `tree` fastest over the present link."""
    for_s5cmd = [
        plain_copy(bench, "s5cmd", s5cmd_get(bench, PLAIN, settings), tree, settings)
        for settings in s5cmd_settings(choices)
    ]
    streams = [f"--multi-thread-streams {n} --multi-thread-chunk-size {mib}M" for n, mib in choices]
    if choices != FAR:
        streams.append("--multi-thread-streams 0")
    for_rclone = [
        plain_copy(bench, "rclone", rclone_get(bench, settings), tree, settings)
        for settings in streams
    ]
    return [bench.fastest(for_s5cmd, tries), bench.fastest(for_rclone, tries)]


def cp(bench: Bench, tree: Tree) -> Contender:
    return plain_copy(bench, "cp -r", ["cp", "-r", tree.folder, destination(bench)], tree, "")


class Restic:
    """A new repository on the server."""

    def __init__(self, bench: Bench, prefix: str, compression: str) -> None:
        self.bench = bench
        self.settings = f"--compression {compression}"
        repository = f"s3:{bench.environment['AWS_ENDPOINT_URL']}/{BUCKET}/{prefix}"
        self.words = ["restic", "-q", "--repo", repository, "--insecure-no-password"]
        bench.run([*self.words, "init"])

    def put(self, folder: Path) -> Command:
        return [*self.words, *self.settings.split(), "backup", folder]

    def get(self, folder: Path) -> Command:
        snapshot: Command = ["--path", folder, f"latest:{folder}"]
        return [*self.words, "restore", "--no-lock", *snapshot, "--target", destination(self.bench)]


class Casync:
    """A new store in a folder, since casync does not speak S3."""

    def __init__(self, bench: Bench, name: str, chunk_kib: int) -> None:
        self.bench = bench
        self.settings = f"--chunk-size={chunk_kib}K"
        self.root = bench.scratch / name
        self.root.mkdir()

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.root.rglob("*") if path.is_file())

    def index(self, folder: Path) -> Path:
        return self.root / f"{folder.parent.name}-{folder.name}.caidx"

    def put(self, folder: Path) -> Command:
        return ["casync", "make", self.settings, "--with=unix", self.index(folder), folder]

    def get(self, folder: Path) -> Command:
        return ["casync", "extract", self.index(folder), destination(self.bench)]
