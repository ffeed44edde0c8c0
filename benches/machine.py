"""What the benchmark needs from the machine, and what it records about it."""

import os
import platform
import re
import shutil
import time
from pathlib import Path

from measure import Failure, execute

VERSION_FLAGS = {
    "minio": "--version",
    "s5cmd": "version",
    "rclone": "version",
    "restic": "version",
    "casync": "--version",
}
HELPERS = ("time", "ip", "tc", "curl", "taskset", "findmnt", "losetup", "mkfs.xfs")
CORPUS_FOLDERS = ("hf", "openvino", "onnxruntime", "profiles", "relayout")


def require_inputs(onggi: Path, corpus: Path) -> None:
    programs = (str(onggi), *VERSION_FLAGS, *HELPERS)
    if missing := [name for name in programs if not shutil.which(name)]:
        raise Failure(f"cannot find {', '.join(missing)}: see docs/performance.md")
    if missing := [name for name in CORPUS_FOLDERS if not (corpus / name).is_dir()]:
        raise Failure(f"{corpus} lacks {', '.join(missing)}: see docs/performance.md")


def require_space(work: Path, gigabytes: float) -> None:
    free = shutil.disk_usage(work).free / 1e9
    if free < gigabytes:
        raise Failure(
            f"{work} has {free:.0f} GB free and the run needs {gigabytes:.0f} GB: lower --gigabytes"
        )


def version(program: str | Path, flag: str) -> str:
    found = re.search(r"\d[\d.-]*\d|\d", execute([program, flag]).removeprefix(Path(program).name))
    number = found[0] if found and found[0] != "0.0.0" else "(reports no version)"
    return f"{Path(program).name} {number}"


def describe(onggi: Path, work: Path) -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    filesystem = execute(["findmnt", "-n", "-o", "FSTYPE", "--target", work]).split()[-1]
    programs = [version(onggi, "--version"), *(version(*pair) for pair in VERSION_FLAGS.items())]
    return {
        "Date": time.strftime("%Y-%m-%d"),
        "CPU": f"{len(os.sched_getaffinity(0))} cores, {model[1] if model else platform.machine()}",
        "Memory": f"{memory / 2**30:.0f} GiB",
        "System": f"Linux {platform.release().split('-')[0]}, {filesystem}",
        "Programs": ", ".join(programs),
    }
