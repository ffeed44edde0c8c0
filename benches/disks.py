"""The filesystems that switches are measured on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from measure import Bench, remove

SECTOR_BYTES = 512


@dataclass
class Disk:
    """`bench` has its scratch folder on it."""

    kind: str
    bench: Bench

    def written(self) -> int:
        """All that its device has been sent so far, the filesystem's own records included."""
        self.bench.settle()
        device = self.bench.scratch.stat().st_dev
        counts = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text()
        return SECTOR_BYTES * int(counts.split()[6])


@contextmanager
def own(bench: Bench, _gigabytes: float) -> Iterator[Disk]:
    """The work folder's filesystem."""
    kind = bench.run(["findmnt", "-n", "-o", "FSTYPE", "--target", bench.scratch]).split()[-1]
    folder = bench.scratch / "own"
    folder.mkdir()
    yield Disk(kind, replace(bench, scratch=folder))
    remove(folder)


@contextmanager
def xfs(bench: Bench, gigabytes: float) -> Iterator[Disk]:
    """XFS on a loop device, whose direct I/O keeps the page cache from standing in for the disk."""
    image, folder = bench.scratch / "xfs.img", bench.scratch / "xfs"
    folder.mkdir()
    bench.run(["fallocate", "--length", str(int((gigabytes + 1) * 1e9)), image])
    device = bench.run(["losetup", "--find", "--show", "--direct-io=on", image]).strip()
    try:
        bench.run(["mkfs.xfs", "-q", "-K", device])
        bench.run(["mount", device, folder])
        try:
            yield Disk("XFS", replace(bench, scratch=folder))
        finally:
            bench.run(["umount", folder])
    finally:
        bench.run(["losetup", "--detach", device])
        image.unlink()
        folder.rmdir()


EACH = (own, xfs)
