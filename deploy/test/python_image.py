"""What an example's Dockerfile installs, taken from a Python of this machine."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import cluster
from cluster import run

PATHS = """
import os, sys, sysconfig
print(os.path.realpath(sys.executable), *map(sysconfig.get_path, ("stdlib", "purelib")), sep="\\n")
"""


def load(
    image: str, python: Path, program: Path, packages: Sequence[str], without: Sequence[str] = ()
) -> None:
    """`program` goes into /app. `without` has patterns of the packages' files to leave out."""
    cluster.load_image(image, lambda root: lay_out(root, python, program, packages, without))


def lay_out(
    root: Path, python: Path, program: Path, packages: Sequence[str], without: Sequence[str]
) -> None:
    interpreter, stdlib, installed = map(Path, run(python, "-c", PATHS).splitlines())
    library = root / "usr/local/lib" / stdlib.name
    unused = shutil.ignore_patterns("site-packages", "test", "config-*", "*.opt-?.pyc")
    shutil.copytree(stdlib, library, ignore=unused)
    unused = shutil.ignore_patterns("tests", "*gpu_plugin*", "*npu_plugin*", *without)
    for package in packages:
        shutil.copytree(installed / package, library / "site-packages" / package, ignore=unused)

    files = {"usr/local/bin/python3": interpreter, f"app/{program.name}": program}
    # The shell and tools with which the checks look around.
    busybox = Path(shutil.which("busybox") or "busybox")
    files |= {f"bin/{applet}": busybox for applet in ("sh", "id", "find", "sha256sum", "touch")}
    compiled = [interpreter, *(it for it in library.rglob("*.so*") if it.is_file())]
    for linked in re.findall(r"(?m)^\t(?:\S+ => )?(/\S+) \(", run("ldd", *compiled)):
        if not linked.startswith(str(root)):
            files[linked.lstrip("/")] = Path(linked)
            # A Python that is moved may look for its own library beside it.
            if Path(linked).resolve().is_relative_to(stdlib.parent):
                files[f"usr/local/lib/{Path(linked).name}"] = Path(linked)
    for inside, source in files.items():
        (root / inside).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, root / inside)
