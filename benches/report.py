"""Results as Markdown tables, and their place in the documentation."""

from collections.abc import Iterable
from pathlib import Path

import chart
from measure import Failure
from results import Figure, Ratio, Result

# The section whose ratios are charted.
CHARTED = "commands"


def table(title: str, header: str, rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    rule = "|---" * (header.count("|") + 1) + "|"
    return "\n".join([f"### {title}", "", f"| {header} |", rule, *lines, "", ""]) if lines else ""


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def ratio_row(ratio: Ratio) -> list[str]:
    digits = 3 if ratio.value < 0.1 else 2
    spread = f"{min(ratio.by_round):.2f}–{max(ratio.by_round):.2f}"
    return [
        f"{ratio.work}, {ratio.durability}" if ratio.durability else ratio.work,
        f"{number(ratio.our_seconds)} s",
        f"{number(ratio.their_seconds)} s, {ratio.against}",
        f"**{ratio.value:.{digits}f}x**",
        spread if len(ratio.by_round) > 1 else "one run",
    ]


def figure_row(figure: Figure) -> list[str]:
    value = f"{figure.value:,}" if isinstance(figure.value, int) else number(figure.value)
    return [figure.what, f"{value} {figure.unit}".strip(), figure.note]


def setting_rows(cases: dict[str, Result]) -> list[list[str]]:
    """Cases can be run apart, so a line may have several values."""
    values: dict[str, dict[str, None]] = {}
    for result in cases.values():
        for name, value in result.setting.items():
            values.setdefault(name, {})[value] = None
    return [[name, "; ".join(seen)] for name, seen in values.items()]


def tables(cases: dict[str, Result]) -> str:
    ratios = (ratio_row(ratio) for result in cases.values() for ratio in result.ratios)
    figures = (figure_row(figure) for result in cases.values() for figure in result.figures)
    return (
        table("Time against the peers", "Work | onggi | Against | Ratio | Spread", ratios)
        + table("Size, memory and scale", "What | Measured | Notes", figures)
        + table("Hardware and programs", "Item | Value", setting_rows(cases))
    )


def write(page: Path, section: str, cases: dict[str, Result]) -> None:
    """Replace what stands between one section's markers, and draw its chart beside the page."""
    first, last = f"<!-- {section}: begin -->", f"<!-- {section}: end -->"
    before, begin, rest = (page.read_text() if page.is_file() else "").partition(first)
    _, end, after = rest.partition(last)
    if not (begin and end):
        raise Failure(f"{page} lacks the lines {first} and {last}")
    picture, body = page.with_suffix(".svg"), tables(cases)
    charted = [ratio for result in cases.values() for ratio in result.ratios if ratio.durability]
    if charted and section == CHARTED:
        picture.write_text(chart.draw(charted))
        body = f"![onggi's time as a multiple of the other command's]({picture.name})\n\n{body}"
    page.write_text(f"{before}{first}\n\n{body}{last}{after}")
