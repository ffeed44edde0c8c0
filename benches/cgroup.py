"""A memory limit like a container's, in a cgroup below the caller's own."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from measure import Command, Failure

MOUNT = Path("/sys/fs/cgroup")


def make(folder: Path, undo: ExitStack) -> Path:
    folder.mkdir()
    undo.callback(folder.rmdir)
    return folder


def limit_v1(own: Path, limit: int, undo: ExitStack) -> Path:
    group = make(own / f"onggi-bench-{os.getpid()}", undo)
    (group / "memory.limit_in_bytes").write_text(str(limit))
    (group / "memory.swappiness").write_text("0")
    return group


def limit_v2(own: Path, limit: int, undo: ExitStack) -> Path:
    controllers, pid = own / "cgroup.subtree_control", str(os.getpid())
    if "memory" not in controllers.read_text().split():
        # Only a cgroup without processes of its own can limit its children.
        aside = make(own / f"onggi-bench-{pid}-runner", undo)
        (aside / "cgroup.procs").write_text(pid)
        undo.callback((own / "cgroup.procs").write_text, pid)
        controllers.write_text("+memory")
        undo.callback(controllers.write_text, "-memory")
    group = make(own / f"onggi-bench-{pid}", undo)
    (group / "memory.max").write_text(str(limit))
    if (swap := group / "memory.swap.max").exists():
        swap.write_text("0")
    return group


@contextmanager
def memory_limit(limit: int) -> Iterator[Command]:
    """Words that put the command after them under the limit. Enter before starting servers."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {controllers: path.lstrip("/") for _, controllers, path in lines}
    with ExitStack() as undo:
        try:
            if "memory" in own:
                group = limit_v1(MOUNT / "memory" / own["memory"], limit, undo)
            else:
                group = limit_v2(MOUNT / own[""], limit, undo)
        except OSError as error:
            raise Failure(
                f"cannot make a memory cgroup ({error}): "
                "run under `systemd-run --scope -p Delegate=yes`"
            ) from error
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', group / "cgroup.procs"]
