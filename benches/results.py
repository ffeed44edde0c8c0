"""What a case measured, and the JSON file that keeps it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

MB = 1e6
MIB = 1 << 20


@dataclass
class Sample:
    """One run of one command."""

    seconds: float
    cpu_seconds: float
    wire_bytes: int
    peak_rss: int
    # The part of `cpu_seconds` spent outside the kernel.
    user_seconds: float = 0


@dataclass
class Series:
    """One command's runs, in the order of the rounds."""

    label: str
    settings: str = ""
    samples: list[Sample] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        return median(sample.seconds for sample in self.samples)

    @property
    def peak_rss(self) -> int:
        return max(sample.peak_rss for sample in self.samples)


@dataclass
class Ratio:
    """Our time over another command's, round by round."""

    work: str
    durability: str
    against: str
    our_seconds: float
    their_seconds: float
    by_round: list[float]

    @property
    def value(self) -> float:
        return median(self.by_round)


@dataclass
class Figure:
    """A single measurement."""

    what: str
    value: float
    unit: str
    note: str = ""


@dataclass
class Result:
    setting: dict[str, str]
    series: list[Series] = field(default_factory=list)
    ratios: list[Ratio] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)

    def compare(
        self,
        work: str,
        ours: Series,
        rivals: list[Series],
        durability: str = "",
    ) -> None:
        """Record `ours` against the fastest of `rivals`."""
        rival = min(rivals, key=lambda series: series.seconds)
        pairs = zip(ours.samples, rival.samples, strict=True)
        by_round = [our.seconds / their.seconds for our, their in pairs]
        self.ratios.append(
            Ratio(work, durability, rival.label, ours.seconds, rival.seconds, by_round)
        )


def load(path: Path) -> dict[str, Result]:
    def series(saved: dict[str, Any]) -> Series:
        return Series(saved["label"], saved["settings"], [Sample(**s) for s in saved["samples"]])

    cases = json.loads(path.read_text()) if path.exists() else {}
    return {
        name: Result(
            case["setting"],
            [series(saved) for saved in case["series"]],
            [Ratio(**saved) for saved in case["ratios"]],
            [Figure(**saved) for saved in case["figures"]],
        )
        for name, case in cases.items()
    }


def save(path: Path, name: str, result: Result | None) -> None:
    """Replace or remove one case's result, keeping the others."""
    cases = {**load(path), name: result}
    partial = path.with_suffix(".part")
    partial.write_text(json.dumps({k: asdict(v) for k, v in cases.items() if v}, indent=1) + "\n")
    partial.replace(path)
