#!/usr/bin/env python3
"""Map a range plan to the rows of a safetensors checkpoint that changed.

    onggi diff --json BASE TARGET | changed_rows.py RESIDENT_DIGEST old/model.safetensors new/model.safetensors

Prints the rows that a runtime holding BASE must upload, or {"reload": REASON} if it cannot update in
place. Only the two headers are read.
"""

import argparse
import bisect
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class Reload(Exception):
    """The plan cannot be applied in place."""


@dataclass(frozen=True, order=True)
class Tensor:
    start: int
    end: int
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return (self.end - self.start) // (self.shape[0] if self.shape else 1)


def read_layout(checkpoint: Path) -> list[Tensor]:
    """The tensors that hold any bytes, in file order, with offsets from the file's start."""
    with checkpoint.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > 100_000_000:
            raise ValueError(f"{checkpoint} is not a safetensors file")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, end = (8 + length + offset for offset in entry["data_offsets"])
        if end > start:
            tensors.append(Tensor(start, end, name, entry["dtype"], tuple(entry["shape"])))
    return sorted(tensors)


def changed_ranges(plan: dict[str, Any], resident: str, path: str) -> list[list[int]]:
    if plan["schema"] != "onggi.rangeplan.v1":
        raise Reload(f"unknown plan schema {plan['schema']}")
    if plan["base_manifest"] != resident:
        raise Reload("the plan is for another base than the resident one")
    files = {file["path"]: file for file in plan["files"]}
    checkpoint = files.pop(path, None)
    if checkpoint is None or checkpoint["base"] != path:
        raise Reload(f"{path} is not in both artifacts")
    if plan["added"] or plan["removed"] or any(file["changed"] or file["size"] != file["base_size"] for file in files.values()):
        raise Reload("files other than the checkpoint changed")
    ranges: list[list[int]] = checkpoint["changed"]
    return ranges


def changed_rows(tensors: list[Tensor], ranges: list[list[int]]) -> dict[str, list[list[int]]]:
    """For each tensor, the [first, last + 1) rows that the byte ranges touch."""
    ends = [tensor.end for tensor in tensors]
    rows: dict[str, list[list[int]]] = {}
    for offset, length in ranges:
        for tensor in tensors[bisect.bisect_right(ends, offset) :]:
            if tensor.start >= offset + length:
                break
            first = (max(offset, tensor.start) - tensor.start) // tensor.row_bytes
            last = (min(offset + length, tensor.end) - tensor.start - 1) // tensor.row_bytes
            runs = rows.setdefault(tensor.name, [])
            if runs and runs[-1][1] >= first:
                runs[-1][1] = last + 1
            else:
                runs.append([first, last + 1])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description="Map a range plan on stdin to tensor rows.")
    parser.add_argument("resident", help="digest of the artifact that is on the device")
    parser.add_argument("old", type=Path, help="its checkpoint")
    parser.add_argument("new", type=Path, help="the target's checkpoint")
    parser.add_argument("--path", default="model.safetensors", help="its path in both artifacts")
    args = parser.parse_args()
    try:
        ranges = changed_ranges(json.load(sys.stdin), args.resident, args.path)
        # With equal layouts, every changed byte is in a row or in header text that no device holds.
        tensors = read_layout(args.new)
        if tensors != read_layout(args.old):
            raise Reload("the tensors' names, types, shapes or offsets differ")
        print(json.dumps({"rows": changed_rows(tensors, ranges)}))
    except Reload as reason:
        print(json.dumps({"reload": str(reason)}))
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"changed_rows.py: cannot read the plan or a checkpoint: {error}")


if __name__ == "__main__":
    main()
